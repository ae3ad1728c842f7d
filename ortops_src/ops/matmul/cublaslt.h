// GEMMs on cuBLASLt, which is opened on first use so that the library loads without it.
#pragma once

#include "ops/matmul/matmul.h"

namespace ortops::cuda {

// Computes `params` but for its batch axes, along the one axis `batch`. cuBLASLt applies the bias, and
// either the residual or kRelu or kGeluTanh; it has no other activation, and no gate. k is not 0. y has the
// operands' dtype, or fp32.
void cublaslt_matmul(const MatmulParams& params, const BatchAxis& batch, DType y_dtype, Context& context);

}  // namespace ortops::cuda
