// WarpMma's two GEMMs for fp32, on tensor cores (3xTF32). Each operand is the sum of two TF32 numbers, and of
// their four products only the smallest, 2^-22 of the whole, is left out.
#pragma once

#include "ops/attention/sm80_mma.cuh"

namespace ortops::cuda {

template <int N>
struct SplitFloats {
  uint32_t high[N], low[N];

  // The MMA ignores a float's last 13 bits. A NaN may round to zero, and then stays in `low`.
  __device__ __forceinline__ void set(int i, float value) {
    high[i] = (__float_as_uint(value) + 0x1000) & ~0x1fffu;
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
};

// sums [16, 8] += a [16, 8] x b [8, 8]^T
__device__ __forceinline__ void mma_tf32(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

template <typename Tile>
struct SplitMma {
  using Scores = Fragment<Tile::kCols>[Tile::kSlices];

  static __device__ __forceinline__ void add_scores(const float* q, const float* k, Scores& scores) {
    const int lane = threadIdx.x % 32;
    const uint32_t my_q = shared_address(q + lane % 16 * Tile::kPitch + lane / 16 * 4);
    const uint32_t my_k = shared_address(k + (lane % 8 + lane / 16 * 8) * Tile::kPitch + lane / 8 % 2 * 4);
#pragma unroll 2
    for (int col = 0; col < Tile::kDim; col += 16) {
      Rows a[Tile::kSlices];
      unrolled<Tile::kSlices>([&](int slice) {
        unrolled<2>([&](int step) {
          const Square words = read(my_q, slice, col + 8 * step);
          unrolled<4>([&](int i) { a[slice][step].set(i, __uint_as_float(words.words[i])); });
        });
      });
      unrolled<Tile::kCols / 16>([&](int keys) {
        Cols b[2];
        unrolled<2>([&](int step) {
          const Square words = read(my_k, keys, col + 8 * step);
          unrolled<4>([&](int i) { b[i / 2][step].set(i % 2, __uint_as_float(words.words[i])); });
        });
        unrolled<2 * Tile::kSlices>([&](int i) {
          const Floats sums = multiplied(a[i / 2], b[i % 2]);
          unrolled<4>([&](int j) { scores[i / 2].values[2 * keys + i % 2][j] += sums[j]; });
        });
      });
    }
  }

  // The result has WarpMma's columns. The order of keys is free, so a thread's weights are its operand.
  template <int kDim>
  static __device__ __forceinline__ void add_values(Scores& weights, const float* v,
                                                    Fragment<kDim> (&result)[Tile::kSlices]) {
    v += fragment_col() * Tile::kPitch + 2 * fragment_row(0);
    unrolled<Tile::kCols / 16>([&](int keys) {
      Rows a[Tile::kSlices];
      unrolled<Tile::kSlices>([&](int slice) {
        unrolled<8>([&](int i) {
          a[slice][i / 4].set(i % 4, weights[slice].at(i % 2, 2 * keys + i / 4, i / 2 % 2));
        });
      });
      unrolled<kDim / 16>([&](int cols) {
        Cols b[2];  // the even columns, and the odd ones
        unrolled<4>([&](int i) {
          const int key = 16 * keys + i / 2 * 8 + i % 2;
          const float2 pair = *reinterpret_cast<const float2*>(v + key * Tile::kPitch + 16 * cols);
          b[0][i / 2].set(i % 2, pair.x), b[1][i / 2].set(i % 2, pair.y);
        });
        unrolled<2 * Tile::kSlices>([&](int i) {
          const Floats sums = multiplied(a[i / 2], b[i % 2]);
          unrolled<4>([&](int j) { result[i / 2].at(j / 2, 2 * cols + j % 2, i % 2) += sums[j]; });
        });
      });
    });
  }

 private:
  using Square = cuda::Square<__half>;  // ldmatrix moves 16 x 8 floats as well
  using Rows = SplitFloats<4>[2];       // [16, 16]
  using Cols = SplitFloats<2>[2];       // [8, 16]

  static __device__ __forceinline__ Square read(uint32_t mine, int sixteen, int col) {
    return read_square<__half>(mine + (16 * sixteen * Tile::kPitch + col) * sizeof(float));
  }

  // Tensor cores round their sums towards zero. So a chain is short, with its small terms first.
  static __device__ __forceinline__ Floats<4> multiplied(const Rows& a, const Cols& b) {
    float sums[4] = {};
    unrolled<2>([&](int i) { mma_tf32(sums, a[i].low, b[i].high), mma_tf32(sums, a[i].high, b[i].low); });
    unrolled<2>([&](int i) { mma_tf32(sums, a[i].high, b[i].high); });
    return {{sums[0], sums[1], sums[2], sums[3]}};
  }
};

template <int kDim, int... kSizes>
struct SplitTiling : Tiling<float, kDim, kSizes...> {};

template <int kDim, int... kSizes>
struct GradientMma<SplitTiling<kDim, kSizes...>> : SplitMma<SplitTiling<kDim, kSizes...>> {};

}  // namespace ortops::cuda
