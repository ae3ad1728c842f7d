// From a warp's wgmma sums to y, for the 16-bit GEMMs.
#pragma once

#include "core/cuda/sm90_tiles.cuh"
#include "ops/activation/for_16_bits.cuh"

namespace ortops::cuda {

// With a gate, y is activation(the first half of the columns) * the second half. The other arguments are
// those of store_fragment.
template <bool kGated, typename T, int kCols>
__device__ __forceinline__ void store_activated(Activation activation, Fragment<kCols>& sums,
                                                Panel<T, 16>& staging, T* to, int64_t row_stride, int rows,
                                                int cols) {
  const auto activate = [&](auto& fragment) {
    with_16_bit_activation(activation, [&](auto function) {
      fragment.for_all([&](float& value, int, int, int) { value = function(value); });
    });
  };
  if constexpr (kGated) {
    Fragment<kCols / 2> y;
    y.for_all([&](float& value, int half, int eight, int odd) { value = sums.at(half, eight, odd); });
    activate(y);
    y.for_all(
        [&](float& value, int half, int eight, int odd) { value *= sums.at(half, y.kEights + eight, odd); });
    store_fragment(y, staging, to, row_stride, rows, cols);
  } else {
    activate(sums);
    store_fragment(sums, staging, to, row_stride, rows, cols);
  }
}

}  // namespace ortops::cuda
