#pragma once

#include "ops/matmul/fused_linear.h"

namespace ortops::cuda {

// For one 16-bit GEMM with b transposed and no residual. Every row of a, b and y starts on a 16-byte
// boundary, and each size is from 1 to 2^30.
void linear_sm90(const MatmulParams& params, Context& context);

// As linear_sm90, but without a row_count, and with a residual unless there is an activation.
void decode_gemm_sm90(const MatmulParams& params, Context& context);

// One kernel for up to 64 rows. False, with nothing launched, where it does not apply or would be slower.
bool try_few_rows_sm90(const FusedLinearParams& params, Context& context);

}  // namespace ortops::cuda
