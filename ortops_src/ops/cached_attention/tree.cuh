// A tree has too many tokens for each decode block to place them in turn. So one launch before the blocks
// places every head at once, and packs the ancestor mask.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/cached_attention/heads.cuh"

namespace ortops::cuda {

constexpr int kTreeWords = kMaxTree / 32;

struct PlacedTree {
  void* q;         // [tokens, heads, head_size], as the scores take it
  uint32_t* bits;  // [tokens, kTreeWords]: bit i is for the slot tree_start + i
};

struct TreeWork : CachedAttentionParams {
  PlacedTree placed;
  int most_tokens;       // of a row
  unsigned blocks_each;  // of a token: those for its heads, and then one for its mask
};

// A whole block of kMaxTree threads calls this.
__device__ __forceinline__ void pack_ancestors(const CachedAttentionParams& p, const Run& run, int token,
                                               uint32_t* bits) {
  const bool is_seen = run.has(token) && run.is_ancestor(p, token, run.tree_start(p) + threadIdx.x);
  const uint32_t word = __ballot_sync(~0u, is_seen);
  if (threadIdx.x % 32 == 0) bits[int64_t{run.start + token} * kTreeWords + threadIdx.x / 32] = word;
}

template <typename T>
PlacedTree room_to_place(const CachedAttentionParams& p, Context& context) {
  const int64_t tokens = p.tokens, elements = tokens * p.y.token_stride;
  T* q = static_cast<T*>(context.scratch(elements * sizeof(T) + tokens * kTreeWords * sizeof(uint32_t)));
  return {q, reinterpret_cast<uint32_t*>(q + elements)};
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kMaxTree) place_tree_kernel(const TreeWork p) {
  constexpr int kLanes = HeadPart<T, kDim>::kLanes;
  const unsigned block = blockIdx.x % p.blocks_each, row = blockIdx.x / p.blocks_each;
  take_turn();
  const int batch = row_of(p, row);
  const Run run = find_run(p, batch, 0, has_sound_bounds(p) ? p.most_tokens : 0);
  const int token = row - run.start;
  if (token < 0 || token >= run.size) return;
  if (block + 1 < p.blocks_each) {
    const int index = block * (kMaxTree / kLanes) + threadIdx.x / kLanes;
    return place_heads<T, kDim>(p, run, batch, token, index, p.placed.q);
  }
  pack_ancestors(p, run, token, p.placed.bits);
}

template <typename T, int kDim>
PlacedTree place_tree(const CachedAttentionParams& p, int most_tokens, Context& context) {
  TreeWork work{p, room_to_place<T>(p, context), most_tokens};
  work.blocks_each = ceil_div(p.joined_heads() * HeadPart<T, kDim>::kLanes, kMaxTree) + 1;
  prefer_shared_memory_to_l1(place_tree_kernel<T, kDim>);
  launch(place_tree_kernel<T, kDim>, int64_t{p.tokens} * work.blocks_each, kMaxTree, stream_of(context), work,
         0, Start::kEarly);
  return work.placed;
}

}  // namespace ortops::cuda
