// Branch-free functions for both devices. On the CPU they vectorise: with libm's scalar calls, an activation
// costs as much as the GEMM before it.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define ORTOPS_ANY_DEVICE __host__ __device__ __forceinline__
#else
#define ORTOPS_ANY_DEVICE inline
#endif

namespace ortops {

constexpr float kLog2E = 1.44269504f;

#ifdef __CUDACC__
// One instruction, within 2 units in the last place.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// e^x for x <= 0, within 3e-7; 0 below e^-87.
ORTOPS_ANY_DEVICE float exp_nonpositive(float x) {
#ifdef __CUDA_ARCH__
  return fast_exp2(x * kLog2E);
#else
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const float shifted = x * kLog2E + kRounder;
  const float n = shifted - kRounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)));
  const float power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87.0f ? 0.0f : series * power;
#endif
}

// 1 / x for a normal x, within one unit in the last place.
ORTOPS_ANY_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// What a softmax subtracts from its scores. Where all are -inf, their weights then come out as 0, not as NaN.
ORTOPS_ANY_DEVICE float softmax_shift(float largest) { return largest == -INFINITY ? 0 : largest; }

// What it multiplies their weights by.
ORTOPS_ANY_DEVICE float softmax_factor(float sum) { return sum == 0 ? 0 : 1 / sum; }

ORTOPS_ANY_DEVICE float sigmoid(float x) {
  const float small = exp_nonpositive(-fabsf(x));
  return (x < 0 ? small : 1.0f) * reciprocal(1 + small);
}

// The standard normal distribution function, within 3e-7 (Abramowitz and Stegun, formula 7.1.26).
ORTOPS_ANY_DEVICE float normal_cdf(float x) {
  const float z = fabsf(x) * 0.70710678f;
  const float t = reciprocal(1 + 0.3275911f * z);
  const float series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * series * exp_nonpositive(-z * z);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace ortops
