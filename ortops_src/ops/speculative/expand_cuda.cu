// Three launches: each chunk's maximum and sum, each row's best tokens, and each request's new tree.
#include "core/cuda/fragment.cuh"
#include "core/cuda/row.cuh"
#include "ops/eagle/best_tokens.cuh"
#include "ops/speculative/growth.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kGrowThreads = 256;

struct Work : ExpandParams {
  Chunks chunks;
  float2* chunk_levels;  // [rows, chunks]: the largest logit, and the sum of e^(logit - largest)
  Proposal* proposals;   // [rows, width]
};

__device__ __forceinline__ float warp_largest(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

__device__ __forceinline__ float warp_total(float value) { return reduce_lanes<false>({value}, 32).sum; }

// 0 for NaN and for -inf, whatever the largest is.
__device__ __forceinline__ float weight_of(float logit, float largest) {
  return logit > -INFINITY ? exp_nonpositive(logit - largest) : 0;
}

template <typename T>
__global__ void __launch_bounds__(kSurveyThreads) eagle_weigh_kernel(const Work p) {
  const auto [row, chunk] = p.chunks.of_warp(blockIdx.x);
  take_turn();
  if (chunk >= p.chunks.count) return;
  const ScoreRow<T, false> logits(p.logits, p.vocabulary, p.chunks, row);
  float largest = NAN, sum = 0;  // fmaxf takes any number over it
  logits.for_each(chunk, [&](float logit, int) { largest = fmaxf(largest, logit); });
  largest = warp_largest(largest);
  logits.for_each(chunk, [&](float logit, int) { sum += weight_of(logit, largest); });
  sum = warp_total(sum);
  if (threadIdx.x % 32 == 0) p.chunk_levels[int64_t{row} * p.chunks.count + chunk] = {largest, sum};
}

template <typename T>
__global__ void __launch_bounds__(kChooseThreads, 2) eagle_propose_kernel(const Work p) {
  __shared__ int32_t tokens[kMaxWidth];
  const int row = blockIdx.x, chunk = chunk_of_thread(), lane = threadIdx.x % 32;
  const ScoreRow<T, false> logits(p.logits, p.vocabulary, p.chunks, row);
  const float2* levels = p.chunk_levels + int64_t{row} * p.chunks.count;
  take_turn();
  const float level = chunk < p.chunks.count ? levels[chunk].x : NAN;
  choose_tokens(logits, logits.rank_of(chunk, score_order(level)), tokens, p.width);
  __syncthreads();
  if (threadIdx.x >= 32) return;

  static_assert(kMaxWidth <= 32);
  const int token = tokens[min(lane, p.width - 1)];
  const float logit = static_cast<const T*>(p.logits)[int64_t{row} * p.vocabulary + token];
  const float largest = __shfl_sync(~0u, logit, 0);
  float sum = 0;
  unrolled<kMaxChunks / 32>([&](int part) {
    if (const int other = 32 * part + lane; other < p.chunks.count)
      sum += levels[other].y * weight_of(levels[other].x, largest);
  });
  sum = warp_total(sum);
  if (lane < p.width) p.proposals[row * p.width + lane] = {token, log_probability(logit, largest, sum)};
}

__global__ void __launch_bounds__(kGrowThreads) eagle_grow_kernel(const Work p) {
  __shared__ Growth tree;
  take_turn();
  grow_request(p, blockIdx.x, p.proposals, tree);
}

}  // namespace

void eagle_expand_cuda(const ExpandParams& params, Context& context) {
  const cudaStream_t stream = stream_of(context);
  dispatch_float(params.dtype, [&]<typename T>() {
    Work p{params, Chunks::of<T>(params.vocabulary)};
    const int64_t rows = p.batch * p.rows_each, levels = rows * p.chunks.count;
    p.chunk_levels =
        static_cast<float2*>(context.scratch(levels * sizeof(float2) + rows * p.width * sizeof(Proposal)));
    p.proposals = reinterpret_cast<Proposal*>(p.chunk_levels + levels);
    launch(eagle_weigh_kernel<T>, rows * p.chunks.blocks(), kSurveyThreads, stream, p, 0, Start::kEarly);
    launch(eagle_propose_kernel<T>, rows, kChooseThreads, stream, p, 0, Start::kEarly);
    launch(eagle_grow_kernel, p.batch, kGrowThreads, stream, p, 0, Start::kEarly);
  });
}

}  // namespace ortops
