// The register layout of a 32-bit result of mma.sync, and of wgmma.
#pragma once

#include "core/cuda/pack.cuh"

namespace ortops::cuda {

// A warp's 16 rows of kCols. A thread has two of the rows, and of each eight columns an adjacent pair.
template <int kCols, typename Sum = float>
struct Fragment {
  static constexpr int kEights = kCols / 8;
  Sum values[kEights][4];

  // `half` is 0 for the upper of the thread's rows, and 1 for the lower.
  __device__ __forceinline__ Sum& at(int half, int eight, int odd) { return values[eight][2 * half + odd]; }

  // Calls visit(value, eight, odd) for one of the rows.
  template <typename Visit>
  __device__ __forceinline__ void for_row(int half, Visit visit) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      visit(at(half, eight, 0), eight, 0);
      visit(at(half, eight, 1), eight, 1);
    }
  }

  // Calls visit(value, half, eight, odd) for both.
  template <typename Visit>
  __device__ __forceinline__ void for_all(Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      for_row(half, [&](Sum& value, int eight, int odd) { visit(value, half, eight, odd); });
  }
};

// Through a shuffle, so that the compiler knows that a warp's lanes agree.
__device__ __forceinline__ unsigned uniform(unsigned value) { return __shfl_sync(~0u, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

__device__ __forceinline__ bool is_first_lane() { return threadIdx.x % 32 == 0; }

__device__ __forceinline__ int fragment_row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
__device__ __forceinline__ int fragment_col() { return threadIdx.x % 4 * 2; }

// A thread's part of 16 x 16 elements of 16 bits: a first operand, and what ldmatrix and stmatrix move.
template <typename T>
using Square = Pack<T, 8>;

// ldmatrix. Each lane names 16 bytes of shared memory, and each eight lanes' become one word of the warp.
template <typename T, bool kTransposed = false>
__device__ __forceinline__ Square<T> read_square(uint32_t address) {
  Square<T> square;
  uint32_t* w = square.words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address)
                 : "memory");
  }
  return square;
}

// The 16 columns from 16 * index on. Two adjacent results are such a part, in the same threads.
template <typename T, int kCols>
__device__ __forceinline__ Square<T> square_of(Fragment<kCols>& fragment, int index) {
  Square<T> square;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = &fragment.at(i % 2, 2 * index + i / 2, 0);
    square.words[i] = to_pack<T>(Floats<2>{{pair[0], pair[1]}}).words[0];
  }
  return square;
}

// Calls body(0) to body(kCount - 1), unrolled, so that they can index registers.
template <int kCount, typename Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

}  // namespace ortops::cuda
