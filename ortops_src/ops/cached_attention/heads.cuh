// What both CUDA paths do before the scores: find a row's run, and apply QK-norm and RoPE to its heads.
#pragma once

#include "core/cuda/fragment.cuh"
#include "ops/cached_attention/rules.h"

namespace ortops::cuda {

// A whole warp calls this. Where the rows' bounds are wrong, no row has tokens and all of y is NaN.
__device__ __forceinline__ bool has_sound_bounds(const CachedAttentionParams& p) {
  if (!p.row_starts) return true;
  bool is_wrong = false;
#pragma unroll 4
  for (int row = threadIdx.x % 32; row < p.batch; row += 32) {
    const int64_t start = p.row_starts[row], end = p.row_starts[row + 1];
    is_wrong |= (row == 0 && start) | (end < start) | (end > p.tokens) | (end - start > p.queries);
  }
  return !__any_sync(~0u, is_wrong);
}

// A whole warp calls this. The run ends before the first token that is padding, or that has no slot or no row
// in the RoPE table. A row whose size is outside the limits is another kernel's, and has no tokens here.
// kLoads of a lane's positions are in flight at once.
template <int kLoads = 8>
__device__ __forceinline__ Run find_run(const CachedAttentionParams& p, int batch, int least_tokens,
                                        int most_tokens) {
  const int length = p.cache_lengths ? p.cache_lengths[batch] : 0;
  const Span span = span_of(p, batch);
  if (span.size < least_tokens || span.size > most_tokens) return {};
  const int32_t* positions = p.positions + span.start;
  const int lane = threadIdx.x % 32, leading = lane < span.size ? positions[lane] : -1;
  const auto first_where = [&](auto holds) {
    int found = __reduce_min_sync(~0u, holds(lane, leading) ? min(lane, span.size) : span.size);
    if (__builtin_expect(found <= 32, true)) return found;
#pragma unroll kLoads
    for (int token = 32 + lane; token < span.size; token += 32)
      found = min(found, holds(token, positions[token]) ? token : span.size);
    return __reduce_min_sync(~0u, found);
  };
  const int first = first_where([](int, int position) { return position >= 0; });
  if (first == span.size) return {span, 0, 0, 0};
  const int end = first_where([&](int token, int position) {
    return token >= first && (position < 0 || position >= p.position_limit);
  });
  const int slot = p.cache_lengths ? length : positions[first];
  // No `?:` between Runs here: nvcc 13.0 drops the condition if one of them leaves members to their defaults.
  const bool has_slots = p.is_cross ? slot > 0 && slot <= p.keys : slot >= 0 && slot < p.keys;
  if (!has_slots || end == first) return {span, 0, 0, 0};
  return {span, first, p.is_cross ? end - first : min(end - first, p.keys - slot), slot};
}

// A whole warp calls this. It is the last row that starts at or before the token.
__device__ __forceinline__ int row_of(const CachedAttentionParams& p, unsigned token) {
  if (!p.row_starts) return token / unsigned(p.queries);
  int count = 0;
  for (int row = 1 + threadIdx.x % 32; row < p.batch; row += 32) count += p.row_starts[row] <= int(token);
  return __reduce_add_sync(~0u, count);
}

// A thread's part of one head of qkv: four columns, and the four that they rotate with.
template <typename T, int kDim>
class HeadPart {
 public:
  static constexpr int kLanes = kDim / 8;  // to a head

  HeadPart() = default;

  // `token` counts those of all rows, and `index` the heads of q, then k, then v. A whole warp calls this.
  // Unless `wanted`, all is zero.
  __device__ __forceinline__ HeadPart(const CachedAttentionParams& p, bool wanted, int token, int index)
      : half_(p.head_size / 2) {
    const bool reads = wanted && inside(), is_value = index >= p.heads + p.kv_heads;
    Floats<4> cos{{1, 1, 1, 1}}, sin{};
    if (reads) {
      const T* head = static_cast<const T*>(p.q.data) + offset_in(p.q, p, 0, token, index);
      low_ = to_floats(load<4>(head + col_)), high_ = to_floats(load<4>(head + half_ + col_));
      if (p.cos && !is_value) {
        const int64_t at = int64_t{p.positions[token]} * half_ + col_;
        cos = to_floats(load<4>(p.cos + at)), sin = to_floats(load<4>(p.sin + at));
      }
    }
    if (p.q_norm)
      normalise(p, reads && !is_value, static_cast<const T*>(index < p.heads ? p.q_norm : p.k_norm));
    if (!p.cos || is_value) return;
    unrolled<4>([&](int i) {  // spelt out, so that every kernel rounds alike
      const float low = low_[i], high = high_[i];
      low_[i] = fmaf(low, cos[i], -__fmul_rn(high, sin[i])),
      high_[i] = fmaf(high, cos[i], __fmul_rn(low, sin[i]));
    });
  }

  __device__ __forceinline__ void store_to(T* head) const {
    if (inside()) store(head + col_, to_pack<T>(low_)), store(head + half_ + col_, to_pack<T>(high_));
  }

  // With zeros up to column kDim.
  __device__ __forceinline__ void store_padded(T* head) const {
    inside() ? store_to(head) : store(head + 2 * col_, Pack<T, 8>{});
  }

  // Calls visit(values, col) for each four of its columns.
  template <typename Visit>
  __device__ __forceinline__ void for_halves(Visit visit) {
    if (inside()) visit(low_, col_), visit(high_, half_ + col_);
  }

 private:
  __device__ __forceinline__ bool inside() const { return col_ < half_; }

  __device__ __forceinline__ void normalise(const CachedAttentionParams& p, bool applies, const T* weight) {
    float sum = 0;
    unrolled<4>([&](int i) { sum = fmaf(low_[i], low_[i], fmaf(high_[i], high_[i], sum)); });
#pragma unroll
    for (int offset = kLanes / 2; offset > 0; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
    if (!applies) return;
    const float factor = rsqrtf(sum / p.head_size + p.eps);
    const Floats low = to_floats(load<4>(weight + col_)), high = to_floats(load<4>(weight + half_ + col_));
    unrolled<4>([&](int i) { low_[i] *= factor * low[i], high_[i] *= factor * high[i]; });
  }

  int col_ = threadIdx.x % kLanes * 4, half_;
  Floats<4> low_{}, high_{};
};

// A whole warp calls this, for kCount heads of a token: `first`, and those kStep, 2 * kStep and so on after
// it. A query goes to `q`, which is laid out as y, and a key or a value to its cache.
template <typename T, int kDim, int kCount = 1, int kStep = 0>
__device__ __forceinline__ void place_heads(const CachedAttentionParams& p, const Run& run, int batch,
                                            int token, int first, void* q) {
  const int place = run.has(token) && !p.is_cross ? place_of(p, batch, run.slot_of(token)) : -1;
  HeadPart<T, kDim> parts[kCount];
  unrolled<kCount>([&](int i) {
    const int index = first + i * kStep;
    parts[i] = {p, index < p.joined_heads() && run.has(token), run.start + token, index};
  });
  unrolled<kCount>([&](int i) {
    const int index = first + i * kStep;
    if (index < p.heads) {
      parts[i].store_to(static_cast<T*>(q) + offset_in(p.y, p, 0, run.start + token, index));
    } else if (index < p.joined_heads() && place >= 0) {
      const bool is_key = index < p.heads + p.kv_heads;
      const int kv_head = index - p.heads - (is_key ? 0 : p.kv_heads);
      parts[i].store_to(static_cast<T*>(is_key ? p.k.data : p.v.data) + offset_in(p.k, p, 0, place, kv_head));
    }
  });
}

}  // namespace ortops::cuda
