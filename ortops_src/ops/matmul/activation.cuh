// The pass after a product, for what cuBLASLt's epilogue lacks.
#pragma once

#include "core/cuda/pack.cuh"
#include "ops/matmul/matmul.h"

namespace ortops::cuda {

template <int N>
__device__ __forceinline__ Floats<N> activate(Activation activation, Floats<N> values) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  };
  const auto times_sigmoid = [](float x, float u) { return __fdividef(x, 1 + __expf(-u)); };
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      apply([](float x) { return max_or_nan(x, 0); });
      break;
    case Activation::kGelu:
      apply([](float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); });
      break;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      apply([&](float x) { return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x)); });
      break;
    case Activation::kSilu:
      apply([&](float x) { return times_sigmoid(x, x); });
      break;
  }
  return values;
}

template <typename T>
struct ActivationParams {
  const T* product;  // [rows, cols], or [rows, 2 * cols] if gated; may be y if not
  const T* bias;     // as a row of product, or null
  T* y;              // [rows, cols]
  int64_t rows, cols;
  Activation activation;
  bool gated;
};

constexpr int kActivationThreads = 256;

// A pack of y for each thread.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kActivationThreads) activation_kernel(const ActivationParams<T> p) {
  const int64_t at = (int64_t{blockIdx.x} * kActivationThreads + threadIdx.x) * kWidth;
  if (at >= p.rows * p.cols) return;
  const int64_t row = p.gated || p.bias ? at / p.cols : 0;  // the division is slow, and often not needed
  const int64_t col = at - row * p.cols;
  const T* product = p.product + row * p.cols * (p.gated ? 2 : 1);
  const auto read = [&](int64_t col) {
    // Not load(): its read-only path is wrong for memory that this kernel writes.
    Floats<kWidth> values =
        to_floats(Pack<T, kWidth>(*reinterpret_cast<const Pack<T, kWidth>*>(product + col)));
    if (p.bias) values += to_floats(load<kWidth>(p.bias + col));
    return values;
  };

  const Floats<kWidth> first = read(col), up = p.gated ? read(p.cols + col) : Floats<kWidth>{};
  Floats<kWidth> y = activate(p.activation, first);
  if (p.gated) y *= up;
  store(p.y + at, to_pack<T>(y));
}

}  // namespace ortops::cuda
