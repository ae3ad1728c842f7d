// A bias, an activation and a residual as a pass of their own: the Activation op, and what cuBLASLt lacks.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "ops/activation/functions.h"

namespace ortops::cuda {

template <typename T, typename Input>
struct EpilogueParams {
  const Input* input;  // [rows, cols], or [rows, 2 * cols] if gated; may be y if not
  const T* bias;       // as a row of input, or null
  T* y;                // [rows, cols]
  int64_t rows, cols;
  Activation activation;
  bool gated;
  const T* residual = nullptr;  // as y
  const T* up = nullptr;        // as y: what a gate multiplies, where that is not in `input`
};

constexpr int kEpilogueThreads = 256;

// A pack of y for each thread.
template <typename T, typename Input, int kWidth>
__global__ void __launch_bounds__(kEpilogueThreads) epilogue_kernel(const EpilogueParams<T, Input> p) {
  take_turn();
  // From the end, which the GEMM wrote last, and which is still in L2.
  const int64_t at = (int64_t{gridDim.x - 1 - blockIdx.x} * kEpilogueThreads + threadIdx.x) * kWidth;
  if (at >= p.rows * p.cols) return;
  const int64_t row = p.gated || p.bias ? at / p.cols : 0;  // the division is slow, and often not needed
  const int64_t col = at - row * p.cols;
  const Input* input = p.input + row * p.cols * (p.gated ? 2 : 1);
  const auto read = [&](int64_t col) {
    Floats<kWidth> values = to_floats(load_mutable<kWidth>(input + col));
    if (p.bias) values += to_floats(load<kWidth>(p.bias + col));
    return values;
  };

  Floats<kWidth> y = read(col);
  const Floats<kWidth> up = p.gated ? read(p.cols + col)
                            : p.up  ? to_floats(load<kWidth>(p.up + at))
                                    : Floats<kWidth>{};
  activate(p.activation, y.values);
  if (p.gated || p.up) y *= up;
  if (p.residual) y += to_floats(load<kWidth>(p.residual + at));
  store(p.y + at, to_pack<T>(y));
}

template <typename T, typename Input>
void launch_epilogue(const EpilogueParams<T, Input>& p, cudaStream_t stream) {
  const bool packed = p.cols % kFullPack<T> == 0 && aligned_to_16(p.input, p.bias, p.y, p.residual, p.up);
  const int64_t threads = p.rows * p.cols / (packed ? kFullPack<T> : 1);
  launch(packed ? epilogue_kernel<T, Input, kFullPack<T>> : epilogue_kernel<T, Input, 1>,
         ceil_div(threads, kEpilogueThreads), kEpilogueThreads, stream, p, 0, Start::kEarly);
}

}  // namespace ortops::cuda
