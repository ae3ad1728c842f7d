#pragma once

#include "ops/weight_only/weight_only.h"

namespace ortops {

// Writes `count` rows of the weight, from the row `first`, to [count, cols] of `dtype`.
void dequantize_cpu(const QuantizedWeight& weight, int64_t first, int64_t count, void* to, DType dtype,
                    Context& context);

void weight_only_linear_cpu(const WeightOnlyParams& params, Context& context);

}  // namespace ortops
