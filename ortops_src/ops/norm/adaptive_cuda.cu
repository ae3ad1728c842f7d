// AdaptiveNorm, with the layouts and the passes of the plain norm kernel.
#include "core/cuda/row_layout.cuh"
#include "ops/norm/adaptive.h"
#include "ops/norm/kernel.cuh"

namespace ortops {
namespace {

using namespace cuda;

// As InputRow, of residual + gate * x.
template <typename T, typename Share>
class GatedRow {
 public:
  __device__ __forceinline__ GatedRow(const AdaptiveNormParams& p, const Share& share, int64_t entry)
      : x_(static_cast<const T*>(p.x) + share.offset),
        residual_(static_cast<const T*>(p.residual) + share.offset),
        gate_(p.gate.of<T>(entry)),
        has_residual_(p.residual),
        has_gate_(p.gate.data) {
    if constexpr (Share::kHeld > 0) {
      share.for_each([&](auto place) { held_[place] = load(x_, place); });
      prefetch(p, share);
      // The branches lie outside the loops, so that the loads of all places start together.
      if (has_gate_) {
        share.for_each([&](auto place) { held_[place] = add<true>(held_[place], place); });
      } else if (has_residual_) {
        share.for_each([&](auto place) { held_[place] = add<false>(held_[place], place); });
      }
    }
    if (p.x_plus_residual) {
      share.for_each(
          [&](auto place) { store(static_cast<T*>(p.x_plus_residual) + share.offset, place, pack(place)); });
    }
  }

  __device__ auto at(auto place) const { return to_floats(pack(place)); }

 private:
  using Packed = Pack<T, Share::kWidth>;

  __device__ void prefetch(const NormParams& p, const Share& share) const {
    if (share.row + p.rows_ahead >= p.rows) return;
    const int64_t ahead = int64_t{p.rows_ahead} * p.cols;
    prefetch_row(x_ + ahead, p.cols);
    if (has_residual_) prefetch_row(residual_ + ahead, p.cols);
  }

  template <bool kGated>
  __device__ __forceinline__ Packed add(const Packed& x, Place<Share::kWidth> place) const {
    const Packed residual = load(residual_, place);
    Floats sum = to_floats(x);
    if constexpr (kGated) sum *= to_floats(load(gate_, place));
    return to_pack<T>(sum += to_floats(residual));
  }

  __device__ Packed pack(auto place) const {
    if constexpr (Share::kHeld > 0) {
      return held_[place];
    } else {
      const Packed x = load(x_, place);
      return has_gate_ ? add<true>(x, place) : has_residual_ ? add<false>(x, place) : x;
    }
  }

  const T *x_, *residual_, *gate_;
  bool has_residual_, has_gate_;
  Held<T, Share> held_;
};

template <typename T, typename W, typename Share>
__global__ void __launch_bounds__(kMaxRowThreads, 1) adaptive_norm_kernel(const AdaptiveNormParams p) {
  __shared__ ReductionBuffer buffers[2];
  const Share share(p.rows, p.cols);
  const int64_t entry = share.row / p.rows_per_entry;
  take_turn();
  if (block_is_unused(p.row_count, p.rows)) return;
  const ParameterRow<W, Share> weight(p.weight, share), bias(p.bias, share);
  const ParameterRow<T, Share> scale(p.scale.of<T>(entry), share), shift(p.shift.of<T>(entry), share);
  const GatedRow<T, Share> input(p, share, entry);
  const Moments moments = moments_of(p, share, input, buffers);

  share.for_each([&](auto place) {
    Floats y = input.at(place);
    const auto multiply = [&](const auto& factors, float offset) {
#pragma unroll
      for (int i = 0; i < Share::kWidth; ++i) y[i] *= factors[i] + offset;
    };
#pragma unroll
    for (int i = 0; i < Share::kWidth; ++i) y[i] = (y[i] - moments.mean) * moments.inverse_std;
    if (p.weight) multiply(weight.at(place), p.zero_centered);
    if (p.bias) y += bias.at(place);
    if (p.scale.data) multiply(scale.at(place), p.scale_offset);
    if (p.shift.data) y += shift.at(place);
    store(static_cast<T*>(p.y) + share.offset, place, to_pack<T>(y));
  });
}

// Rows that are no whole packs share one kernel, which reads single elements.
template <typename T, typename W>
void launch_adaptive_norm(const AdaptiveNormParams& p, cudaStream_t stream) {
  const auto launch_with = [&]<typename Share>() {
    launch_rows<Share>(adaptive_norm_kernel<T, W, Share>, stream, p, Start::kEarly);
  };
  const bool aligned = aligned_to_16(p.x, p.residual, p.weight, p.bias, p.gate.data, p.scale.data,
                                     p.shift.data, p.y, p.x_plus_residual);
  if (!aligned || p.cols % kFullPack<T> != 0) return launch_with.template operator()<RowShare<1, 0>>();
  dispatch_packed_rows<kFullPack<T>, false, 1>(p.rows, p.cols, launch_with);
}

}  // namespace

void adaptive_norm_cuda(const AdaptiveNormParams& given, Context& context) {
  AdaptiveNormParams p = given;
  p.rows_ahead = rows_to_prefetch(p.cols * float_bytes(p.dtype) * (p.residual ? 2 : 1));
  if (p.rows * p.cols <= 1 << 20) p.row_count = nullptr;  // reading it would take more time than it saves
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? launch_adaptive_norm<T, T>(p, stream_of(context))
                              : launch_adaptive_norm<T, float>(p, stream_of(context));
  });
}

}  // namespace ortops
