// Small fp32 products in one launch. cuBLASLt splits their k over blocks, and spends a second launch on the
// sum; here the warps of a block split it, and add their parts in shared memory.
#pragma once

#include "core/cuda/pack.cuh"
#include "ops/matmul/activation.h"

namespace ortops::cuda::small_fp32 {

constexpr int kTile = 32;   // a block computes kTile x kTile of y
constexpr int kChunk = 16;  // the k that a warp takes at a time
constexpr int kWarps = 12;

// [outer, k] if k_is_last, else [k, outer]. The last axis is a multiple of 4.
struct Operand {
  const float* data;
  int outer;
  bool k_is_last;
};

struct Params {
  Operand a, b;       // outer is m for a, and n, a multiple of 4, for b
  const float* bias;  // [n], or null
  float* y;           // [m, n]
  int k;
  Activation activation;
};

using Quad = Pack<float, 4>;

// A warp's chunk of one operand, on its way from global to shared memory: four quads a lane.
class Chunk {
 public:
  // Whatever lies outside the operand is zero.
  __device__ void load_from(const Operand& from, int first_outer, int first_k, int k_size, int lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int outer = first_outer + (from.k_is_last ? lane / 4 + 8 * i : lane % 8 * 4);
      const int k = first_k + (from.k_is_last ? lane % 4 * 4 : lane / 8 + 4 * i);
      quads_[i] = {};
      if (outer < from.outer && k < k_size) {
        quads_[i] = load<4>(from.data + (from.k_is_last ? outer * k_size + k : k * from.outer + outer));
      }
    }
  }

  __device__ void store_to(float* tile, bool k_is_last, int lane) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (k_is_last) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          tile[index(lane % 4 * 4 + j, lane / 4 + 8 * i)] = __uint_as_float(quads_[i].words[j]);
      } else {
        store(tile + index(lane / 8 + 4 * i, lane % 8 * 4), quads_[i]);
      }
    }
  }

  // A tile is [kChunk, kTile]. The swizzle spreads a transposing store over all banks, and keeps quads whole.
  static __device__ int index(int k, int outer) { return k * kTile + (outer ^ k / 4 * 8); }

 private:
  Quad quads_[4];
};

__device__ inline Floats<4> quad_at(const float* shared) {
  const float4 quad = *reinterpret_cast<const float4*>(shared);
  return {quad.x, quad.y, quad.z, quad.w};
}

__global__ void __launch_bounds__(kWarps * 32, 1) small_fp32_kernel(const Params p) {
  // For each warp: its chunks of a and b, and at the end its part of the tile.
  __shared__ alignas(16) float shared[kWarps][kTile * kTile];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int col_tiles = (p.b.outer + kTile - 1) / kTile;
  const int first_row = blockIdx.x / col_tiles * kTile, first_col = blockIdx.x % col_tiles * kTile;
  float *a_tile = shared[warp], *b_tile = a_tile + kChunk * kTile;

  // A lane sums 4 rows by 8 columns, while the warp's next chunk is in flight.
  const int my_row = lane % 8 * 4, my_col = lane / 8 * 8;
  Floats<4> sums[4][2] = {};
  Chunk a, b;
  const auto fetch = [&](int k) {
    a.load_from(p.a, first_row, k, p.k, lane);
    b.load_from(p.b, first_col, k, p.k, lane);
  };
  fetch(warp * kChunk);
  for (int first_k = warp * kChunk; first_k < p.k; first_k += kWarps * kChunk) {
    a.store_to(a_tile, p.a.k_is_last, lane);
    b.store_to(b_tile, p.b.k_is_last, lane);
    __syncwarp();
    fetch(first_k + kWarps * kChunk);
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      const Floats<4> rows = quad_at(a_tile + Chunk::index(k, my_row));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats<4> cols = quad_at(b_tile + Chunk::index(k, my_col + 4 * half));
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
  if (row >= kTile || first_row + row >= p.a.outer || first_col + col >= p.b.outer) return;
  Floats<4> y = {};
#pragma unroll
  for (int part = 0; part < kWarps; ++part) y += quad_at(shared[part] + part_index(row, col));
  if (p.bias) y += to_floats(load<4>(p.bias + first_col + col));
  activate(p.activation, y.values);
  store(p.y + (first_row + row) * p.b.outer + first_col + col, to_pack<float>(y));
}

}  // namespace ortops::cuda::small_fp32
