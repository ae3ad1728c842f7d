// MatMul and Linear. Both come down to batches of one GEMM, with a bias and an activation after it.
#pragma once

#include "core/op.h"
#include "ops/activation/functions.h"

namespace ortops {

// A broadcast batch axis. Strides count elements, and are 0 for an operand that repeats.
struct BatchAxis {
  int64_t size = 1;
  int64_t a_stride = 0, b_stride = 0, y_stride = 0;
};

// y = activation(op(a) [m,k] x op(b) [k,n] + bias) + residual, for each batch. All tensors are dense and
// row-major.
struct MatmulParams {
  const void* a;
  const void* b;
  const void* bias;  // [n], or null
  void* y;           // [batches..., m, y_cols()]
  DType dtype;
  int64_t m, n, k;  // only k can be 0
  bool trans_a, trans_b;
  bool tf32;
  std::vector<BatchAxis> batches;  // none with a bias, an activation or a residual
  Activation activation;
  const int32_t* row_count;  // or null: rows from this one on need no result
  bool gated;                // y = activation(first half of the columns) * second half
  const void* residual;      // as y, or null
  bool b_is_constant;

  int64_t y_cols() const { return gated ? n / 2 : n; }

  int64_t y_rows() const {
    int64_t rows = m;
    for (const BatchAxis& axis : batches) rows *= axis.size;
    return rows;
  }
};

// Calls body(a offset, b offset, y offset) for each combination of indices along `axes`.
template <typename Body>
void for_each_batch(const std::vector<BatchAxis>& axes, Body body, size_t depth = 0, int64_t a = 0,
                    int64_t b = 0, int64_t y = 0) {
  if (depth == axes.size()) return body(a, b, y);
  const BatchAxis& axis = axes[depth];
  for (int64_t i = 0; i < axis.size; ++i) {
    for_each_batch(axes, body, depth + 1, a + i * axis.a_stride, b + i * axis.b_stride,
                   y + i * axis.y_stride);
  }
}

// What Linear and FusedLinear share: x, weight, bias, activation and tf32. The first gives y's shape.
Shape check_linear(const Call& call);
MatmulParams linear_matmul(const Call& call);

void matmul_cpu(const MatmulParams& params, Context& context);
void matmul_cuda(const MatmulParams& params, Context& context);

}  // namespace ortops
