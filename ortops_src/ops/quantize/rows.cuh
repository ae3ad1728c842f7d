// The end of every kernel that quantises rows.
#pragma once

#include "core/cuda/row_layout.cuh"
#include "ops/quantize/quantisation.h"

namespace ortops::cuda {

// `whole` is the row's. It is values(place) * factor, which saves a pass where the factor comes late.
template <typename Share, typename Values>
__device__ __forceinline__ void write_quantised(const Quantisation& to, const Share& share, int64_t rows,
                                                SumAndMax whole, Values values, float factor = 1) {
  const float largest = max_or_nan(whole.max, kSmallestRowMax), q_max = largest_quantised(to.dtype);
  if (threadIdx.x == 0 && share.row < rows) {
    if (to.row_scale) to.row_scale[share.row] = __fdividef(largest, q_max);
    if (to.row_sum) to.row_sum[share.row] = whole.sum;
  }
  const float multiplier = (to.static_scale ? *to.static_scale : __fdividef(q_max, largest)) * factor;
  const auto write = [&]<typename Q>(Q* q) {
    share.for_each([&](auto place) {
      Floats scaled = values(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) scaled[i] *= multiplier;
      store(q + share.offset, place, to_pack<Q>(scaled));
    });
  };
  if (to.dtype == DType::kInt8) {
    write(static_cast<int8_t*>(to.q));
  } else {
    write(static_cast<__nv_fp8_e4m3*>(to.q));
  }
}

// values(place) gives zeros past the row's end. It is called once, or twice for a row that is not held.
template <typename Share, typename Values>
__device__ __forceinline__ void quantise_row(const Quantisation& to, const Share& share, int64_t rows,
                                             ReductionBuffer& buffer, Values values) {
  const auto smoothed = [&](auto place) {
    Floats row = values(place);
    if (to.smoothing) row *= to_floats(share.load_per_column(to.smoothing, place));
    return row;
  };
  Held<float, Share> kept;
  SumAndMax whole;
  share.for_each([&](auto place) {
    const Floats row = smoothed(place);
    kept[place] = to_pack<float>(row);
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) whole = {whole.sum + row[i], max_or_nan(whole.max, fabsf(row[i]))};
  });
  if (!to.static_scale) whole = reduce_row(whole, buffer);
  write_quantised(to, share, rows, whole,
                  [&](auto place) { return Share::kHeld > 0 ? to_floats(kept[place]) : smoothed(place); });
}

// Before a kernel's turn, so that a single row does not wait for the factors.
__device__ __forceinline__ void prefetch_smoothing(const Quantisation& to, int cols) {
  if (to.smoothing && blockIdx.x == 0) prefetch_row(to.smoothing, cols);
}

// As launch_rows. A small launch lies between two GEMMs, and must not keep the second from starting early.
template <typename Share, typename Params>
void launch_quantising(void (*kernel)(Params), cudaStream_t stream, const Params& p) {
  if (Share::kHeld == 1) prefer_shared_memory_to_l1(kernel);
  launch_rows<Share>(kernel, stream, p, Start::kEarly);
}

// As dispatch_rows, with one layout for all rows that are no whole packs: the GEMMs are slow there too.
template <typename T, typename Body>
void dispatch_quantised_rows(int64_t rows, int cols, bool aligned, Body body) {
  if (aligned && cols % kFullPack<T> == 0)
    return dispatch_packed_rows<kFullPack<T>, false, 1>(rows, cols, body);
  body.template operator()<RowShare<1, 0>>();
}

}  // namespace ortops::cuda
