// For kernels that give each row of a matrix to blockDim.x threads.
// Above 32, blockDim.x is a multiple of 32, and a block has one row. Otherwise a block has blockDim.y rows,
// and blockDim.x is RowShare's kLanes or, with one pack a thread, any power of two.
#pragma once

#include "core/cuda/pack.cuh"

namespace ortops::cuda {

// One of a thread's packs, of N elements. Past the row's end it is not `inside`: it loads as zeros and is not
// stored, so that the arithmetic between needs no branches.
template <int N>
struct Place {
  static constexpr int kWidth = N;
  int slot;
  int first, step;  // the column is their sum; step is a constant, which the instruction carries
  bool inside;
};

// An element of a ragged row, before its first pack or after its last.
struct Edge : Place<1> {};

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> load(const T* row, Place<N> place) {
  const T* mine = row + place.first;
  Pack<T, N> pack{};
  if (place.inside) pack = load<N>(mine + place.step);
  return pack;
}

template <typename T, int N>
__device__ __forceinline__ void store(T* row, Place<N> place, const Pack<T, N>& pack) {
  T* mine = row + place.first;
  if (place.inside) store(mine + place.step, pack);
}

// A thread's packs of its row, kWidth elements each. With kHeld > 0, kLanes threads take kLanes * kHeld
// adjacent packs, and loops unroll, so that they can stay in registers. Fewer lanes than a warp's must hold
// the whole row. With kHeld = 0 the row may have any length.
//
// A ragged row's length is no multiple of kWidth, so rows start anywhere in a pack. Packs then cover the
// row's aligned middle, and the first warp takes an Edge a thread. Such a row needs a whole warp.
template <int kPackWidth, int kPacksHeld, bool kRagged = false, int kLaneCount = 32>
struct RowShare {
  static constexpr int kWidth = kPackWidth, kHeld = kPacksHeld, kLanes = kLaneCount;
  static constexpr bool kIsRagged = kRagged;
  int64_t row;
  int64_t offset;  // of the row's first element
  int cols;        // 0 past the last row, where threads stay for the shuffles
  int begin, end;  // the columns that packs cover

  // The most packs that a row has. A ragged one leaves a pack's worth to its edge, for load_per_column.
  static constexpr __host__ __device__ int packs_in(int cols) {
    return cols < kWidth ? 0 : cols / kWidth - kRagged;
  }

  __device__ RowShare(int64_t rows, int row_length)
      : row(int64_t{blockIdx.x} * blockDim.y + threadIdx.y),
        offset(row * row_length),
        cols(row < rows ? row_length : 0),
        begin(kRagged ? -offset & (kWidth - 1) : 0),
        end(kRagged ? begin + packs_in(cols - begin) * kWidth : cols) {}

  template <typename Body>
  __device__ __forceinline__ void for_each(Body body) const {
    const int thread = threadIdx.x;
    if constexpr (kRagged) {
      const int col = thread < begin ? thread : thread - begin + end;
      body(Edge{{0, col, 0, col < cols}});
    }
    if constexpr (kHeld > 0) {
      const int first = begin + (threadIdx.x / 32 * 32 * kHeld + threadIdx.x % 32) * kWidth;
#pragma unroll
      for (int slot = 0; slot < kHeld; ++slot) {
        const int step = slot * kLanes * kWidth;
        body(Place<kWidth>{slot, first, step, first + step < end});
      }
    } else {
#pragma unroll 2
      for (int col = begin + thread * kWidth; col < end; col += blockDim.x * kWidth)
        body(Place<kWidth>{0, col, 0, true});
    }
  }

  // From a vector that all rows share, such as a weight. It starts on a boundary where a ragged row may not.
  template <typename T, int N>
  __device__ __forceinline__ Pack<T, N> load_per_column(const T* vector, Place<N> place) const {
    if constexpr (kRagged && N > 1) {
      const int skipped = begin % kFullPack<T>;
      const Place<N + kFullPack<T>> around{place.slot, place.first - skipped, place.step, place.inside};
      return without_first<N>(load(vector, around), skipped);
    } else {
      return load(vector, place);
    }
  }
};

// Registers for a value at each of a thread's places. With kHeld = 0 its packs all share one.
template <typename T, typename Share>
class Held {
 public:
  __device__ auto& operator[](Place<Share::kWidth> place) { return packs_[place.slot]; }
  __device__ auto& operator[](Place<Share::kWidth> place) const { return packs_[place.slot]; }
  __device__ auto& operator[](Edge) { return edge_; }
  __device__ auto& operator[](Edge) const { return edge_; }

 private:
  Pack<T, Share::kWidth> packs_[Share::kHeld > 0 ? Share::kHeld : 1];
  Pack<T, 1> edge_;
};

// A sum, and a maximum of values that are not negative. A NaN wins the maximum.
struct SumAndMax {
  float sum = 0;
  float max = 0;
};

// Combines the values of `lanes` adjacent lanes, a power of two.
template <bool kWithMax>
__device__ __forceinline__ SumAndMax reduce_lanes(SumAndMax value, int lanes) {
  if (lanes == 32) {
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2) value.sum += __shfl_xor_sync(~0u, value.sum, offset);
    // Such floats order as their bits do.
    if (kWithMax) value.max = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(value.max)));
  } else {
#pragma unroll 1
    for (int offset = lanes / 2; offset > 0; offset /= 2) {
      value.sum += __shfl_xor_sync(~0u, value.sum, offset);
      if (kWithMax) value.max = max_or_nan(value.max, __shfl_xor_sync(~0u, value.max, offset));
    }
  }
  return value;
}

// Each reduction of a kernel needs its own, in shared memory.
using ReductionBuffer = float2[32];

// Combines one value from each of a row's threads, in a fixed order, and gives the result to all of them.
template <bool kWithMax = true>
__device__ __forceinline__ SumAndMax reduce_row(SumAndMax value, ReductionBuffer& buffer) {
  value = reduce_lanes<kWithMax>(value, min(blockDim.x, 32));
  if (blockDim.x <= 32) return value;

  const int lane = threadIdx.x % 32;
  if (lane == 0) buffer[threadIdx.x / 32] = {value.sum, value.max};
  __syncthreads();
  const float2 part = lane < blockDim.x / 32 ? buffer[lane] : float2{};
  return reduce_lanes<kWithMax>({part.x, part.y}, 32);
}

__device__ __forceinline__ float sum_row(float value, ReductionBuffer& buffer) {
  return reduce_row<false>({value}, buffer).sum;
}

}  // namespace ortops::cuda
