// The norm kernels. A row is read from memory once, and stays in its threads' registers between passes.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/row.cuh"
#include "ops/norm/norm.h"
#include "ops/quantize/rows.cuh"

namespace ortops::cuda {

// Of the row that lies p.rows_ahead after `row`, to which x and residual point.
template <typename T>
__device__ void prefetch_inputs(const NormParams& p, int64_t row, const T* x, const T* residual,
                                bool has_residual) {
  if (row + p.rows_ahead >= p.rows) return;
  const int64_t ahead = int64_t{p.rows_ahead} * p.cols;
  prefetch_row(x + ahead, p.cols);
  if (has_residual) prefetch_row(residual + ahead, p.cols);
}

// As prefetch_smoothing.
template <typename W>
__device__ __forceinline__ void prefetch_parameters(const NormParams& p) {
  if (blockIdx.x > 0) return;
  if (p.weight) prefetch_row(static_cast<const W*>(p.weight), p.cols);
  if (p.bias) prefetch_row(static_cast<const W*>(p.bias), p.cols);
}

// One thread's share of a row of x + residual. With kHeld = 0 the row is too long for registers, and each
// pass reads it again.
template <typename T, typename Share>
class InputRow {
 public:
  __device__ __forceinline__ InputRow(const NormParams& p, const Share& share)
      : x_(static_cast<const T*>(p.x) + share.offset),
        residual_(static_cast<const T*>(p.residual) + share.offset),
        has_residual_(p.residual) {
    if constexpr (Share::kHeld > 0) {
      share.for_each([&](auto place) { held_[place] = load(x_, place); });
      prefetch_inputs(p, share.row, x_, residual_, has_residual_);
      if (has_residual_) {
        share.for_each([&](auto place) { held_[place] = add(held_[place], load(residual_, place)); });
      }
    }
    if (p.x_plus_residual) {
      share.for_each(
          [&](auto place) { store(static_cast<T*>(p.x_plus_residual) + share.offset, place, pack(place)); });
    }
  }

  __device__ auto at(auto place) const { return to_floats(pack(place)); }

 private:
  template <int N>
  static __device__ Pack<T, N> add(const Pack<T, N>& a, const Pack<T, N>& b) {
    Floats<N> sum = to_floats(a);
    return to_pack<T>(sum += to_floats(b));
  }

  __device__ auto pack(auto place) const {
    if constexpr (Share::kHeld > 0) {
      return held_[place];
    } else {
      const Pack x = load(x_, place);
      return has_residual_ ? add(x, load(residual_, place)) : x;
    }
  }

  const T* x_;
  const T* residual_;
  bool has_residual_;
  Held<T, Share> held_;
};

// One thread's share of the weight or the bias. A thread with a single pack loads it at the start, beside
// x: small inputs then wait for memory once, not twice.
template <typename W, typename Share>
class ParameterRow {
 public:
  __device__ ParameterRow(const void* data, const Share& share)
      : data_(static_cast<const W*>(data)), share_(share) {
    if constexpr (Share::kHeld == 1) {
      if (data_) share.for_each([&](auto place) { early_[place] = share.load_per_column(data_, place); });
    }
  }

  __device__ auto at(auto place) const {
    return to_floats(Share::kHeld == 1 ? early_[place] : share_.load_per_column(data_, place));
  }

 private:
  const W* data_;
  Share share_;
  Held<W, Share> early_{};  // stays 0 for an empty weight, whose pointer is null
};

// An empty row still has a scale, so its mean is taken as 0.
__device__ inline float inverse_root_mean(float squares, const NormParams& p) {
  return rsqrtf(__fdividef(squares, max(p.cols, 1)) + p.eps);
}

struct Moments {
  float mean, inverse_std;
};

// The mean first and then the variance about it: E[x^2] - E[x]^2 would cancel.
template <typename Share, typename Input>
__device__ __forceinline__ Moments moments_of(const NormParams& p, const Share& share, const Input& input,
                                              ReductionBuffer* buffers) {
  float mean = 0;
  if (p.subtract_mean) {
    share.for_each([&](auto place) {
      const Floats x = input.at(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) mean += x[i];
    });
    mean = sum_row(mean, buffers[0]) / max(p.cols, 1);
  }
  float squares = 0;
  share.for_each([&](auto place) {
    const Floats x = input.at(place);
    const float centre = place.inside ? mean : 0;
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) squares += (x[i] - centre) * (x[i] - centre);
  });
  return {mean, inverse_root_mean(sum_row(squares, buffers[1]), p)};
}

template <int N>
__device__ __forceinline__ void clamp(Floats<N>& y, const NormParams& p) {
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] = min_or_nan(max_or_nan(y[i], p.clamp_min), p.clamp_max);
}

template <typename T, typename W, typename Share>
__global__ void __launch_bounds__(1024, 1) norm_kernel(const NormParams p) {
  __shared__ ReductionBuffer buffers[2];
  if (Share::kHeld == 1) prefetch_parameters<W>(p);
  take_turn();
  if (block_is_unused(p.row_count, p.rows)) return;
  const Share share(p.rows, p.cols);
  const ParameterRow<W, Share> weight(p.weight, share), bias(p.bias, share);
  const T* addend = static_cast<const T*>(p.addend) + share.offset;
  Held<T, Share> early_addend{};  // as in ParameterRow
  if (Share::kHeld == 1 && p.addend)
    share.for_each([&](auto place) { early_addend[place] = load(addend, place); });
  const InputRow<T, Share> input(p, share);
  const Moments moments = moments_of(p, share, input, buffers);

  share.for_each([&](auto place) {
    Floats y = input.at(place);
    const Floats w = weight.at(place);
    const float unit = p.zero_centered ? moments.inverse_std : 0;
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) y[i] = (y[i] - moments.mean) * (w[i] * moments.inverse_std + unit);
    if (p.bias) y += bias.at(place);
    if (p.addend) y += to_floats(Share::kHeld == 1 ? early_addend[place] : load(addend, place));
    store(static_cast<T*>(p.y) + share.offset, place, to_pack<T>(y));
  });
}

// A row's 8-bit output is so small that instructions, not bytes, would set the speed. So without a bias or
// a clamp, y = x * weight * inverse_std is never formed: the maximum of x * weight is found beside the
// squares, in one reduction, and inverse_std joins the final multiplier.
template <typename T, typename W, typename Share>
__global__ void __launch_bounds__(1024, 1) norm_quant_kernel(const NormParams p) {
  __shared__ ReductionBuffer buffers[2];
  if (Share::kHeld == 1) prefetch_parameters<W>(p);
  take_turn();
  const Share share(p.rows, p.cols);
  const ParameterRow<W, Share> weight(p.weight, share), bias(p.bias, share);
  const InputRow<T, Share> input(p, share);

  const auto weighted = [&](auto place) {
    Floats values = input.at(place);
    return values *= weight.at(place);
  };
  Held<float, Share> kept;
  SumAndMax first;  // of x^2, and of |x * weight|
  share.for_each([&](auto place) {
    const Floats x = input.at(place), values = weighted(place);
    kept[place] = to_pack<float>(values);
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i)
      first = {first.sum + x[i] * x[i], max_or_nan(first.max, fabsf(values[i]))};
  });
  first = reduce_row(first, buffers[0]);
  const float inverse_std = inverse_root_mean(first.sum, p);

  const auto to_y = [&](auto values, auto place) {
    const Floats b = p.bias ? bias.at(place) : decltype(values){};
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) values[i] = values[i] * inverse_std + b[i];
    if (p.clamp && place.inside) clamp(values, p);
    return values;
  };
  const bool forms_y = p.bias || p.clamp || p.quantised.row_sum;
  const auto current = [&](auto place) {
    if constexpr (Share::kHeld > 0) return to_floats(kept[place]);
    return forms_y ? to_y(weighted(place), place) : weighted(place);
  };
  SumAndMax y{0, first.max * inverse_std};  // of y, and of |y|
  if (forms_y) {
    y = {};
    share.for_each([&](auto place) {
      if (Share::kHeld > 0) kept[place] = to_pack<float>(to_y(current(place), place));
      const Floats values = current(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) y = {y.sum + values[i], max_or_nan(y.max, fabsf(values[i]))};
    });
    if (!p.quantised.static_scale) y = reduce_row(y, buffers[1]);
  }

  write_quantised(p.quantised, share, p.rows, y, current, forms_y ? 1 : inverse_std);
}

void launch_layer_norm_quant(const NormParams& p, bool aligned, cudaStream_t stream);

}  // namespace ortops::cuda
