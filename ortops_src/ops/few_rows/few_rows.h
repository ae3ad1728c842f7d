// One kernel for a GEMM of few rows, as in decode, with all that a node folds in. Its time is that of reading
// the weight. Each function gives false, with nothing launched, where it does not apply or would be slower.
#pragma once

#include "ops/matmul/fused_linear.h"
#include "ops/quant_linear/quant_linear.h"
#include "ops/weight_only/weight_only.h"

namespace ortops::cuda {

bool try_few_rows(const FusedLinearParams& params, Context& context);
bool try_few_rows(const QuantLinearParams& params, Context& context);
bool try_few_rows(const FusedQuantLinearParams& params, Context& context);
bool try_few_rows(const WeightOnlyParams& params, Context& context);

}  // namespace ortops::cuda
