// A warp's two GEMMs, q x k^T and weights x v, from tiles in shared memory into fragments.
// The gradients' GEMMs have the same two forms.
#pragma once

#include "core/cuda/sixteen_bit.cuh"
#include "ops/attention/sm80_tiles.cuh"

namespace ortops::cuda {

// 16-bit types, on tensor cores.
template <typename Tile, typename T = typename Tile::T>
struct WarpMma {
  using Scores = Fragment<Tile::kCols>[Tile::kSlices];

  // The column of the head that a thread's pair of the result starts at.
  static __device__ int result_col(int eight) { return 8 * eight + fragment_col(); }

  static __device__ __forceinline__ void add_scores(const T* q, const T* k, Scores& scores) {
    const int lane = threadIdx.x % 32;
    const uint32_t my_q = shared_address(q + lane % 16 * Tile::kPitch + lane / 16 * 8);
    const uint32_t my_k = shared_address(k + (lane % 8 + lane / 16 * 8) * Tile::kPitch + lane / 8 % 2 * 8);
    unrolled<Tile::kDim / 16>([&](int step) {
      Square a[Tile::kSlices];
      unrolled<Tile::kSlices>([&](int slice) { a[slice] = load_square<false>(my_q, slice, step); });
      unrolled<Tile::kCols / 16>(
          [&](int keys) { multiply_add(a, load_square<false>(my_k, keys, step), scores, keys); });
    });
  }

  template <int kDim>
  static __device__ __forceinline__ void add_values(Scores& weights, const T* v,
                                                    Fragment<kDim> (&result)[Tile::kSlices]) {
    const int lane = threadIdx.x % 32;
    const uint32_t my_v = shared_address(v + lane % 16 * Tile::kPitch + lane / 16 * 8);
    unrolled<Tile::kCols / 16>([&](int step) {
      Square a[Tile::kSlices];
      unrolled<Tile::kSlices>([&](int slice) { a[slice] = square_of<T>(weights[slice], step); });
      unrolled<kDim / 16>(
          [&](int cols) { multiply_add(a, load_square<true>(my_v, step, cols), result, cols); });
    });
  }

 private:
  using Square = cuda::Square<T>;

  // `row` and `col` count squares.
  template <bool kTransposed>
  static __device__ __forceinline__ Square load_square(uint32_t mine, int row, int col) {
    return read_square<T, kTransposed>(mine + 16 * (row * Tile::kPitch + col) * sizeof(T));
  }

  // Into the 16 columns of each slice from 16 * square on.
  template <int kCols>
  static __device__ __forceinline__ void multiply_add(const Square (&a)[Tile::kSlices], const Square& b,
                                                      Fragment<kCols> (&sums)[Tile::kSlices], int square) {
    unrolled<2 * Tile::kSlices>([&](int i) {
      mma_16bit<T>(sums[i / 2].values[2 * square + i % 2], a[i / 2].words, b.words + i % 2 * 2);
    });
  }
};

// fp32, with FMAs: tensor cores would round it to TF32.
template <typename Tile>
struct WarpMma<Tile, float> {
  using Scores = Fragment<Tile::kCols>[Tile::kSlices];
  static constexpr int kRows = 2 * Tile::kSlices;  // of a thread

  // A thread has four adjacent columns of each 16, so that it reads v 16 bytes at a time.
  static __device__ int result_col(int eight) { return eight / 2 * 16 + 2 * fragment_col() + eight % 2 * 2; }

  static __device__ __forceinline__ void add_scores(const float* q, const float* k, Scores& scores) {
    q += fragment_row(0) * Tile::kPitch;
    k += fragment_col() * Tile::kPitch;
    // Eight terms are added up on their own first: one long chain would round three times as badly.
#pragma unroll 1
    for (int col = 0; col < Tile::kDim; col += 8) {
      Floats<8> a[kRows];
      unrolled<kRows>([&](int row) { a[row] = read<8>(q + 8 * row * Tile::kPitch + col); });
      unrolled<Tile::kCols / 4>([&](int key) {
        const Floats b = read<8>(k + (key / 2 * 8 + key % 2) * Tile::kPitch + col);
        unrolled<kRows>([&](int row) {
          float sum = a[row][0] * b[0];
          unrolled<7>([&](int i) { sum += a[row][i + 1] * b[i + 1]; });
          scores[row / 2].at(row % 2, key / 2, key % 2) += sum;
        });
      });
    }
  }

  template <int kDim>
  static __device__ __forceinline__ void add_values(Scores& weights, const float* v,
                                                    Fragment<kDim> (&result)[Tile::kSlices]) {
    v += result_col(0);
    // A row's weights are spread over four lanes, which hand them out in turn.
#pragma unroll 1
    for (int lane = 0; lane < 4; ++lane, v += 2 * Tile::kPitch) {
      unrolled<Tile::kCols / 4>([&](int key) {
        float a[kRows];
        unrolled<kRows>([&](int row) {
          a[row] = __shfl_sync(~0u, weights[row / 2].at(row % 2, key / 2, key % 2), lane, 4);
        });
        unrolled<kDim / 16>([&](int cols) {
          const Floats b = read<4>(v + (key / 2 * 8 + key % 2) * Tile::kPitch + 16 * cols);
          unrolled<kRows>([&](int row) {
            unrolled<4>(
                [&](int i) { result[row / 2].at(row % 2, 2 * cols + i / 2, i % 2) += a[row] * b[i]; });
          });
        });
      });
    }
  }

 private:
  template <int N>
  static __device__ __forceinline__ Floats<N> read(const float* shared) {
    Floats<N> floats;
    unrolled<N / 4>([&](int i) {
      const float4 four = reinterpret_cast<const float4*>(shared)[i];
      floats[4 * i] = four.x, floats[4 * i + 1] = four.y, floats[4 * i + 2] = four.z,
                 floats[4 * i + 3] = four.w;
    });
    return floats;
  }
};

// For the backward pass's GEMMs but that of the scores, which must be rounded as the forward pass's were.
template <typename Tile>
struct GradientMma : WarpMma<Tile> {};

// A result leaves through the warp's rows of a tile, so that it is stored 16 bytes at a time.
template <typename Tile, int kDim, typename T>
__device__ __forceinline__ void store_result(T* to, int64_t token_stride, int head_size, T* rows, int count,
                                             Fragment<kDim> (&result)[Tile::kSlices], float factor = 1) {
  unrolled<Tile::kSlices>([&](int i) {
    unrolled<2>([&](int half) {
      unrolled<kDim / 8>([&](int eight) {
        const Floats<2> pair{{result[i].at(half, eight, 0) * factor, result[i].at(half, eight, 1) * factor}};
        store(rows + (16 * i + fragment_row(half)) * Tile::kPitch + WarpMma<Tile>::result_col(eight),
              to_pack<T>(pair));
      });
    });
  });
  __syncwarp();
  store_rows<Tile, kDim>(to, token_stride, head_size, rows, count);
}

}  // namespace ortops::cuda
