// The activations, for both devices.
#pragma once

#include "core/math.h"

namespace ortops {

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu, kQuickGelu };

// SiLU and QuickGELU are x * sigmoid(steepness * x), and share their code in every kernel.
ORTOPS_ANY_DEVICE float steepness_of(Activation activation) {
  return activation == Activation::kQuickGelu ? 1.702f : 1.0f;
}

ORTOPS_ANY_DEVICE float swish(float x, float steepness) {
#ifdef __CUDA_ARCH__
  // As sigmoid(), with the steepness in the exponent's factor, where it costs no instruction.
  const float small = fast_exp2(-fabsf(x) * (steepness * kLog2E));
  return x * ((x < 0 ? small : 1.0f) * reciprocal(1 + small));
#else
  return x * sigmoid(steepness * x);
#endif
}

ORTOPS_ANY_DEVICE float gelu(float x) { return x * normal_cdf(x); }

// (1 + tanh(u)) / 2 = sigmoid(2u)
ORTOPS_ANY_DEVICE float gelu_tanh(float x) { return x * sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)); }

// Calls body(function of a float), unless there is no activation. So the choice is made once, outside its
// loop.
template <typename Body>
ORTOPS_ANY_DEVICE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return body([](float x) { return x < 0 ? 0 : x; });
    case Activation::kGelu:
      return body([](float x) { return gelu(x); });
    case Activation::kGeluTanh:
      return body([](float x) { return gelu_tanh(x); });
    case Activation::kSilu:
    case Activation::kQuickGelu:
      return body([steepness = steepness_of(activation)](float x) { return swish(x, steepness); });
  }
}

// In place, over a range of floats.
template <typename Range>
ORTOPS_ANY_DEVICE void activate(Activation activation, Range&& values) {
  with_activation(activation, [&](auto function) {
    for (float& x : values) x = function(x);
  });
}

// The activation's value at x, and its derivative there.
struct Tangent {
  float value, slope;
};

ORTOPS_ANY_DEVICE Tangent tangent_of(Activation activation, float x) {
  if (activation == Activation::kNone) return {x, 1};
  if (activation == Activation::kRelu) return {x < 0 ? 0 : x, x <= 0 ? 0.0f : 1.0f};
  if (activation == Activation::kGelu) {
    const float share = normal_cdf(x);
    return {x * share, share + x * 0.39894228f * exp_nonpositive(-0.5f * x * x)};
  }
  // x * sigmoid(u), where u' is `rise`.
  const bool is_swish = activation != Activation::kGeluTanh;
  const float steepness = steepness_of(activation);
  const float share = sigmoid(is_swish ? steepness * x : 1.59576912f * x * (1 + 0.044715f * x * x));
  const float rise = is_swish ? steepness : 1.59576912f * (1 + 3 * 0.044715f * x * x);
  const float bend = share * (1 - share);
  return {x * share, bend == 0 ? share : share + x * bend * rise};  // a huge x would give 0 * inf
}

}  // namespace ortops
