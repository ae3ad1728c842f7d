// The norms' gradients in one launch, for an x that fits in a block's registers. Each row gets a block for
// dx. Beside those, a few blocks find every row's statistics again, and sum some columns over all the rows.
#pragma once

#include <algorithm>
#include <bit>

#include "core/cuda/launch.cuh"
#include "ops/norm/grad_rows.cuh"

namespace ortops::cuda::norm_grad {

constexpr int kValuesHeld = 64;     // of x, by each thread of a block that sums columns
constexpr int kMostSmallRows = 64;  // once blocks wait for a multiprocessor, two launches are faster

struct SmallWork : Work {
  int lanes;  // that share a row in such a block: a power of two
};

// Gives the mean and 1 / the standard deviation. Slots and then lanes fold the row's packs in halves, which
// is one order for any p.lanes: a row rounds alike in a shard and in the whole batch.
template <typename T, bool kLayerNorm>
__device__ __forceinline__ float2 row_statistics(const SmallWork& p, const T* row, int cols) {
  constexpr int kWidth = kFullPack<T>, kPacks = kValuesHeld / kWidth;
  const auto place_of = [&](int slot) {
    const int first = (threadIdx.x & (p.lanes - 1)) * kWidth, step = slot * p.lanes * kWidth;
    return Place<kWidth>{slot, first, step, first + step < cols};
  };
  Pack<T, kWidth> held[kPacks];
#pragma unroll
  for (int slot = 0; slot < kPacks; ++slot) held[slot] = load(row, place_of(slot));
  const auto mean_of = [&](auto term) {
    float sums[kPacks] = {};
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) {
      const Floats values = to_floats(held[slot]);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[slot] += term(values[i], place_of(slot).inside);
    }
#pragma unroll
    for (int half = kPacks / 2; half > 0; half /= 2) {
#pragma unroll
      for (int slot = 0; slot < kPacks / 2; ++slot) {
        if (slot < half) sums[slot] += sums[slot + half];
      }
    }
    return __fdividef(reduce_lanes<false>({sums[0]}, p.lanes).sum, p.cols);
  };
  const float mean = kLayerNorm ? mean_of([](float x, bool) { return x; }) : 0;
  const float variance = mean_of([&](float x, bool inside) {
    x -= inside ? mean : 0;
    return x * x;
  });
  return {mean, cols ? rsqrtf(variance + p.eps) : 0};  // past the last row, eps = 0 would give NaN
}

template <int kCount>
__device__ __forceinline__ float sum_in_pairs(auto term, int first = 0) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return sum_in_pairs<kCount / 2>(term, first) + sum_in_pairs<kCount / 2>(term, first + kCount / 2);
  }
}

// The block's columns are p.lanes packs. Neighbouring rows are added in pairs, so the sums of two shards of
// 2^n rows add up to exactly the whole batch's.
template <typename T, typename W, bool kLayerNorm>
__device__ __forceinline__ void sum_columns(const SmallWork& p, int first_col) {
  constexpr int kWidth = kFullPack<T>, kOutputs = 1 + kLayerNorm, kMostCols = 32 * kWidth;
  __shared__ Pack<float, kWidth> of_warps[kOutputs][kMostThreads / 32][32];
  const int lane = threadIdx.x & (p.lanes - 1), row = threadIdx.x >> (__ffs(p.lanes) - 1);
  const int cols = row < p.rows ? p.cols : 0, col = first_col + lane * kWidth;
  const T* x = static_cast<const T*>(p.x) + row * p.cols;
  const Place<kWidth> mine{0, col, 0, col < cols};
  const Pack my_x = load(x, mine), my_dy = load(static_cast<const T*>(p.dy) + row * p.cols, mine);
  const auto [mean, inverse_std] = row_statistics<T, kLayerNorm>(p, x, cols);

  Floats<kWidth> terms[2] = {to_floats(my_x), to_floats(my_dy)};  // for dweight, and for dbias
#pragma unroll
  for (int i = 0; i < kWidth; ++i) terms[0][i] = (terms[0][i] - mean) * inverse_std * terms[1][i];
#pragma unroll 1
  for (int offset = p.lanes; offset < 32; offset *= 2) {
#pragma unroll
    for (int i = 0; i < kOutputs * kWidth; ++i) {
      float& term = terms[i / kWidth][i % kWidth];
      term += __shfl_xor_sync(~0u, term, offset);
    }
  }
  if (threadIdx.x % 32 < p.lanes) {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) of_warps[i][threadIdx.x / 32][lane] = to_pack<float>(terms[i]);
  }
  __syncthreads();

  const int output = threadIdx.x / kMostCols, within = threadIdx.x % kMostCols;
  W* to = static_cast<W*>(output ? p.dbias : p.dweight);
  if (output >= kOutputs || !to || within >= p.lanes * kWidth || first_col + within >= p.cols) return;
  to[first_col + within] = sum_in_pairs<kMostThreads / 32>([&](int warp) {
    return __uint_as_float(of_warps[output][warp][within / kWidth].words[within % kWidth]);
  });
}

template <typename T, typename W, bool kLayerNorm>
__global__ void __launch_bounds__(kMostThreads, 1) small_norm_grad_kernel(const SmallWork p) {
  if (blockIdx.x < p.rows) return take_rows<T, W, RowShare<kFullPack<T>, 1>, kLayerNorm>(p);
  sum_columns<T, W, kLayerNorm>(p, (blockIdx.x - int(p.rows)) * p.lanes * kFullPack<T>);
}

inline int lanes_for(int64_t rows) { return std::min<int>(kMostThreads / std::bit_ceil<uint64_t>(rows), 32); }

inline bool takes_one_launch(const NormGradParams& p) {
  return (p.dweight || p.dbias) && p.rows && p.cols && p.rows <= kMostSmallRows &&
         p.cols <= lanes_for(p.rows) * kValuesHeld;
}

// The tensors start on 16-byte boundaries, and a row is whole packs.
template <typename T, typename W>
void launch_small(const NormGradParams& p, cudaStream_t stream) {
  const SmallWork work{{p, static_cast<int>(p.rows)}, lanes_for(p.rows)};
  launch(p.subtract_mean ? small_norm_grad_kernel<T, W, true> : small_norm_grad_kernel<T, W, false>,
         p.rows + ceil_div(p.cols, work.lanes * kFullPack<T>), kMostThreads, stream, work);
}

}  // namespace ortops::cuda::norm_grad
