// A QuantizedWeight among the inputs of an op that has x, and the attributes group_size and fp4.
#pragma once

#include "core/op.h"
#include "ops/weight_only/quantized_weight.h"

namespace ortops {

constexpr int64_t kMaxWeightCols = 1 << 24, kMaxWeightRows = 1 << 28;

struct WeightInputs {
  std::string codes, scale, zero_point;  // their names
};

// Checks a weight of the shape [rows..., cols], before packing.
void check_quantized_weight(const Call& call, const WeightInputs& names, const Shape& rows, int64_t cols);
QuantizedWeight quantized_weight_of(const Call& call, const WeightInputs& names, int64_t cols);

}  // namespace ortops
