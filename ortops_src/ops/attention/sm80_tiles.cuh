// The generic kernels' tiles in shared memory, and the copies that fill and empty them.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "ops/attention/masking.cuh"

namespace ortops::cuda {

// A block has kWarps warps, each with kSlices fragments of 16 rows, and takes kCols columns of the scores at
// a time. Rows are queries and columns are keys, except in the kernel for the gradients of k and v. Heads are
// padded with zeros to kDim columns. kBlocks of them should fit a multiprocessor's registers. Shared memory
// holds kStages pairs of the tiles that pass through, such as k and v.
template <typename Element, int kPaddedDim, int kWarpCount, int kSliceCount, int kColCount, int kBlockCount,
          int kStageCount>
struct Tiling {
  using T = Element;
  static constexpr int kDim = kPaddedDim, kWarps = kWarpCount, kSlices = kSliceCount, kCols = kColCount;
  static constexpr int kBlocks = kBlockCount, kStages = kStageCount, kThreads = 32 * kWarps;
  static constexpr int kWarpRows = 16 * kSlices, kRows = kWarps * kWarpRows;
  // 16 bytes more than a row needs, so that the same column of eight rows falls into different banks.
  static constexpr int kPitch = kDim + kFullPack<T>;

  // With `held` tiles that stay for the life of the block.
  static constexpr int shared_bytes(int held) {
    return (held * kRows + 2 * kStages * kCols) * kPitch * sizeof(T);
  }
};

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

// Starts the copy of a block's own rows.
template <typename Tile, typename T>
__device__ __forceinline__ void start_query_copy(T* to, const Tokens& from, const AttentionParams& p,
                                                 const QueryTile& tile) {
  const Sequence& sequence = tile.sequence;
  start_copy<Tile>(to, head_at<T>(from, p, sequence, sequence.first_query + tile.first, tile.head),
                   from.token_stride, p.head_size, Bits<Tile::kRows>::below(sequence.queries - tile.first));
}

// Finds a block's queries, their keys, and the head's first key and value. The results live in shared memory,
// as the fragments leave no registers. start(tile) runs as soon as the tile is known. False without work.
// They are separate variables: as one struct, they cost the tall tile for head size 128 a tenth of its speed.
template <int kQueries, typename T, typename Start>
__device__ __forceinline__ bool take_queries(const AttentionParams& p, const Schedule& schedule,
                                             const TileMask& mask, Start start, QueryTile& tile,
                                             TileKeys& keys, const T*& k, const T*& v) {
  const QueryTile mine = schedule.tile_of<kQueries>(p, blockIdx.x);
  const Sequence& sequence = mine.sequence;
  if (mine.first >= sequence.queries) return false;
  start(mine);
  if (threadIdx.x == 0) {
    const int kv_head = mine.head / (p.heads / p.kv_heads);
    tile = mine, keys = TileKeys::of(p, mask, mine, kQueries);
    k = head_at<T>(p.k, p, sequence, sequence.first_key, kv_head);
    v = head_at<T>(p.v, p, sequence, sequence.first_key, kv_head);
  }
  __syncthreads();
  return true;
}

// Afterwards all copies have arrived, and every warp has finished what came before.
__device__ __forceinline__ void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Writes out the first `count` of a warp's own rows, up to column kDim.
template <typename Tile, int kDim, typename T>
__device__ __forceinline__ void store_rows(T* to, int64_t token_stride, int head_size, const T* rows,
                                           int count) {
  const RowCover<Tile, 32> cover;
  using Wide = Pack<T, cover.kWidth>;
  to += cover.row * token_stride + cover.col;
  rows += cover.row * Tile::kPitch + cover.col;
#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += cover.kRowStep, to += cover.kRowStep * token_stride) {
#pragma unroll
    for (int col = 0; col < kDim; col += cover.kColStep) {
      if (cover.row + row < count && cover.col + col < head_size)
        store(to + col, *reinterpret_cast<const Wide*>(rows + row * Tile::kPitch + col));
    }
  }
}

}  // namespace ortops::cuda
