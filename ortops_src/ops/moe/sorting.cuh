// Around the grouped GEMMs: the pairs are sorted by expert, and their results summed for each token.
#pragma once

#include "ops/moe/input_norm.cuh"
#include "ops/moe/routing.cuh"

namespace ortops::cuda::moe {

// A place is a pair's row in the grouped GEMMs. An expert's places are adjacent.
struct SortWork : MoEParams {
  int32_t* chosen;  // [pairs], and padding up to a multiple of four: the expert
  float* weights;   // [pairs]
  int32_t* places;  // [pairs]
  void* rows;       // [places, hidden]: x through the norm, and later the experts' results
  int32_t* starts;  // [experts + 1]: each expert's first place
};

constexpr int kRouteThreads = 128, kRowThreads = 256;

// A warp for each token.
template <typename T>
__global__ void __launch_bounds__(kRouteThreads) moe_route_kernel(const SortWork p) {
  const int token = blockIdx.x * (kRouteThreads / 32) + threadIdx.x / 32, rank = threadIdx.x % 32;
  take_turn();
  if (token >= p.tokens) return;
  const Choice choice = choose<T>(p, token);
  if (const int pair = token * p.top_k + rank; rank < p.top_k)
    p.chosen[pair] = choice.expert, p.weights[pair] = choice.weight;
  if (const int padding = p.pairs() + rank; token == 0 && rank < (-p.pairs() & 3))
    p.chosen[padding] = INT_MAX;
}

// A block for each expert. It counts the pairs of lower experts, and its own follow them, in an order that
// varies. No result depends on that order.
static __global__ void __launch_bounds__(1024) moe_sort_kernel(const SortWork p) {
  __shared__ int next_place;
  const int expert = blockIdx.x;
  const auto for_pairs = [&](auto visit) {
#pragma unroll 4
    for (int first = 4 * threadIdx.x; first < p.pairs(); first += 4 * blockDim.x) {
      const Pack four = load_mutable<4>(p.chosen + first);
      unrolled<4>([&](int i) { visit(first + i, int(four.words[i])); });
    }
  };
  if (threadIdx.x == 0) next_place = 0;
  __syncthreads();
  take_turn();

  int lower = 0;
  for_pairs([&](int, int chosen) { lower += chosen < expert; });
  lower = __reduce_add_sync(~0u, lower);
  if (threadIdx.x % 32 == 0) atomicAdd(&next_place, lower);
  __syncthreads();
  for_pairs([&](int pair, int chosen) {
    if (chosen == expert) p.places[pair] = atomicAdd(&next_place, 1);
  });
  __syncthreads();
  if (threadIdx.x == 0) p.starts[expert + 1] = next_place;
  if (threadIdx.x == 0 && expert == 0) p.starts[0] = 0;
}

// A block for each token, which copies it to its places.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads) moe_gather_kernel(const SortWork p) {
  __shared__ ReductionBuffer buffer;
  __shared__ int places[kMaxTopK];
  const T* x = static_cast<const T*>(p.x) + int64_t{blockIdx.x} * p.hidden;
  const auto for_packs = [&](auto visit) {
    for (int col = threadIdx.x * kWidth; col < p.hidden; col += kRowThreads * kWidth) visit(col);
  };
  wait_for_earlier_kernel();
  allow_early_start();  // only now, so that the GEMMs may read the sort's results from their start on

  const int place = p.places[blockIdx.x * p.top_k + min(int(threadIdx.x), p.top_k - 1)];
  float squares = 0;
  for_packs([&](int col) { squares += sum_of_squares(load<kWidth>(x + col)); });
  if (threadIdx.x < p.top_k) places[threadIdx.x] = place;
  const float factor = rsqrtf(sum_row(squares, buffer) / p.hidden + p.eps);
  for_packs([&](int col) {
    Pack pack = load<kWidth>(x + col);
    if (p.norm_weight) pack = normalised(pack, gains_at<T, kWidth>(p, col), factor);
    for (int rank = 0; rank < p.top_k; ++rank)
      store(static_cast<T*>(p.rows) + int64_t{places[rank]} * p.hidden + col, pack);
  });
}

// A thread for each pack of y.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kRowThreads) moe_sum_kernel(const SortWork p) {
  const int64_t at = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * kWidth;
  const int token = at / p.hidden, col = at - int64_t{token} * p.hidden;
  take_turn();
  if (token >= p.tokens) return;
  Floats<kWidth> sums{}, residual{};
  if (p.residual) residual = to_floats(load<kWidth>(static_cast<const T*>(p.residual) + at));
  constexpr int kAtOnce = 8;
  for (int first = 0; first < p.top_k; first += kAtOnce) {
    Pack<T, kWidth> results[kAtOnce];
    float weights[kAtOnce];
    unrolled<kAtOnce>([&](int i) {
      const int pair = token * p.top_k + min(first + i, p.top_k - 1);
      weights[i] = p.weights[pair];
      results[i] = load<kWidth>(static_cast<const T*>(p.rows) + int64_t{p.places[pair]} * p.hidden + col);
    });
    unrolled<kAtOnce>([&](int i) {
      const Floats values = to_floats(results[i]);
      if (first + i < p.top_k)
        unrolled<kWidth>([&](int j) { sums[j] = fmaf(weights[i], values[j], sums[j]); });
    });
  }
  store(static_cast<T*>(p.y) + at, to_pack<T>(sums += residual));
}

template <typename T>
SortWork sort_tokens(const MoEParams& p, void* rows, Context& context) {
  const int64_t padded = ceil_div(p.pairs(), 4) * 4;
  int32_t* room = static_cast<int32_t*>(context.scratch((3 * padded + p.experts + 1) * sizeof(int32_t)));
  const SortWork work{
      p, room, reinterpret_cast<float*>(room + padded), room + 2 * padded, rows, room + 3 * padded};
  const auto run = [&](auto kernel, int64_t blocks, int threads) {
    prefer_shared_memory_to_l1(kernel);
    launch(kernel, blocks, threads, stream_of(context), work, 0, Start::kEarly);
  };
  run(moe_route_kernel<T>, ceil_div(p.tokens, kRouteThreads / 32), kRouteThreads);
  run(moe_sort_kernel, p.experts, std::min<int64_t>(ceil_div(padded, 128) * 32, 1024));
  const bool packed = p.hidden % kFullPack<T> == 0 && aligned_to_16(p.x, p.norm_weight);
  run(packed ? moe_gather_kernel<T, kFullPack<T>> : moe_gather_kernel<T, 1>, p.tokens, kRowThreads);
  return work;
}

template <typename T>
void launch_sum(const SortWork& p, cudaStream_t stream) {
  const bool packed = p.hidden % kFullPack<T> == 0 && aligned_to_16(p.residual, p.y);
  const int64_t threads = int64_t{p.tokens} * p.hidden / (packed ? kFullPack<T> : 1);
  launch(packed ? moe_sum_kernel<T, kFullPack<T>> : moe_sum_kernel<T, 1>, ceil_div(threads, kRowThreads),
         kRowThreads, stream, p, 0, Start::kEarly);
}

}  // namespace ortops::cuda::moe
