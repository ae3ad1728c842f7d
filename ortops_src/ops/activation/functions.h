// The activations, for both devices.
#pragma once

#include "core/math.h"

namespace ortops {

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// In place, over a range of floats. The choice is made once, outside the loop.
template <typename Range>
ORTOPS_ANY_DEVICE void activate(Activation activation, Range&& values) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      for (float& x : values) x = x < 0 ? 0 : x;
      break;
    case Activation::kGelu:
      for (float& x : values) x *= normal_cdf(x);
      break;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      for (float& x : values) x *= sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
      break;
    case Activation::kSilu:
      for (float& x : values) x *= sigmoid(x);
      break;
  }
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
  const bool is_silu = activation == Activation::kSilu;
  const float share = sigmoid(is_silu ? x : 1.59576912f * x * (1 + 0.044715f * x * x));
  const float rise = is_silu ? 1 : 1.59576912f * (1 + 3 * 0.044715f * x * x), bend = share * (1 - share);
  return {x * share, bend == 0 ? share : share + x * bend * rise};  // a huge x would give 0 * inf
}

}  // namespace ortops
