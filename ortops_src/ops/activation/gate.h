// A gated MLP's activation, with the options that experts have.
#pragma once

#include "ops/activation/functions.h"

namespace ortops {

// From a gate's sum and its up sum to a hidden value.
struct Gate {
  Activation activation;
  float alpha, beta;
  float limit;  // infinite for none

  // Calls body(function of the two sums), so that the activation is chosen once, outside its loop.
  template <typename Body>
  ORTOPS_ANY_DEVICE void with_function(Body body) const {
    const auto gated = [&](auto function) {
      body([function, limit = limit, beta = beta](float gate, float up) {  // NaN passes the clamps
        return function(gate > limit ? limit : gate) * ((up > limit    ? limit
                                                         : up < -limit ? -limit
                                                                       : up) +
                                                        beta);
      });
    };
    if (activation == Activation::kSilu) return gated([alpha = alpha](float x) { return swish(x, alpha); });
    if (activation == Activation::kGelu) return gated([](float x) { return gelu(x); });
    gated([](float x) { return gelu_tanh(x); });
  }
};

}  // namespace ortops
