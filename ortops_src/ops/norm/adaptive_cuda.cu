// AdaptiveNorm, with the layouts and the passes of the plain norm kernel.
#include "core/cuda/row_layout.cuh"
#include "ops/norm/adaptive.h"
#include "ops/norm/kernel.cuh"

namespace ortops {
namespace {

using namespace cuda;

// Where `wanted` is false, a load gives zeros.
template <int N>
__device__ __forceinline__ Place<N> only_if(bool wanted, Place<N> place) {
  place.inside &= wanted;
  return place;
}

// y * (offset + factor) + term, of two vectors that may each be null. One branch serves both, so that their
// loads overlap.
template <typename W, typename Share>
class Affine {
 public:
  __device__ Affine(const void* factor, float offset, const void* term, const Share& share)
      : factor_(factor, share),
        term_(term, share),
        offset_(factor ? offset : 1),
        has_factor_(factor),
        has_term_(term) {}

  __device__ __forceinline__ void apply(Floats<Share::kWidth>& y, Place<Share::kWidth> place) const {
    if (!has_factor_ && !has_term_) return;
    const Floats factor = factor_.at(only_if(has_factor_, place)), term = term_.at(only_if(has_term_, place));
#pragma unroll
    for (int i = 0; i < Share::kWidth; ++i) y[i] = y[i] * (offset_ + factor[i]) + term[i];
  }

 private:
  ParameterRow<W, Share> factor_, term_;
  float offset_;
  bool has_factor_, has_term_;
};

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
      // All loads from memory start together. The gate comes from the cache.
      Held<T, Share> residual;
      share.for_each([&](auto place) {
        held_[place] = load(x_, place), residual[place] = load(residual_, only_if(has_residual_, place));
      });
      prefetch_inputs(p, share.row, x_, residual_, has_residual_);
      if (has_gate_) {
        share.for_each([&](auto place) { held_[place] = add<true>(held_[place], residual[place], place); });
      } else if (has_residual_) {
        share.for_each([&](auto place) { held_[place] = add<false>(held_[place], residual[place], place); });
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

  template <bool kGated>
  __device__ __forceinline__ Packed add(const Packed& x, const Packed& residual,
                                        Place<Share::kWidth> place) const {
    Floats sum = to_floats(x);
    if constexpr (kGated) sum *= to_floats(load(gate_, place));
    return to_pack<T>(sum += to_floats(residual));
  }

  __device__ Packed pack(auto place) const {
    if constexpr (Share::kHeld > 0) {
      return held_[place];
    } else {
      const Packed x = load(x_, place), residual = load(residual_, only_if(has_residual_, place));
      return has_gate_ ? add<true>(x, residual, place) : has_residual_ ? add<false>(x, residual, place) : x;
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
  const Affine<W, Share> affine(p.weight, p.zero_centered, p.bias, share);
  const Affine<T, Share> modulation(p.scale.of<T>(entry), p.scale_offset, p.shift.of<T>(entry), share);
  const GatedRow<T, Share> input(p, share, entry);
  const Moments moments = moments_of(p, share, input, buffers);

  share.for_each([&](auto place) {
    Floats y = input.at(place);
#pragma unroll
    for (int i = 0; i < Share::kWidth; ++i) y[i] = (y[i] - moments.mean) * moments.inverse_std;
    affine.apply(y, place);
    modulation.apply(y, place);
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
