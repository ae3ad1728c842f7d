// What QKNormRoPE's kernels share. A team of blockDim.x adjacent lanes, a power of two, takes a few heads of
// one token, with eight columns for each lane.
#pragma once

#include "core/cuda/fragment.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/row.cuh"
#include "core/cuda/shared_memory.cuh"
#include "ops/rope/rope.h"

namespace ortops::cuda {

// Of a table or a weight, which is in T or in fp32.
template <typename T>
__device__ __forceinline__ float element_of(const void* data, DType dtype, int64_t at) {
  return dtype == DType::kFloat32 ? static_cast<const float*>(data)[at]
                                  : float(static_cast<const T*>(data)[at]);
}

// Eight entries of a table or a weight, in T or in fp32. They are converted at their use, so that one load
// does not wait for another.
template <typename T>
class Entries {
 public:
  __device__ __forceinline__ Entries(const void* data, DType dtype, int64_t first, bool wanted)
      : is_fp32_(sizeof(T) == 4 || dtype == DType::kFloat32),
        wanted_(wanted),
        from_(pinned(static_cast<const uint4*>(data) + (first >> (is_fp32_ ? 2 : 3)))) {}

  __device__ __forceinline__ void prefetch() const {
    if (wanted_) prefetch_to_l2(from_);
  }

  __device__ __forceinline__ void read() {
    if (wanted_) low_ = __ldg(from_);
    if (wanted_ && is_fp32_) high_ = __ldg(from_ + 1);
  }

  __device__ __forceinline__ Floats<8> floats() const {
    if constexpr (sizeof(T) == 2) {
      if (!is_fp32_) return to_floats(Pack<T, 8>{{low_.x, low_.y, low_.z, low_.w}});
    }
    return to_floats(Pack<float, 8>{{low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w}});
  }

 private:
  bool is_fp32_, wanted_;
  const uint4* from_;
  uint4 low_{}, high_{};
};

// The means over a head of each of a team's sums.
template <int kHeads>
__device__ __forceinline__ void average_over_team(const RopeParams& p, float (&sums)[kHeads]) {
#pragma unroll 1
  for (int offset = blockDim.x / 2; offset > 0; offset /= 2)
    unrolled<kHeads>([&](int head) { sums[head] += __shfl_xor_sync(~0u, sums[head], offset); });
  const float share = reciprocal(p.head_size);
  unrolled<kHeads>([&](int head) { sums[head] *= share; });
}

// A whole warp calls this. `first` is the rotation of the lane's first column, `col`. The tables' values are
// the aligned eight around its entry.
template <int kHeads>
__device__ __forceinline__ void rotate(const RopeParams& p, bool applies, int col, const Rotation& first,
                                       Floats<8> cos, Floats<8> sin, Floats<8> (&x)[kHeads]) {
  if (!p.interleaved) {
    const int partner_lane = (threadIdx.y * blockDim.x + (applies ? first.partner : col) / 8) % 32;
    unrolled<8>([&](int i) { sin[i] *= first.sign; });
    return unrolled<8 * kHeads>([&](int i) {
      float& mine = x[i / 8][i % 8];
      const float partner = __shfl_sync(~0u, mine, partner_lane);
      if (applies) mine = mine * cos[i % 8] + partner * sin[i % 8];
    });
  }
  if (!applies) return;
  if (p.table_cols < p.rotary_dim) {  // four of the eight, each for a pair
    const Floats<8> all_cos = cos, all_sin = sin;
    const bool is_upper = first.entry & 4;
    unrolled<8>([&](int i) {
      cos[i] = is_upper ? all_cos[4 + i / 2] : all_cos[i / 2];
      sin[i] = is_upper ? all_sin[4 + i / 2] : all_sin[i / 2];
    });
  }
  unrolled<4 * kHeads>([&](int pair) {
    const int a = pair % 4 * 2, b = a + 1;
    Floats<8>& head = x[pair / 4];
    const float x_a = head[a], x_b = head[b];
    head[a] = x_a * cos[a] - x_b * sin[a], head[b] = x_b * cos[b] + x_a * sin[b];
  });
}

// A lane's columns are all rotated or all left, their partners lie in one lane, and a table's rows start
// on 16-byte boundaries.
inline bool fits_packs(const RopeParams& p) {
  return p.table_cols % 8 == 0 && p.rotary_dim % (p.interleaved ? 8 : 16) == 0 &&
         aligned_to_16(p.x, p.y, p.cos, p.sin, p.q.weight, p.q.bias, p.k.weight, p.k.bias);
}

}  // namespace ortops::cuda
