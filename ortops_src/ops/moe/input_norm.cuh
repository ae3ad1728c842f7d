// The parts of the RMS norm before the experts.
#pragma once

#include "core/cuda/fragment.cuh"
#include "ops/moe/moe.h"

namespace ortops::cuda::moe {

template <typename T, int N>
__device__ __forceinline__ float sum_of_squares(const Pack<T, N>& x) {
  float sum = 0;
  for (float value : to_floats(x).values) sum = fmaf(value, value, sum);
  return sum;
}

template <typename T, int N>
__device__ __forceinline__ Floats<N> gains_at(const MoEParams& p, int col) {
  return p.norm_dtype == DType::kFloat32 ? to_floats(load<N>(static_cast<const float*>(p.norm_weight) + col))
                                         : to_floats(load<N>(static_cast<const T*>(p.norm_weight) + col));
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> normalised(const Pack<T, N>& x, const Floats<N>& gains, float factor) {
  Floats values = to_floats(x);
  unrolled<N>([&](int i) { values[i] *= gains[i] * factor; });
  return to_pack<T>(values);
}

}  // namespace ortops::cuda::moe
