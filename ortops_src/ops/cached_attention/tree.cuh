// A tree has too many tokens for each decode block to place them in turn. So one launch before the blocks
// places every head at once, and packs the ancestor mask.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/cached_attention/heads.cuh"

namespace ortops::cuda {

constexpr int kTreeWords = kMaxTree / 32;

struct PlacedTree {
  void* q;         // [batch * queries, heads, head_size], as the scores take it
  uint32_t* bits;  // [batch * queries, kTreeWords]: bit i is for the slot tree_start + i
  Run* runs;       // [batch]
};

struct TreeWork : CachedAttentionParams {
  PlacedTree placed;
  unsigned blocks_each;  // of a token: those for its heads, and then one for its mask
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kMaxTree) place_tree_kernel(const TreeWork p) {
  constexpr int kLanes = HeadPart<T, kDim>::kLanes;
  const unsigned block = blockIdx.x % p.blocks_each, row = blockIdx.x / p.blocks_each;
  const int batch = row / unsigned(p.queries), token = row % unsigned(p.queries);
  take_turn();
  const Run run = find_run(p, batch);
  if (block + 1 < p.blocks_each) {
    const int index = block * (kMaxTree / kLanes) + threadIdx.x / kLanes;
    return place_head<T, kDim>(p, index < p.heads + 2 * p.kv_heads, run, batch, token, index, p.placed.q);
  }
  const bool is_seen = run.has(token) && run.is_ancestor(p, batch, token, run.tree_start(p) + threadIdx.x);
  const uint32_t bits = __ballot_sync(~0u, is_seen);
  if (threadIdx.x % 32 == 0) p.placed.bits[int64_t{row} * kTreeWords + threadIdx.x / 32] = bits;
  if (threadIdx.x == 0 && token == 0) p.placed.runs[batch] = run;
}

template <typename T, int kDim>
PlacedTree place_tree(const CachedAttentionParams& p, Context& context) {
  const int64_t tokens = int64_t{p.batch} * p.queries, elements = p.batch * p.y.batch_stride;
  TreeWork work{p};
  T* q = static_cast<T*>(
      context.scratch(elements * sizeof(T) + tokens * kTreeWords * sizeof(uint32_t) + p.batch * sizeof(Run)));
  uint32_t* bits = reinterpret_cast<uint32_t*>(q + elements);
  work.placed = {q, bits, reinterpret_cast<Run*>(bits + tokens * kTreeWords)};
  work.blocks_each = ceil_div((p.heads + 2 * p.kv_heads) * HeadPart<T, kDim>::kLanes, kMaxTree) + 1;
  prefer_shared_memory_to_l1(place_tree_kernel<T, kDim>);
  launch(place_tree_kernel<T, kDim>, tokens * work.blocks_each, kMaxTree, stream_of(context), work, 0,
         Start::kEarly);
  return work.placed;
}

}  // namespace ortops::cuda
