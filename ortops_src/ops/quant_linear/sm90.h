// QuantLinear's kernels for Hopper. Each gives false, with nothing launched, where it does not apply.
#pragma once

#include "ops/quant_linear/quant_linear.h"

namespace ortops::cuda {

bool try_tiles_sm90(const QuantLinearParams& params, Context& context);

// Linear's kernel for few rows. With the second, it also quantises x.
bool try_few_rows_sm90(const QuantLinearParams& params, Context& context);
bool try_few_rows_sm90(const FusedQuantLinearParams& params, Context& context);

}  // namespace ortops::cuda
