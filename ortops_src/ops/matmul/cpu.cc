#include <span>

#include "core/cpu_numeric.h"
#include "core/row_count.h"
#include "ops/activation/activation.h"
#include "ops/matmul/matmul.h"

namespace ortops {
namespace {

float* scratch_floats(Context& context, int64_t count) {
  return static_cast<float*>(context.scratch(count * sizeof(float)));
}

// The operand in fp32: itself, or a converted copy.
const float* as_floats(const void* data, DType dtype, int64_t count, Context& context) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data);
  float* copy = scratch_floats(context, count);
  context.parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    cpu::load_floats(data, dtype, begin, end - begin, copy + begin);
  });
  return copy;
}

void multiply(const MatmulParams& p, float* result, Context& context) {
  if (p.k == 0) return void(std::fill_n(result, p.y_rows() * p.n, 0.0f));
  int64_t a_size = p.m * p.k, b_size = p.k * p.n;
  for (const BatchAxis& axis : p.batches) {
    a_size += (axis.size - 1) * axis.a_stride;
    b_size += (axis.size - 1) * axis.b_stride;
  }
  const float* a = as_floats(p.a, p.dtype, a_size, context);
  const float* b = as_floats(p.b, p.dtype, b_size, context);
  for_each_batch(p.batches, [&](int64_t a_offset, int64_t b_offset, int64_t y_offset) {
    context.gemm({a + a_offset, b + b_offset, result + y_offset, p.m, p.n, p.k, p.trans_a, p.trans_b});
  });
}

}  // namespace

void matmul_cpu(const MatmulParams& given, Context& context) {
  MatmulParams p = given;
  p.m = checked_rows_in_use(p.row_count, p.m);
  zero_unused_rows(p.y, p.dtype, p.m, given.m, p.y_cols());
  if (p.m == 0) return;

  const bool in_place = p.dtype == DType::kFloat32 && !p.gated;
  float* result = in_place ? static_cast<float*>(p.y) : scratch_floats(context, p.y_rows() * p.n);
  multiply(p, result, context);
  if (in_place && !p.bias && !p.residual && p.activation == Activation::kNone) return;

  const float* bias = p.bias ? as_floats(p.bias, p.dtype, p.n, context) : nullptr;
  const int64_t cols = p.y_cols();
  const float* residual = p.residual ? as_floats(p.residual, p.dtype, p.m * cols, context) : nullptr;
  context.parallel_for(p.y_rows(), p.n, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      float* row = result + index * p.n;
      if (bias) std::transform(row, row + p.n, bias, row, std::plus<>());
      activate_row(p.activation, p.gated, std::span(row, p.n));
      if (residual) std::transform(row, row + cols, residual + index * cols, row, std::plus<>());
      if (!in_place) cpu::store_floats(row, cols, p.y, p.dtype, index * cols);
    }
  });
}

}  // namespace ortops
