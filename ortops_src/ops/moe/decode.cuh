// MoE for a token or a few, as two GEMVs that stream the chosen experts' weights. Each block finds the
// routing for itself, the first kernel applies the norm, and the second adds up a token's experts.
#pragma once

#include "ops/moe/gemv.cuh"
#include "ops/moe/input_norm.cuh"
#include "ops/moe/routing.cuh"

namespace ortops::cuda::moe {

constexpr int kMostDecodeTokens = 4, kDecodeWarps = 16, kDecodeThreads = 32 * kDecodeWarps;

constexpr int kBlockStageBytes = kDecodeWarps * kStageBytes;

struct DecodeWork : MoEParams {
  void* gated;    // [pairs, inner]
  int cols_each;  // of y, for a block of the second kernel; even
  int stages;
};

// A warp for each token: the last ones, which have the least else to do. A __syncthreads() must follow.
template <typename T>
__device__ __forceinline__ void choose_all(const MoEParams& p, Choice* choices) {
  const int token = kDecodeWarps - 1 - threadIdx.x / 32, rank = threadIdx.x % 32;
  if (token >= p.tokens) return;
  const Choice choice = choose<T>(p, token);
  if (rank < p.top_k) choices[token * p.top_k + rank] = choice;
}

__device__ __forceinline__ void prefetch_norm_weight(const MoEParams& p) {
  const int bytes = p.norm_weight ? p.hidden * (p.norm_dtype == DType::kFloat32 ? 4 : 2) : 0;
  if (const int at = (blockIdx.x * kDecodeThreads + threadIdx.x) * 32; at < bytes)
    prefetch_to_l2(static_cast<const char*>(p.norm_weight) + at);
}

template <typename T>
__device__ __forceinline__ void hold_hidden_values(const MoEParams& p, const T* gated, T* held) {
  constexpr int kWidth = kFullPack<T>;
#pragma unroll 4
  for (int at = threadIdx.x * kWidth; at < p.pairs() * p.inner; at += kDecodeThreads * kWidth)
    store(held + at, load_mutable<kWidth>(gated + at));
}

// x in shared memory, through the norm. All global loads are in the constructor, so that none queues behind
// the weights. The warps that choose experts take no part.
template <typename T>
class HeldInput {
  static constexpr int kWidth = kFullPack<T>, kWarps = kDecodeWarps - kMostDecodeTokens;

 public:
  static int64_t bytes(const MoEParams& p) {
    return p.hidden * (sizeof(float) + p.tokens * sizeof(T)) + p.tokens * kWarps * sizeof(float);
  }

  // A __syncthreads() must follow this, and another one normalise().
  __device__ __forceinline__ HeldInput(const MoEParams& p, void* memory)
      : p(p),
        gains_(static_cast<Pack<float, kWidth>*>(memory)),
        x_(reinterpret_cast<T*>(gains_ + p.hidden / kWidth)),
        squares_(reinterpret_cast<float*>(x_ + p.tokens * p.hidden)) {
#pragma unroll 1
    for (int token = 0; token < p.tokens && threadIdx.x < 32 * kWarps; ++token) {
      float squares = 0;
      for_packs([&](int col) {
        const Pack x = load<kWidth>(static_cast<const T*>(p.x) + token * p.hidden + col);
        if (p.norm_weight && token == 0) gains_[col / kWidth] = to_pack<float>(gains_at<T, kWidth>(p, col));
        store(row(token) + col, x);
        squares += sum_of_squares(x);
      });
      squares = reduce_lanes<false>({squares}, 32).sum;
      if (threadIdx.x % 32 == 0) squares_[token * kWarps + threadIdx.x / 32] = squares;
    }
  }

  __device__ __forceinline__ void normalise() const {
#pragma unroll 1
    for (int token = 0; p.norm_weight && token < p.tokens && threadIdx.x < 32 * kWarps; ++token) {
      float squares = 0;
      unrolled<kWarps>([&](int warp) { squares += squares_[token * kWarps + warp]; });
      const float factor = rsqrtf(squares / p.hidden + p.eps);
      for_packs([&](int col) {
        store(row(token) + col,
              normalised(load_mutable<kWidth>(row(token) + col), to_floats(gains_[col / kWidth]), factor));
      });
    }
  }

  __device__ __forceinline__ T* row(int token) const { return x_ + token * p.hidden; }

 private:
  template <typename Visit>
  __device__ __forceinline__ void for_packs(Visit visit) const {
#pragma unroll 1
    for (int col = threadIdx.x * kWidth; col < p.hidden; col += 32 * kWarps * kWidth) visit(col);
  }

  const MoEParams& p;
  Pack<float, kWidth>* gains_;
  T* x_;
  float* squares_;  // [tokens, kWarps]
};

// An item is one of a pair's hidden values, from a gate row and an up row. After the ring comes x.
template <typename T, typename W>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    moe_decode_up_kernel(const __grid_constant__ DecodeWork p) {
  extern __shared__ uint4 gemv_memory[];
  __shared__ Choice choices[kMostDecodeTokens * kMaxTopK];
  prefetch_norm_weight(p);
  wait_for_earlier_kernel();
  allow_early_start();  // only now, so that the second kernel may read the logits from its start on

  choose_all<T>(p, choices);
  const HeldInput<T> x(p, gemv_memory + p.stages * kBlockStageBytes / 16);
  __syncthreads();
  auto stream = stream_rows<T, W>(p.up, gemv_memory, p.stages, blockIdx.x * kDecodeWarps + threadIdx.x / 32,
                                  gridDim.x * kDecodeWarps, p.pairs() * p.inner, [&](unsigned item) {
                                    const int row =
                                        choices[item / p.inner].expert * p.up.rows + item % p.inner;
                                    return RowPair{row, row + p.inner};
                                  });
  x.normalise();
  __syncthreads();
  stream.run(
      [&](unsigned item) { return x.row(item / (p.inner * p.top_k)); },
      [&](unsigned item, float gate, float up) {
        if (threadIdx.x % 32) return;
        p.gate.with_function([&](auto function) { static_cast<T*>(p.gated)[item] = T(function(gate, up)); });
      });
}

// An item is two of the block's columns of y, for one pair. After the ring come the hidden values, and then
// each pair's results.
template <typename T, typename W>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    moe_decode_down_kernel(const __grid_constant__ DecodeWork p) {
  extern __shared__ uint4 gemv_memory[];
  __shared__ Choice choices[kMostDecodeTokens * kMaxTopK];
  T* held = reinterpret_cast<T*>(gemv_memory + p.stages * kBlockStageBytes / 16);
  float* results = reinterpret_cast<float*>(held + p.pairs() * p.inner);  // [pairs, cols]
  const int first_col = blockIdx.x * p.cols_each, cols = min(p.cols_each, p.hidden - first_col);
  allow_early_start();
  see_ended_kernels();
  choose_all<T>(p, choices);
  __syncthreads();
  auto stream = stream_rows<T, W>(p.down, gemv_memory, p.stages, threadIdx.x / 32, kDecodeWarps,
                                  p.pairs() * cols / 2, [&](unsigned item) {
                                    const int row = choices[2 * item / cols].expert * p.hidden + first_col +
                                                    2 * item % cols;
                                    return RowPair{row, row + 1};
                                  });
  const auto y_index = [&](int index) { return index / cols * p.hidden + first_col + index % cols; };
  const auto residual_at = [&](int index) {
    return p.residual && index < p.tokens * cols ? static_cast<const T*>(p.residual)[y_index(index)]
                                                 : T(0.0f);
  };
  T residual = residual_at(threadIdx.x);
  wait_for_earlier_kernel();

  hold_hidden_values(p, static_cast<const T*>(p.gated), held);
  __syncthreads();
  stream.run([&](unsigned item) { return held + 2 * item / cols * p.inner; },
             [&](unsigned item, float first, float second) {
               if (threadIdx.x % 32 == 0) reinterpret_cast<float2*>(results)[item] = {first, second};
             });
  __syncthreads();

  for (int index = threadIdx.x; index < p.tokens * cols; index += kDecodeThreads) {
    const int token = index / cols;
    float sum = 0;
    for (int pair = token * p.top_k; pair < (token + 1) * p.top_k; ++pair)
      sum = fmaf(choices[pair].weight, results[pair * cols + index % cols], sum);
    static_cast<T*>(p.y)[y_index(index)] = T(sum + float(residual));
    residual = residual_at(index + kDecodeThreads);
  }
}

// For up to kMostDecodeTokens. Launches nothing, and gives false, for a call that the kernels cannot take.
template <typename T, typename W>
bool try_decode(const MoEParams& p, Context& context) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const int cols_each = 2 * ceil_div(p.hidden, 2 * multiprocessors);
  const int64_t up_bytes = HeldInput<T>::bytes(p);
  const int64_t down_bytes = p.pairs() * (p.inner * sizeof(T) + cols_each * sizeof(float));
  const int64_t beside_ring = std::max(up_bytes, down_bytes) + kMostDecodeTokens * kMaxTopK * sizeof(Choice);
  const int stages =
      std::min<int64_t>((shared_memory_of_block() - beside_ring) / kBlockStageBytes, kMostStages);
  if (stages < kLeastStages) return false;
  if (p.hidden % kFullPack<W> || p.inner % kFullPack<W> ||
      !aligned_to_16(p.x, p.norm_weight, p.up.weight, p.down.weight))
    return false;

  const DecodeWork work{p, context.scratch(p.pairs() * p.inner * sizeof(T)), cols_each, stages};
  const auto run = [&](auto kernel, int64_t blocks, int shared_bytes) {
    prefer_shared_memory_to_l1(kernel);
    launch(kernel, blocks, kDecodeThreads, stream_of(context), work, stages * kBlockStageBytes + shared_bytes,
           Start::kEarly);
  };
  run(moe_decode_up_kernel<T, W>,
      std::min<int64_t>(ceil_div(p.pairs() * p.inner, kDecodeWarps), multiprocessors), up_bytes);
  run(moe_decode_down_kernel<T, W>, ceil_div(p.hidden, cols_each), down_bytes);
  return true;
}

}  // namespace ortops::cuda::moe
