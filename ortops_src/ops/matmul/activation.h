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

}  // namespace ortops
