// FusedLinear: a norm, Linear and a residual as one op, which for few rows is one kernel.
#pragma once

#include "ops/matmul/matmul.h"
#include "ops/norm/norm.h"

namespace ortops {

// For an op with x, norm_weight, norm_bias, norm and eps. The parameters have no result yet.
void check_folded_norm(const Call& call);
std::optional<NormParams> folded_norm_of(const Call& call);

struct FusedLinearParams {
  MatmulParams matmul;
  std::optional<NormParams> norm;  // of matmul.a, without a y
  bool norm_is_constant = false;   // its weight and bias

  // The GEMM that is left once `normalise` has put the norm's result in scratch memory.
  MatmulParams after_norm(void (*normalise)(const NormParams&, Context&), Context& context) const {
    MatmulParams rest = matmul;
    if (!norm || rest.k == 0) return rest;
    NormParams first = *norm;
    rest.a = first.y = context.scratch(rest.m * rest.k * float_bytes(rest.dtype));
    normalise(first, context);
    return rest;
  }
};

void fused_linear_cuda(const FusedLinearParams& params, Context& context);

}  // namespace ortops
