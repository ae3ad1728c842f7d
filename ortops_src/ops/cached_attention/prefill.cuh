// Prefill (many tokens): one launch finds the rows' runs, one places every head, and Attention's kernel does
// the rest.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/cached_attention/heads.cuh"

namespace ortops::cuda {

struct PrefillWork : CachedAttentionParams {
  int least_tokens;     // of a row; decode takes the shorter ones
  unsigned warps_each;  // of a token
  Run* runs;            // [batch]
  Sequence* sequences;  // [batch]
  void* placed_q;       // [tokens, heads, head_size], as the scores take it
};

constexpr int kPlaceThreads = 256;
constexpr int kPlacedHeads = 3;  // by a thread, which then waits once for its token's row, slot and position

// A warp for each row.
static __global__ void __launch_bounds__(32) find_runs_kernel(const PrefillWork p) {
  const int batch = blockIdx.x;
  take_turn();
  const Run run = find_run<16>(p, batch, p.least_tokens, has_sound_bounds(p) ? INT_MAX : 0);
  if (threadIdx.x) return;
  p.runs[batch] = run;
  p.sequences[batch] = {batch,
                        run.start + run.first,
                        p.paging.table ? 0 : batch * p.keys,
                        run.count,
                        run.end_seen(p, run.first + run.count - 1),
                        run.slot};
}

// A whole warp calls this, for a token that no row has. Decode does it, if it runs.
template <typename T>
__device__ __forceinline__ void fill_rowless(const CachedAttentionParams& p, unsigned token) {
  const uint32_t word = has_sound_bounds(p) ? 0 : ~0u;
  uint4* packs = reinterpret_cast<uint4*>(static_cast<T*>(p.y.data) + token * p.y.token_stride);
  for (int pack = threadIdx.x % 32; pack < p.y.token_stride / kFullPack<T>; pack += 32)
    packs[pack] = {word, word, word, word};
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kPlaceThreads) place_heads_kernel(const PrefillWork p) {
  using Part = HeadPart<T, kDim>;
  const unsigned warp = blockIdx.x * (kPlaceThreads / 32) + threadIdx.x / 32, among_all = warp / p.warps_each;
  const int first = (warp % p.warps_each * 32 * kPlacedHeads + threadIdx.x % 32) / Part::kLanes;
  take_turn();
  if (among_all >= p.tokens) return;
  const int batch = row_of(p, among_all);
  const Run run = p.runs[batch];
  const int token = among_all - run.start;
  if (token < 0 || token >= run.size) {
    if (p.least_tokens == 1 && warp % p.warps_each == 0) fill_rowless<T>(p, among_all);
    return;
  }
  // The zeros of a padded query are its result.
  place_heads<T, kDim, kPlacedHeads, 32 / Part::kLanes>(p, run, batch, token, first,
                                                        run.has(token) ? p.placed_q : p.y.data);
}

template <typename T, int kDim>
void launch_prefill(const CachedAttentionParams& p, int least_tokens, Context& context) {
  PrefillWork work{p, least_tokens,
                   unsigned(ceil_div(p.joined_heads() * HeadPart<T, kDim>::kLanes, 32 * kPlacedHeads))};
  work.runs = static_cast<Run*>(context.scratch(p.batch * (sizeof(Run) + sizeof(Sequence))));
  work.sequences = reinterpret_cast<Sequence*>(work.runs + p.batch);
  work.placed_q = context.scratch(p.tokens * p.y.token_stride * sizeof(T));
  launch(find_runs_kernel, p.batch, 32, stream_of(context), work, 0, Start::kEarly);
  launch(place_heads_kernel<T, kDim>, ceil_div(int64_t{p.tokens} * work.warps_each, kPlaceThreads / 32),
         kPlaceThreads, stream_of(context), work, 0, Start::kEarly);

  AttentionParams whole = p;
  whole.q = {work.placed_q, 0, p.y.token_stride};
  whole.listed = work.sequences;
  whole.queries = p.tokens, whole.keys = p.cache_bytes / sizeof(T) / p.k.token_stride;
  attention_cuda(whole, context);
}

}  // namespace ortops::cuda
