// The tile scheduler of the dense and the grouped GEMMs. A group is a run of rows with a weight of its own,
// and a dense GEMM has one.
#pragma once

#include "core/cuda/launch.cuh"

namespace ortops::cuda {

// A group's tiles go down bands of about 1024 rows, so that those in flight share their operands in L2. The
// bands are equally high, as each of them reads the whole weight.
template <int kTileRows>
class TileOrder {
 public:
  __device__ TileOrder(int64_t rows, unsigned across) : down_(ceil_div(rows, kTileRows)), across_(across) {}

  __device__ unsigned count() const { return down_ * across_; }

  // Counted in tiles: x across, and y down.
  __device__ uint2 place(unsigned index) const {
    const unsigned bands = (down_ + kBand / 2) / kBand;
    if (bands <= 1) return {index / down_, index % down_};
    const unsigned band = (down_ + bands - 1) / bands;
    const unsigned first = index / (band * across_) * band, rest = index - first * across_;
    const unsigned height = min(band, down_ - first);
    return {rest / height, first + rest % height};
  }

 private:
  static constexpr unsigned kBand = 1024 / kTileRows;
  const unsigned down_, across_;
};

struct RowGroup {
  int index, first_row, rows;
  unsigned first_tile_row;  // counted over all groups
};

template <int kTileRows>
class OneGroup {
 public:
  __device__ explicit OneGroup(int rows) : rows_(rows) {}
  __device__ unsigned tile_rows() const { return ceil_div(rows_, kTileRows); }
  __device__ RowGroup holding(unsigned) const { return {0, 0, rows_, 0}; }

 private:
  int rows_;
};

// Groups whose sizes only the device knows. Whole warps call these. A lane holds one of 32 groups at a time.
template <int kTileRows, typename Starts>
class GroupsFrom {
 public:
  // `starts` is [count + 1].
  __device__ GroupsFrom(Starts starts, int count) : starts_(starts), count_(count) { read_groups(0); }

  __device__ unsigned tile_rows() const {
    unsigned sum = 0;
#pragma unroll 4
    for (int group = threadIdx.x % 32; group < count_; group += 32)
      sum += tile_rows_of(start_of(group + 1) - start_of(group));
    return __reduce_add_sync(~0u, sum);
  }

  // No call has a lower `tile_row` than the one before it.
  __device__ RowGroup holding(unsigned tile_row) {
    unsigned holders;
    while (!(holders = __ballot_sync(~0u, tile_row < end_)) && first_ + 32 < count_) {
      first_ += 32;
      read_groups(__shfl_sync(~0u, end_, 31));
    }
    const int lane = __ffs(holders) - 1, rows = __shfl_sync(~0u, rows_, lane);
    return {first_ + lane, __shfl_sync(~0u, start_, lane), rows,
            __shfl_sync(~0u, end_, lane) - tile_rows_of(rows)};
  }

 private:
  static __device__ unsigned tile_rows_of(unsigned rows) { return (rows + kTileRows - 1) / kTileRows; }
  __device__ int start_of(int group) const { return starts_[min(group, count_)]; }

  __device__ void read_groups(unsigned earlier_tile_rows) {
    const int lane = threadIdx.x % 32;
    start_ = start_of(first_ + lane), rows_ = start_of(first_ + lane + 1) - start_;
    end_ = tile_rows_of(rows_);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned lower = __shfl_up_sync(~0u, end_, distance);
      end_ += lane >= distance ? lower : 0;
    }
    end_ += earlier_tile_rows;
  }

  Starts starts_;
  int count_, first_ = 0;
  int start_, rows_;  // of the lane's group
  unsigned end_;      // of its rows of tiles
};

template <int kTileRows>
using ListedGroups = GroupsFrom<kTileRows, const int32_t*>;

struct GemmTile {
  RowGroup group;
  int row;
  unsigned across;  // counted in tiles

  __device__ int rows_left() const { return group.first_row + group.rows - row; }
};

// Blocks take tiles in rotation. `turn` counts a block's own tiles, and never falls between calls of `at`.
template <int kTileRows, template <int> typename Groups = OneGroup>
class TileScheduler {
 public:
  // `rows` are the arguments of Groups.
  template <typename... Rows>
  __device__ explicit TileScheduler(unsigned across, Rows... rows)
      : groups_(rows...), across_(across), count_(groups_.tile_rows() * across) {}

  __device__ bool has(unsigned turn) const { return index_of(turn) < count_; }

  __device__ GemmTile at(unsigned turn) {
    const RowGroup group = groups_.holding(index_of(turn) / across_);
    const uint2 place =
        TileOrder<kTileRows>(group.rows, across_).place(index_of(turn) - group.first_tile_row * across_);
    return {group, group.first_row + int(place.y) * kTileRows, place.x};
  }

 private:
  static __device__ unsigned index_of(unsigned turn) { return blockIdx.x + turn * gridDim.x; }

  Groups<kTileRows> groups_;
  const unsigned across_, count_;
};

}  // namespace ortops::cuda
