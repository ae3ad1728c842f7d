#pragma once

#include "ops/matmul/matmul.h"

namespace ortops::cuda {

// For one 16-bit product with b transposed and no gate. Every row starts on a 16-byte boundary, and each size
// is from 1 to 2^30.
void linear_sm90(const MatmulParams& params, Context& context);

}  // namespace ortops::cuda
