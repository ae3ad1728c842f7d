// WeightOnlyLinear: FusedLinear with a quantised weight, and activations that stay in floats.
#pragma once

#include "ops/matmul/fused_linear.h"
#include "ops/weight_only/quantized_weight.h"

namespace ortops {

struct WeightOnlyParams {
  FusedLinearParams linear;  // without a b. b_is_constant holds for codes, scales and zero points
  QuantizedWeight weight;
  const int32_t* order;  // [k], or null: x[..., order] takes x's place, before the norm
};

void weight_only_linear_cuda(const WeightOnlyParams& params, Context& context);

}  // namespace ortops
