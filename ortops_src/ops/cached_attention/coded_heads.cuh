// An 8-bit KV cache is written by a launch of its own, for decode and prefill alike. It also places the
// queries, and packs the ancestor mask.
#pragma once

#include "ops/cached_attention/codes.h"
#include "ops/cached_attention/prefill.cuh"
#include "ops/cached_attention/tree.cuh"

namespace ortops::cuda {

struct CodingWork : CachedAttentionParams {
  PlacedTree placed;
  const Run* runs;       // [batch], or null where the rows are so short that each warp finds its own
  bool fills_rowless;    // as no decode kernel follows
  unsigned blocks_each;  // of a token: those for its heads, and with ancestors one for its mask
};

// A whole warp calls this. `place` is the token's in the cache, or -1.
template <typename T, int kDim>
__device__ __forceinline__ void code_head(const CodingWork& p, const Run& run, int token, int index,
                                          int place) {
  using Part = HeadPart<T, kDim>;
  const bool is_live = index < p.joined_heads() && run.has(token), is_value = index >= p.heads + p.kv_heads;
  Part part(p, is_live, run.start + token, index);
  float largest = 0;
  part.for_halves([&](Floats<4>& x, int col) {
    Floats<4> offset{}, scale{{1, 1, 1, 1}};
    if (is_live && !is_value) {
      const int channel = first_channel(p, index) + col;
      if (p.codes.key_offset && index >= p.heads) offset = to_floats(load<4>(p.codes.key_offset + channel));
      if (p.codes.key_scale) scale = to_floats(load<4>(p.codes.key_scale + channel));
    }
    x = to_floats(to_pack<T>(x));
    unrolled<4>([&](int i) {
      x[i] = smoothed(x[i], offset[i], scale[i], index < p.heads);
      largest = max_or_nan(largest, fabsf(x[i]));
    });
  });
#pragma unroll
  for (int offset = Part::kLanes / 2; offset > 0; offset /= 2)
    largest = max_or_nan(largest, __shfl_xor_sync(~0u, largest, offset));

  if (index < p.heads) {
    const int64_t offset = offset_in(p.y, p, 0, run.start + token, index);
    part.store_to(static_cast<T*>(p.placed.q) + offset);
    if (!is_live) part.store_to(static_cast<T*>(p.y.data) + offset);  // a padded query's zeros are its result
  }
  if (index < p.heads || !is_live || place < 0) return;
  const int kv_head = index - p.heads - is_value * p.kv_heads;
  const T scale(scale_for(largest, is_value));
  if (threadIdx.x % Part::kLanes == 0)
    static_cast<T*>(p.codes.scales)[scales_at(p, place, kv_head) + is_value] = scale;
  uint8_t* head = static_cast<uint8_t*>((is_value ? p.v : p.k).data) + offset_in(p.k, p, 0, place, kv_head);
  part.for_halves([&](Floats<4>& x, int col) {
    unrolled<4>([&](int i) { x[i] = fmaxf(x[i] / float(scale), is_value ? -INFINITY : -kLargestKeyCode); });
    *reinterpret_cast<uint32_t*>(head + col) =
        is_value ? to_pack<__nv_fp8_e4m3>(x).words[0] : to_pack<int8_t>(x).words[0];
  });
}

// Or these latencies would follow those of the token's row and slot, one after another.
template <typename T, int kDim>
__device__ __forceinline__ void prefetch_head(const CodingWork& p, int token, int index) {
  const int col = threadIdx.x % HeadPart<T, kDim>::kLanes * 8;
  if (col >= p.head_size || index >= p.joined_heads()) return;
  prefetch_to_l2(static_cast<const T*>(p.q.data) + offset_in(p.q, p, 0, token, index) + col);
  if (!p.runs) {  // a guess, for rows of equal sizes
    const int row = min(token / p.queries, p.batch - 1);
    prefetch_to_l2(p.cache_lengths + row), prefetch_to_l2(p.row_starts + row);
    if (8 * threadIdx.x < p.paging.width) prefetch_to_l2(p.paging.entry_of(row, 0) + 8 * threadIdx.x);
  }
  if (index >= p.heads + p.kv_heads) return;
  if (p.codes.key_offset) prefetch_to_l2(p.codes.key_offset + first_channel(p, index) + col);
  if (p.codes.key_scale) prefetch_to_l2(p.codes.key_scale + first_channel(p, index) + col);
  if (const int64_t position = p.positions[token]; p.cos && position >= 0 && position < p.position_limit) {
    const int64_t at = (position * p.head_size + col) / 2;
    prefetch_to_l2(p.cos + at), prefetch_to_l2(p.sin + at);
  }
}

template <typename T, int kDim>
__global__ void __launch_bounds__(kMaxTree) code_heads_kernel(const __grid_constant__ CodingWork p) {
  constexpr int kLanes = HeadPart<T, kDim>::kLanes;
  const unsigned block = blockIdx.x % p.blocks_each, among_all = blockIdx.x / p.blocks_each;
  const int index = block * (kMaxTree / kLanes) + threadIdx.x / kLanes;
  wait_for_earlier_kernel();
  allow_early_start();  // only now, as the decode kernel reads the step and the old slots before its own wait
  prefetch_head<T, kDim>(p, among_all, index);
  const int batch = row_of(p, among_all);
  Run run;
  if (p.runs) {
    run = p.runs[batch];
  } else {
    run = find_run<1>(p, batch, 0, has_sound_bounds(p) ? INT_MAX : 0);
  }
  const int token = among_all - run.start;
  if (token < 0 || token >= run.size) {
    if (p.fills_rowless && block == 0 && threadIdx.x < 32) fill_rowless<T>(p, among_all);
  } else if (p.ancestors && block + 1 == p.blocks_each) {
    pack_ancestors(p, run, token, p.placed.bits);
  } else {
    code_head<T, kDim>(p, run, token, index, run.has(token) ? place_of(p, batch, run.slot_of(token)) : -1);
  }
}

template <typename T, int kDim>
PlacedTree code_heads(const CachedAttentionParams& p, const Run* runs, bool fills_rowless, Context& context) {
  CodingWork work{p, room_to_place<T>(p, context), runs, fills_rowless};
  work.blocks_each = ceil_div(p.joined_heads() * HeadPart<T, kDim>::kLanes, kMaxTree) + bool(p.ancestors);
  prefer_shared_memory_to_l1(code_heads_kernel<T, kDim>);
  launch(code_heads_kernel<T, kDim>, int64_t{p.tokens} * work.blocks_each, kMaxTree, stream_of(context), work,
         0, Start::kEarly);
  return work.placed;
}

}  // namespace ortops::cuda
