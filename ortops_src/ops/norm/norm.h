// RMSNorm and LayerNorm, plain and quantised: one computation with four sets of options. And the plain ones'
// gradients.
#pragma once

#include "core/op.h"
#include "ops/quantize/quantisation.h"

namespace ortops {

// What every op with a norm checks: x's last axis, the weight of that name, and eps. Gives x's shape.
const Shape& check_norm(const Call& call, const char* weight = "weight");

// Pointers to what does not apply are null.
struct NormParams {
  const void* x;             // [rows, cols] of dtype
  const void* residual;      // as x
  const void* weight;        // [cols] of weight_dtype
  const void* bias;          // as weight
  const void* addend;        // as x: joins y
  void* y;                   // as x
  void* x_plus_residual;     // as x
  const int32_t* row_count;  // [1]: rows from this one on need no result
  int64_t rows;
  int cols;
  DType dtype, weight_dtype;
  float eps;
  bool subtract_mean;
  bool zero_centered;
  int rows_ahead;  // the CUDA kernels' prefetch distance, which their launcher sets

  // For a result of 8 bits, which is never zero_centered. Only LayerNorm's has smoothing, or y beside it.
  Quantisation quantised;
  bool clamp;
  float clamp_min, clamp_max;

  bool quantises() const { return quantised.dtype != DType::kNone; }
};

// From x, eps and the weight of that name. The options and results are left for the op.
NormParams norm_of(const Call& call, const char* weight = "weight");

void norm_cpu(const NormParams& params, Context& context);
void norm_cuda(const NormParams& params, Context& context);

// A row's mean and variance are found again from x, which costs no memory traffic.
struct NormGradParams {
  const void* dy;                // [rows, cols] of dtype
  const void* x;                 // as dy: what was normalised, so with any residual
  const void* weight;            // [cols] of weight_dtype
  const void* dx_plus_residual;  // as dy, or null: joins dx
  void* dx;                      // as dy
  void *dweight, *dbias;         // as weight, or null
  int64_t rows;
  int cols;
  DType dtype, weight_dtype;
  float eps;
  bool subtract_mean;
  bool zero_centered;
};

void norm_grad_cpu(const NormGradParams& params, Context& context);
void norm_grad_cuda(const NormGradParams& params, Context& context);

}  // namespace ortops
