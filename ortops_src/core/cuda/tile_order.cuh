// The order of a GEMM's tiles: down bands of 1024 rows, so that those in flight share their operands in L2.
#pragma once

#include "core/cuda/launch.cuh"

namespace ortops::cuda {

template <int kTileRows>
class TileOrder {
 public:
  __device__ TileOrder(int64_t rows, unsigned across) : down_(ceil_div(rows, kTileRows)), across_(across) {}

  __device__ unsigned count() const { return down_ * across_; }

  // Counted in tiles: x across, and y down.
  __device__ uint2 place(unsigned index) const {
    const unsigned first = index / (kBand * across_) * kBand, rest = index - first * across_;
    const unsigned height = min(kBand, down_ - first);
    return {rest / height, first + rest % height};
  }

 private:
  static constexpr unsigned kBand = 1024 / kTileRows;
  const unsigned down_, across_;
};

}  // namespace ortops::cuda
