// Tiles of 16-bit or 8-bit elements in shared memory: TMA fills them, and wgmma multiplies them.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <numeric>
#include <utility>

#include "core/cuda/eight_bit.cuh"
#include "core/cuda/sm90_ring.cuh"
#include "core/cuda/sm90_tensor_map.h"

namespace ortops::cuda {

// kRows rows of 128 bytes. A row's 16-byte packs are swizzled by its index, to spread over the banks.
template <typename T, int kRows>
struct alignas(1024) Panel {
  uint4 packs[kRows][kPanelCols / 8];

  __device__ __forceinline__ uint4& at(int row, int pack) { return packs[row][pack ^ row % 8]; }

  // A warp's 16 rows from `first` on, and the 16 columns from 16 * index on.
  __device__ __forceinline__ Square<T> read_square(int first, int index) {
    Square<T> square;
    uint32_t* w = square.words;
    cute::SM75_U32x4_LDSM_N::copy(lane_row(first, index), w[0], w[1], w[2], w[3]);
    return square;
  }

  __device__ __forceinline__ void write_square(int index, const Square<T>& square) {
    const uint32_t* w = square.words;
    cute::SM90_U32x4_STSM_N::copy(w[0], w[1], w[2], w[3], lane_row(0, index));
  }

  // The square's columns become the 16 rows from `first` on, and its rows the columns from 16 * index on.
  __device__ __forceinline__ void write_transposed(int first, int index, const Square<T>& square) {
    const unsigned lane = threadIdx.x % 32;
    const uint32_t* w = square.words;
    uint4& mine = packs[first + lane / 16 * 8 + lane % 8][(2 * index + lane / 8 % 2) ^ lane % 8];
    cute::SM90_U16x8_STSM_T::copy(w[0], w[1], w[2], w[3], reinterpret_cast<cute::uint128_t&>(mine));
  }

  // The 16 rows from 16 * index on.
  __device__ __forceinline__ Panel<T, 16>& slice(int index) {
    return reinterpret_cast<Panel<T, 16>*>(this)[index];
  }

 private:
  __device__ __forceinline__ cute::uint128_t& lane_row(int first, int index) {
    const unsigned lane = threadIdx.x % 32;
    return reinterpret_cast<cute::uint128_t&>(packs[first + lane % 16][(2 * index + lane / 16) ^ lane % 8]);
  }
};

constexpr auto kNormalEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kEarlyEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

// One thread starts the TMA load of a box, whose bytes `arrival` counts. Outside the tensor it gives zeros.
template <typename... Coordinates>
__device__ __forceinline__ void start_box(uint64_t eviction, const TensorMap& map, Barrier& arrival, void* to,
                                          Coordinates... at) {
  cute::SM90_TMA_LOAD::copy(&map, reinterpret_cast<uint64_t*>(&arrival), eviction, to, at...);
}

template <typename... Coordinates>
__device__ __forceinline__ void start_box(const TensorMap& map, Barrier& arrival, void* to,
                                          Coordinates... at) {
  start_box(kNormalEviction, map, arrival, to, at...);
}

// Starts the box on its way to L2.
template <typename... Coordinates>
__device__ __forceinline__ void prefetch_box(const TensorMap& map, Coordinates... at) {
  cute::SM90_TMA_LOAD::PREFETCH::copy(&map, at...);
}

// Writes up to `rows` x `cols` of a warp's fragment, 16 bytes at a time, through a panel of the warp's own.
template <typename T, int kCols>
__device__ __forceinline__ void store_fragment(Fragment<kCols>& fragment, Panel<T, 16>& staging, T* to,
                                               int64_t row_stride, int rows, int cols) {
  constexpr int kWidth = std::gcd(kCols, kPanelCols), kLanes = kWidth / 8, kRowStep = 32 / kLanes;
  const int row = threadIdx.x % 32 / kLanes, pack = threadIdx.x % kLanes;
  to += row * row_stride + 8 * pack;
  unrolled<kCols / kWidth>([&](int panel) {
    __syncwarp();
    unrolled<kWidth / 16>(
        [&](int i) { staging.write_square(i, square_of<T>(fragment, panel * kWidth / 16 + i)); });
    __syncwarp();
    unrolled<16 / kRowStep>([&](int i) {
      const uint4 elements = staging.at(row + i * kRowStep, pack);
      if (row + i * kRowStep < rows && panel * kWidth + 8 * pack < cols)
        __stwb(reinterpret_cast<uint4*>(to + i * kRowStep * row_stride + panel * kWidth), elements);
    });
  });
}

// Where wgmma finds an operand in adjacent panels.
class Operand {
 public:
  template <typename T, int kRows>
  __device__ explicit Operand(const Panel<T, kRows>* first)
      : low_(shared_address(first) / 16 % (1 << 14) | sizeof(*first) / 16 << 16) {}

  __device__ __forceinline__ Operand moved(int bytes) const {
    Operand other = *this;
    other.low_ += bytes / 16;
    return other;
  }
  __device__ __forceinline__ Operand down(int rows) const { return moved(rows * 2 * kPanelCols); }

  // The upper word: eight rows take 1024 bytes, and the swizzle is that of 128.
  __device__ __forceinline__ uint64_t descriptor() const {
    return uint64_t{1024 / 16 | 1 << 30} << 32 | low_;
  }

 private:
  uint32_t low_;
};

// A warpgroup's MMAs of 64 rows by kCols, over 32 bytes of k. They run asynchronously, from begin_wgmma()
// until wait_for_wgmma(). Unless `adds`, an MMA overwrites the accumulators.
template <typename T, int kCols>
class Wgmma {
  using Wide = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;
  using Narrow = std::conditional_t<std::is_same_v<T, int8_t>, int8_t, cute::float_e4m3_t>;
  using Element = std::conditional_t<sizeof(T) == 2, Wide, Narrow>;
  using Accumulator = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
  using Sums = Fragment<kCols, SumOf<T>>;
  using Shape = cute::Shape<cute::_64, cute::Int<kCols>, cute::Int<32 / sizeof(T)>>;
  using Major = cute::SM90::GMMA::Major;

  template <typename Atom, size_t... kIndex, typename... Operands>
  static __device__ __forceinline__ void issue(Sums& sums, bool adds, std::index_sequence<kIndex...>,
                                               Operands... operands) {
    Atom::fma(operands..., sums.values[kIndex / 4][kIndex % 4]..., cute::SM90::GMMA::ScaleOut(adds));
  }

  // The first operand is an Operand, or a Square in registers.
  template <Major kOfA, Major kOfB, typename A>
  static __device__ __forceinline__ void multiply(const A& a, Operand b, Sums& sums, bool adds) {
    using namespace cute::SM90::GMMA;
    constexpr auto kSums = std::make_index_sequence<kCols / 2>();
    if constexpr (std::is_same_v<A, Operand>) {
      using Atom = decltype(ss_op_selector<Element, Element, Accumulator, Shape, kOfA, kOfB>());
      issue<Atom>(sums, adds, kSums, a.descriptor(), b.descriptor());
    } else {
      using Atom = decltype(rs_op_selector<Element, Element, Accumulator, Shape, kOfA, kOfB>());
      issue<Atom>(sums, adds, kSums, a.words[0], a.words[1], a.words[2], a.words[3], b.descriptor());
    }
  }

 public:
  // a [64, k] x b [kCols, k]^T
  template <typename A>
  static __device__ __forceinline__ void times_transposed(const A& a, Operand b, Sums& sums, bool adds) {
    multiply<Major::K, Major::K>(a, b, sums, adds);
  }

  // a [64, 16] x b [16, kCols]
  template <typename A>
  static __device__ __forceinline__ void times(const A& a, Operand b, Sums& sums, bool adds) {
    multiply<Major::K, Major::MN>(a, b, sums, adds);
  }

  // a [16, 64]^T x b [16, kCols]
  static __device__ __forceinline__ void transposed_times(Operand a, Operand b, Sums& sums, bool adds) {
    multiply<Major::MN, Major::MN>(a, b, sums, adds);
  }
};

// Keeps the compiler from moving a use of the sums across this point.
template <int kCols, typename Sum>
__device__ __forceinline__ void pin(Fragment<kCols, Sum>& sums) {
  sums.for_all([](Sum& sum, int, int, int) { cute::warpgroup_fence_operand(sum); });
}

__device__ __forceinline__ void begin_wgmma() { cute::warpgroup_arrive(); }
__device__ __forceinline__ void commit_wgmma() { cute::warpgroup_commit_batch(); }

// For all but the latest kPending batches.
template <int kPending>
__device__ __forceinline__ void wait_for_wgmma() {
  cute::warpgroup_wait<kPending>();
}

}  // namespace ortops::cuda
