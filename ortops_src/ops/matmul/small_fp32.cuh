// Small fp32 GEMMs in one launch. cuBLASLt splits their k over blocks, and spends a second launch on the
// sum; here the warps of a block split it, and add their parts in shared memory.
#pragma once

#include "core/cuda/pack.cuh"
#include "ops/activation/functions.h"

namespace ortops::cuda::small_fp32 {

constexpr int kTile = 32;   // a block computes kTile x kTile of y
constexpr int kChunk = 16;  // the k that a warp takes at a time
constexpr int kWarps = 12;

// n is a multiple of 4, and so is m if a is transposed. k is a positive multiple of kChunk.
struct Params {
  const float* a;
  const float* b;
  const float* bias;  // [n], or null
  float* y;           // [m, n]
  int m, n, k;
  Activation activation;
};

// A tile in shared memory is [kChunk, kTile]. The swizzle spreads a transposing store over all banks, and
// keeps groups of four whole.
__device__ inline int tile_index(int k, int outer) { return k * kTile + (outer ^ k / 4 * 8); }

// Takes a warp's chunks of one operand, [outer, k] or [k, outer], through registers to shared memory.
template <bool kKIsLast>
class ChunkLoader {
 public:
  // Places past the operand's edge repeat its last elements. They only reach results that are not stored.
  __device__ ChunkLoader(const float* data, int outer_size, int k_size, int first_outer, int lane)
      : data_(data), k_stride_(kKIsLast ? 1 : outer_size), lane_(lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int outer = min(first_outer + outer_of(i), outer_size - (kKIsLast ? 1 : 4));
      offsets_[i] = outer * (kKIsLast ? k_size : 1) + k_of(i) * k_stride_;
    }
  }

  __device__ void fetch(int first_k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) quads_[i] = load<4>(data_ + (offsets_[i] + first_k * k_stride_));
  }

  __device__ void prefetch(int first_k) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) prefetch_to_l2(data_ + (offsets_[i] + first_k * k_stride_));
  }

  __device__ void store_to(float* tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kKIsLast) {
#pragma unroll
        for (int j = 0; j < 4; ++j) tile[tile_index(k_of(i) + j, outer_of(i))] = to_floats(quads_[i])[j];
      } else {
        store(tile + tile_index(k_of(i), outer_of(i)), quads_[i]);
      }
    }
  }

 private:
  // Where in the chunk this lane's i-th quad starts.
  __device__ int outer_of(int i) const { return kKIsLast ? lane_ / 4 + 8 * i : lane_ % 8 * 4; }
  __device__ int k_of(int i) const { return kKIsLast ? lane_ % 4 * 4 : lane_ / 8 + 4 * i; }

  const float* data_;
  int k_stride_, lane_;
  int offsets_[4];
  Pack<float, 4> quads_[4];
};

__device__ inline Floats<4> quad_at(const float* shared) {
  const float4 quad = *reinterpret_cast<const float4*>(shared);
  return {quad.x, quad.y, quad.z, quad.w};
}

template <bool kTransA, bool kTransB>
__global__ void __launch_bounds__(kWarps * 32, 1) small_fp32_kernel(const Params p) {
  // For each warp: its chunks of a and b, and at the end its part of the tile.
  __shared__ alignas(16) float shared[kWarps][kTile * kTile];
  // The shuffle tells the compiler that a warp's lanes loop together.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int col_tiles = (p.n + kTile - 1) / kTile;
  const int first_row = blockIdx.x / col_tiles * kTile, first_col = blockIdx.x % col_tiles * kTile;
  float *a_tile = shared[warp], *b_tile = a_tile + kChunk * kTile;

  // A lane sums 4 rows by 8 columns, while the warp's next chunk is in flight.
  const int my_row = lane % 8 * 4, my_col = lane / 8 * 8;
  Floats<4> sums[4][2] = {};
  ChunkLoader<!kTransA> a(p.a, p.m, p.k, first_row, lane);
  ChunkLoader<kTransB> b(p.b, p.n, p.k, first_col, lane);
  const auto fetch = [&](int k) {
    // Clamped, not skipped: the compiler would move loads under a branch to after the arithmetic.
    a.fetch(min(k, p.k - kChunk));
    b.fetch(min(k, p.k - kChunk));
  };
  fetch(warp * kChunk);
  // b, the weights, comes from memory, whose latency is longer than a chunk's arithmetic.
#pragma unroll 1
  for (int k = (warp + kWarps) * kChunk; k < p.k; k += kWarps * kChunk) b.prefetch(k);
#pragma unroll 1
  for (int first_k = warp * kChunk; first_k < p.k; first_k += kWarps * kChunk) {
    a.store_to(a_tile);
    b.store_to(b_tile);
    __syncwarp();
    fetch(first_k + kWarps * kChunk);
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      const Floats<4> rows = quad_at(a_tile + tile_index(k, my_row));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats<4> cols = quad_at(b_tile + tile_index(k, my_col + 4 * half));
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[i / 4][half][i % 4] += rows[i / 4] * cols[i % 4];
      }
    }
    __syncwarp();
  }

  // The parts are [kTile, kTile], swizzled so that the lanes of one column hit different banks.
  const auto part_index = [](int row, int col) { return row * kTile + (col ^ row / 4 * 4); };
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    store(shared[warp] + part_index(my_row + i / 2, my_col + i % 2 * 4), to_pack<float>(sums[i / 2][i % 2]));
  }
  __syncthreads();

  // A quad of y for each of the first threads.
  const int row = threadIdx.x / 8, col = threadIdx.x % 8 * 4;
  if (row >= kTile || first_row + row >= p.m || first_col + col >= p.n) return;
  Floats<4> y = {};
#pragma unroll
  for (int part = 0; part < kWarps; ++part) y += quad_at(shared[part] + part_index(row, col));
  if (p.bias) y += to_floats(load<4>(p.bias + first_col + col));
  activate(p.activation, y.values);
  store(p.y + (first_row + row) * p.n + first_col + col, to_pack<float>(y));
}

}  // namespace ortops::cuda::small_fp32
