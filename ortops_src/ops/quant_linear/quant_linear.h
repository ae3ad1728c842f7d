// QuantLinear: Linear on 8-bit operands. FusedQuantLinear quantises x itself, after a norm if it has one.
#pragma once

#include "ops/norm/norm.h"
#include "ops/quantize/quantize.h"

namespace ortops {

// y = activation(weight_scale * (x's scale * x weight^T - zero_point * row_sum) + bias) + residual.
// Pointers to what does not apply are null.
struct QuantLinearParams {
  const void* x;              // [m, k] of operand_dtype
  const void* weight;         // [n, k], likewise
  const float* weight_scale;  // [n]
  const float* row_scale;     // [m]
  const float* static_scale;  // [1], which x was multiplied by
  const float* zero_point;    // [n]
  const float* row_sum;       // [m]
  const void* bias;           // [n] of dtype
  const void* residual;       // as y
  void* y;                    // [m, y_cols] of dtype
  const int32_t* row_count;   // [1]: rows from this one on need no result
  int64_t m, n, k, y_cols;    // only k can be 0
  DType operand_dtype, dtype;
  Activation activation;
  bool gated;  // y = activation(first half of the columns) * second half
  bool weight_is_constant;
};

void quant_linear_cpu(const QuantLinearParams& params, Context& context);
void quant_linear_cuda(const QuantLinearParams& params, Context& context);

struct FusedQuantLinearParams {
  QuantLinearParams matmul;        // its x has matmul.dtype, and no row_scale yet
  std::optional<NormParams> norm;  // of x, without a result
  const float* smoothing;          // [k], in place of a norm
  bool factors_are_constant;       // the norm's, or the smoothing

  // The GEMM that is left once one of the two kernels has put the quantised x in scratch memory.
  QuantLinearParams after_quantising(void (*normalise)(const NormParams&, Context&),
                                     void (*quantize)(const QuantizeParams&, Context&),
                                     Context& context) const;
};

void fused_quant_linear_cuda(const FusedQuantLinearParams& params, Context& context);

}  // namespace ortops
