// Describes a tensor of 16-bit elements, or of pairs of bytes, to Hopper's TMA.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace ortops::cuda {

using TensorMap = CUtensorMap;

// The width of every box that is copied: 128 bytes.
constexpr int kPanelCols = 64;

struct MapAxis {
  int64_t size;
  int64_t stride;  // in elements, and a multiple of 8
  int box = 1;
};

// `cols` adjacent elements, and then the other axes. `data` starts on a 16-byte boundary, and no size is 0.
TensorMap tensor_map(const void* data, int64_t cols, std::initializer_list<MapAxis> axes);

}  // namespace ortops::cuda
