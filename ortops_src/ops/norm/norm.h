// RMSNorm, LayerNorm and RMSNormQuant: one computation with three sets of options.
#pragma once

#include "core/op.h"

namespace ortops {

Op rms_norm_op();
Op layer_norm_op();
Op rms_norm_quant_op();

// Pointers to what does not apply are null.
struct NormParams {
  const void* x;          // [rows, cols] of dtype
  const void* residual;   // as x
  const void* weight;     // [cols] of weight_dtype
  const void* bias;       // as weight
  void* y;                // [rows, cols] of y_dtype
  void* x_plus_residual;  // as x
  int64_t rows;
  int cols;
  DType dtype, weight_dtype, y_dtype;
  float eps;
  bool subtract_mean;
  bool zero_centered;
  int rows_ahead;  // the CUDA kernels' prefetch distance, which their launcher sets

  // Only where y_dtype has 8 bits.
  const float* static_scale;  // [1]
  float* row_scale;           // [rows]
  float* row_sum;             // [rows]
  bool clamp;
  float clamp_min, clamp_max;
  float q_max;  // 127 or 448; 0 without quantisation
};

// A dynamic scale treats a row's largest magnitude as at least this, so that a zero row has a scale.
constexpr float kSmallestRowMax = 1e-6f;

void norm_cpu(const NormParams& params, Context& context);
void norm_cuda(const NormParams& params, Context& context);

}  // namespace ortops
