// The two decode kernels for experts with 4-bit codes. They route, hold x and take turns as decode.cuh's do.
#pragma once

#include "ops/moe/code_stream.cuh"
#include "ops/moe/decode.cuh"

namespace ortops::cuda::moe {

// After the ring come the stream's sums, and then its x.
struct FourBitWork : MoEParams {
  void* gated;     // [pairs, inner]
  int items_each;  // of a block
  int stages;
  int held_offset;
};

template <typename T, typename RowsOf>
__device__ __forceinline__ auto stream_codes(const FourBitWork& p, const Experts& layer, void* memory,
                                             int items, RowsOf rows_of) {
  UnitStage* ring = static_cast<UnitStage*>(memory);
  return CodeStream<T, kDecodeWarps, kMostStages, RowsOf>(
      layer.in_groups, ring, p.stages, reinterpret_cast<float*>(ring + kDecodeWarps * p.stages), items,
      rows_of);
}

template <typename T>
__device__ __forceinline__ float bias_of(const Experts& layer, int expert, int row) {
  return layer.bias ? float(static_cast<const T*>(layer.bias)[expert * layer.rows + row]) : 0;
}

// An item is eight of a pair's hidden values, from their gate rows and their up rows.
template <typename T>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    moe_four_bit_up_kernel(const __grid_constant__ FourBitWork p) {
  extern __shared__ uint4 gemv_memory[];
  __shared__ Choice choices[kMostDecodeTokens * kMaxTopK];
  const unsigned of_pair = p.inner / 8, first = blockIdx.x * p.items_each;
  const int items = min(p.items_each, int(p.pairs() * of_pair - first));
  const auto rows_of = [&](int item) {
    const int col = (first + item) % of_pair * 8;
    return ItemRows{choices[(first + item) / of_pair].expert, col, p.inner + col};
  };
  prefetch_norm_weight(p);
  wait_for_earlier_kernel();
  allow_early_start();

  choose_all<T>(p, choices);
  const HeldInput<T> x(p, gemv_memory + p.held_offset / 16);
  __syncthreads();
  auto stream = stream_codes<T>(p, p.up, gemv_memory, items, rows_of);
  if (p.up.bias && threadIdx.x < 2 * items) {
    const ItemRows rows = rows_of(threadIdx.x / 2);
    prefetch_to_l2(static_cast<const T*>(p.up.bias) + rows.expert * p.up.rows +
                   (threadIdx.x % 2 ? rows.second : rows.first));
  }
  x.normalise();
  __syncthreads();
  stream.run([&](int item) { return x.row((first + item) / (of_pair * p.top_k)); });
  __syncthreads();
  for (int index = threadIdx.x; index < 8 * items; index += kDecodeThreads) {
    const int item = index / 8, row = index % 8;
    const ItemRows rows = rows_of(item);
    const float gate = stream.total(item, row) + bias_of<T>(p.up, rows.expert, rows.first + row);
    const float up = stream.total(item, 8 + row) + bias_of<T>(p.up, rows.expert, rows.second + row);
    p.gate.with_function(
        [&](auto function) { static_cast<T*>(p.gated)[8 * first + index] = T(function(gate, up)); });
  }
}

// A block has 16 columns of y, and an item is one pair's share of those.
template <typename T>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    moe_four_bit_down_kernel(const __grid_constant__ FourBitWork p) {
  extern __shared__ uint4 gemv_memory[];
  __shared__ Choice choices[kMostDecodeTokens * kMaxTopK];
  T* held = reinterpret_cast<T*>(gemv_memory + p.held_offset / 16);
  const int first_col = 16 * blockIdx.x, token = threadIdx.x / 16, col = first_col + threadIdx.x % 16;
  const bool has_result = token < p.tokens && col < p.hidden;
  allow_early_start();
  see_ended_kernels();
  choose_all<T>(p, choices);
  __syncthreads();
  auto stream = stream_codes<T>(p, p.down, gemv_memory, p.pairs(), [&](int pair) {
    return ItemRows{choices[pair].expert, first_col, first_col + 8};
  });
  const auto weighted_sum = [&](auto term) {
    float sum = 0;
    for (int pair = token * p.top_k; has_result && pair < (token + 1) * p.top_k; ++pair)
      sum = fmaf(choices[pair].weight, term(pair), sum);
    return sum;
  };
  float addend = weighted_sum([&](int pair) { return bias_of<T>(p.down, choices[pair].expert, col); });
  if (has_result && p.residual) addend += float(static_cast<const T*>(p.residual)[token * p.hidden + col]);
  wait_for_earlier_kernel();

  hold_hidden_values(p, static_cast<const T*>(p.gated), held);
  __syncthreads();
  stream.run([&](int pair) { return held + pair * p.inner; });
  __syncthreads();
  const float sum = weighted_sum([&](int pair) { return stream.total(pair, threadIdx.x % 16); });
  if (has_result) static_cast<T*>(p.y)[token * p.hidden + col] = T(sum + addend);
}

// As try_decode.
template <typename T>
bool try_four_bit_decode(const MoEParams& p, Context& context) {
  const auto suits = [&](const QuantizedWeight& weight) {
    return weight.has_4_bits() && weight_only::can_unpack(weight, p.x, p.dtype) &&
           aligned_to_16(weight.scale, weight.zero_point);
  };
  if (p.tokens > kMostDecodeTokens || !suits(p.up.in_groups) || !suits(p.down.in_groups) ||
      !aligned_to_16(p.norm_weight))
    return false;
  const int64_t up_items = int64_t{p.pairs()} * p.inner / 8;
  const int64_t items_each = ceil_div(up_items, device_attribute(cudaDevAttrMultiProcessorCount));
  const int64_t up_held = HeldInput<T>::bytes(p), down_held = int64_t{p.pairs()} * p.inner * sizeof(T);
  const auto bytes_of_sums = [](int64_t items) -> int64_t {
    return (items + kDecodeWarps) * 16 * sizeof(float);
  };
  constexpr int kStageOfBlock = kDecodeWarps * sizeof(UnitStage);
  constexpr int kRoom = kPortableSharedBytes - kMostDecodeTokens * kMaxTopK * sizeof(Choice);
  const auto stages_beside = [&](int64_t items, int64_t held) -> int {
    return std::clamp<int64_t>((kRoom - bytes_of_sums(items) - held) / kStageOfBlock, 0, kMostStages);
  };
  if (std::min(stages_beside(items_each, up_held), stages_beside(p.pairs(), down_held)) < kLeastStages)
    return false;

  FourBitWork work{p, context.scratch(down_held), int(items_each)};
  const auto run = [&](auto kernel, int64_t blocks, int64_t items, int64_t held) {
    work.stages = stages_beside(items, held),
    work.held_offset = work.stages * kStageOfBlock + bytes_of_sums(items);
    prefer_shared_memory_to_l1(kernel);
    launch(kernel, blocks, kDecodeThreads, stream_of(context), work, work.held_offset + held, Start::kEarly);
  };
  run(moe_four_bit_up_kernel<T>, ceil_div(up_items, items_each), items_each, up_held);
  run(moe_four_bit_down_kernel<T>, ceil_div(p.hidden, 16), p.pairs(), down_held);
  return true;
}

}  // namespace ortops::cuda::moe
