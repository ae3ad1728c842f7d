// Prefill (many tokens): one launch finds the rows' runs, one places every head, and Attention's kernel does
// the rest.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/cached_attention/heads.cuh"

namespace ortops::cuda {

struct PrefillWork : CachedAttentionParams {
  PackedRows rows;
};

constexpr int kPlaceThreads = 256;

// A warp for each row.
static __global__ void __launch_bounds__(32) find_runs_kernel(const PrefillWork p) {
  take_turn();
  const Run run = find_run(p, blockIdx.x);
  if (threadIdx.x == 0) p.rows.record(p, blockIdx.x, run);
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kPlaceThreads) place_heads_kernel(const PrefillWork p) {
  using Part = HeadPart<T, kDim>;
  take_turn();
  const unsigned heads = p.heads + 2 * p.kv_heads;
  const unsigned mine = blockIdx.x * (kPlaceThreads / Part::kLanes) + threadIdx.x / Part::kLanes;
  const int index = mine % heads, token = mine / heads % p.queries, batch = mine / heads / p.queries;
  const Run run = batch < p.batch ? p.rows.runs[batch] : Run{};
  place_head<T, kDim>(p, batch < p.batch, run, batch, token, index, p.rows.q);
}

template <typename T, int kDim>
void launch_prefill(const CachedAttentionParams& p, Context& context) {
  const PrefillWork work{p, PackedRows(p, context)};
  const int64_t threads =
      int64_t{p.batch} * p.queries * (p.heads + 2 * p.kv_heads) * HeadPart<T, kDim>::kLanes;
  launch(find_runs_kernel, p.batch, 32, stream_of(context), work, 0, Start::kEarly);
  launch(place_heads_kernel<T, kDim>, ceil_div(threads, kPlaceThreads), kPlaceThreads, stream_of(context),
         work, 0, Start::kEarly);
  attention_cuda(work.rows.attention(p), context);
}

}  // namespace ortops::cuda
