// The activations for a result of 16 bits, in kernels where their instructions count.
#pragma once

#include "core/cuda/pack.cuh"
#include "ops/activation/functions.h"

namespace ortops::cuda {

// Within 1e-5 of its value, or 2e-7: enough for a 16-bit result, at 10 instructions where normal_cdf
// takes 16. The polynomial is a minimax fit to log2 of the normal distribution's tail.
__device__ __forceinline__ float gelu_for_16_bits(float x) {
  const float z = fminf(fabsf(x), 6);
  const float high = 0.00783901289f + z * (-0.00072648807f + z * 3.07017435e-05f);
  const float power =
      -1.00001192f + z * (-1.15095878f + z * (-0.459388822f + z * (-0.0528282672f + z * high)));
  return fmaf(-z, fast_exp2(power), max_or_nan(x, 0));
}

// As with_activation.
template <typename Body>
__device__ __forceinline__ void with_16_bit_activation(Activation activation, Body body) {
  activation == Activation::kGelu ? body([](float x) { return gelu_for_16_bits(x); })
                                  : with_activation(activation, body);
}

}  // namespace ortops::cuda
