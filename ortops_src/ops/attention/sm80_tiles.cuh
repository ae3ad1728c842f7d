// The generic kernel's tiles in shared memory, and the copies that fill and empty them.
#pragma once

#include "core/cuda/pack.cuh"
#include "ops/attention/masking.cuh"

namespace ortops::cuda {

// A block has kWarps warps, each with kSlices fragments of 16 queries, and takes kKeys keys at a time.
// Heads are padded with zeros to kDim columns. kBlocks of them should fit a multiprocessor's registers.
// Shared memory holds kStages tiles each of k and v.
template <typename Element, int kPaddedDim, int kWarpCount, int kSliceCount, int kKeyCount, int kBlockCount,
          int kStageCount>
struct Tiling {
  using T = Element;
  static constexpr int kDim = kPaddedDim, kWarps = kWarpCount, kSlices = kSliceCount, kKeys = kKeyCount;
  static constexpr int kBlocks = kBlockCount, kStages = kStageCount, kThreads = 32 * kWarps;
  static constexpr int kWarpQueries = 16 * kSlices, kQueries = kWarps * kWarpQueries;
  // 16 bytes more than a row needs, so that the same column of eight rows falls into different banks.
  static constexpr int kPitch = kDim + kFullPack<T>;
  static constexpr int kSharedBytes = (kQueries + 2 * kStages * kKeys) * kPitch * sizeof(T);
  static_assert(kSharedBytes <= 99 << 10, "the most that every GPU from sm_80 on gives a block");
};

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// How kThreads threads cover rows of a tile, 16 bytes each at a time.
template <typename Tile, int kThreads>
struct RowCover {
  static constexpr int kWidth = kFullPack<typename Tile::T>;
  static constexpr int kLanes = Tile::kDim / kWidth % 8 == 0 ? 8 : 4;  // to a row
  static constexpr int kRowStep = kThreads / kLanes, kColStep = kLanes * kWidth;
  const int row = threadIdx.x % kThreads / kLanes, col = threadIdx.x % kLanes * kWidth;
};

// Starts a copy of kRows tokens of one head. Rows that are not `wanted` become zeros, and are not read.
template <typename Tile, int kRows, typename T>
__device__ __forceinline__ void start_copy(T* tile, const T* from, int64_t token_stride, int head_size,
                                           const Bits<kRows>& wanted) {
  const RowCover<Tile, Tile::kThreads> cover;
  static_assert(32 % cover.kRowStep == 0);
  const uint32_t to = shared_address(tile + cover.row * Tile::kPitch + cover.col);
  from += cover.row * token_stride + cover.col;
  const auto for_each_pack = [&](auto copy) {
#pragma unroll
    for (int row = 0; row < kRows; row += cover.kRowStep, from += cover.kRowStep * token_stride) {
#pragma unroll
      for (int col = 0; col < Tile::kDim; col += cover.kColStep)
        copy(to + static_cast<uint32_t>((row * Tile::kPitch + col) * sizeof(T)), from + col, row, col);
    }
  };
  if (wanted.all() && head_size == Tile::kDim) {
    return for_each_pack([](uint32_t shared, const T* global, int, int) {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(global));
    });
  }
  for_each_pack([&](uint32_t shared, const T* global, int row, int col) {
    const uint32_t rows = cover.col + col < head_size ? wanted.words[row / 32] >> cover.row : 0;
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
            shared),
        "l"(global), "r"(rows & 1u << row % 32));
  });
}

// Afterwards all copies have arrived, and every warp has finished what came before.
__device__ __forceinline__ void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Writes out the first `count` of a warp's own rows.
template <typename Tile, typename T>
__device__ __forceinline__ void store_rows(T* to, int64_t token_stride, int head_size, const T* rows,
                                           int count) {
  const RowCover<Tile, 32> cover;
  using Wide = Pack<T, cover.kWidth>;
  to += cover.row * token_stride + cover.col;
  rows += cover.row * Tile::kPitch + cover.col;
#pragma unroll
  for (int row = 0; row < Tile::kWarpQueries; row += cover.kRowStep, to += cover.kRowStep * token_stride) {
#pragma unroll
    for (int col = 0; col < Tile::kDim; col += cover.kColStep) {
      if (cover.row + row < count && cover.col + col < head_size)
        store(to + col, *reinterpret_cast<const Wide*>(rows + row * Tile::kPitch + col));
    }
  }
}

}  // namespace ortops::cuda
