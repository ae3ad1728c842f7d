// For kernels that give each row of a matrix to blockDim.x threads.
// Above 32, blockDim.x is a multiple of 32, and a block has one row. Otherwise a block has blockDim.y rows,
// and blockDim.x is RowShare's kLanes or, with one pack a thread, any power of two.
#pragma once

#include <climits>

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
      : RowShare(rows, row_length, int64_t{blockIdx.x} * blockDim.y) {}

  // For a block that takes further rows.
  __device__ RowShare(int64_t rows, int row_length, int64_t first_of_block)
      : row(first_of_block + threadIdx.y),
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

// A thread's share of a row: in registers, or with kHeld = 0 read again at each use.
// With kIsLastUse, its packs of 16 bytes are the first to leave L2.
template <typename T, typename Share, bool kIsLastUse = false>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const T* row, const Share& share, int readable = INT_MAX)
      : row_(row), readable_(readable) {
    if constexpr (Share::kHeld > 0) share.for_each([&](auto place) { held_[place] = read(place); });
  }

  __device__ __forceinline__ auto at(auto place) const {
    return to_floats(Share::kHeld > 0 ? held_[place] : read(place));
  }

  // Keeps the compiler from holding four 16-bit packs in fp32 between two passes, at twice the registers. It
  // cannot know that blockIdx.z is 0.
  __device__ __forceinline__ void convert_again(const Share& share) {
    if constexpr (Share::kHeld > 2 && Share::kWidth == 8) {
      share.for_each([&](auto place) {
        for (auto& word : held_[place].words) word ^= blockIdx.z;
      });
    }
  }

 private:
  __device__ __forceinline__ auto read(auto place) const {
    place.inside &= place.first + place.step < readable_;
    if constexpr (kIsLastUse && sizeof(T) * place.kWidth == 16) {
      const auto* mine = reinterpret_cast<const uint4*>(row_ + place.first + place.step);
      const uint4 words = place.inside ? __ldcs(mine) : uint4{};
      return Pack<T, place.kWidth>{{words.x, words.y, words.z, words.w}};
    } else {
      return load(row_, place);
    }
  }

  const T* row_;
  int readable_;  // packs that start at this column or later count as zeros
  Held<T, Share> held_;
};

// Asks L2 for a row that is read later. Memory then stays busy while the resident rows reduce.
template <typename T>
__device__ __forceinline__ void prefetch_row(const T* row, int cols) {
  const int col = threadIdx.x * (128 / sizeof(T));  // a cache line a thread
  if (col < cols) prefetch_to_l2(row + col);
}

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

// Two sums for the price of one, in a block of at most 16 warps: each half of a warp takes one of them.
__device__ __forceinline__ float2 sum_row(float2 values, ReductionBuffer& buffer) {
  if (blockDim.x < 32)
    return {reduce_lanes<false>({values.x}, blockDim.x).sum, reduce_lanes<false>({values.y}, blockDim.x).sum};
  const int lane = threadIdx.x % 32, half = lane / 16;
  const auto sum_half = [](float sum) {
#pragma unroll
    for (int offset = 8; offset > 0; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
    return sum;
  };
  float mine = sum_half((half ? values.y : values.x) + __shfl_xor_sync(~0u, half ? values.x : values.y, 16));
  if (blockDim.x > 32) {
    float* parts = &buffer[0].x + 16 * half;
    if (lane % 16 == 0) parts[threadIdx.x / 32] = mine;
    __syncthreads();
    mine = sum_half(lane % 16 < blockDim.x / 32 ? parts[lane % 16] : 0);
  }
  return {__shfl_sync(~0u, mine, 0), __shfl_sync(~0u, mine, 16)};
}

}  // namespace ortops::cuda
