#include <array>

#include "core/cpu_numeric.h"
#include "core/row_count.h"
#include "ops/quant_linear/quant_linear.h"

namespace ortops {
namespace {

// A sum of so many int8 products is exact in fp32, so the host's fp32 GEMM can take them.
constexpr int64_t kTermsAtOnce = 1024;

template <typename T>
T* scratch_of(Context& context, int64_t count) {
  return static_cast<T*>(context.scratch(count * sizeof(T)));
}

// to [rows, terms] = from [rows, k], from the column `first` on
void widen(const QuantLinearParams& p, const void* from, int64_t rows, int64_t first, int64_t terms,
           float* to, Context& context) {
  std::array<float, 256> fp8_values;
  for (int bits = 0; bits < 256; ++bits) fp8_values[bits] = cpu::from_float8_e4m3(bits);
  context.parallel_for(rows, terms, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int8_t* values = static_cast<const int8_t*>(from) + row * p.k + first;
      if (p.operand_dtype == DType::kInt8) {
        std::copy_n(values, terms, to + row * terms);
      } else {
        std::transform(values, values + terms, to + row * terms,
                       [&](uint8_t bits) { return fp8_values[bits]; });
      }
    }
  });
}

// [rows, n]
const double* multiply(const QuantLinearParams& p, int64_t rows, Context& context) {
  const int64_t most = std::min(p.k, kTermsAtOnce), size = rows * p.n;
  float *x = scratch_of<float>(context, rows * most), *weight = scratch_of<float>(context, p.n * most);
  float* part = scratch_of<float>(context, size);
  double* sums = scratch_of<double>(context, size);
  std::fill_n(sums, size, 0.0);
  for (int64_t first = 0; first < p.k; first += most) {
    const int64_t terms = std::min(most, p.k - first);
    widen(p, p.x, rows, first, terms, x, context);
    widen(p, p.weight, p.n, first, terms, weight, context);
    context.gemm({x, weight, part, rows, p.n, terms, false, true});
    std::transform(part, part + size, sums, sums, std::plus<>());
  }
  return sums;
}

}  // namespace

void quant_linear_cpu(const QuantLinearParams& p, Context& context) {
  const int64_t rows = checked_rows_in_use(p.row_count, p.m);
  zero_unused_rows(p.y, p.dtype, rows, p.m, p.y_cols);
  if (rows == 0) return;

  const double* sums = multiply(p, rows, context);
  std::vector<float> bias(p.n);
  if (p.bias) cpu::load_floats(p.bias, p.dtype, 0, p.n, bias.data());
  context.parallel_for(rows, p.n, [&](int64_t begin, int64_t end) {
    std::vector<float> row(p.n), residual(p.y_cols);
    for (int64_t index = begin; index < end; ++index) {
      const float scale = p.row_scale ? p.row_scale[index] : p.static_scale ? 1 / *p.static_scale : 1;
      for (int64_t col = 0; col < p.n; ++col) {
        const float offset = p.zero_point ? p.zero_point[col] * p.row_sum[index] : 0;
        row[col] =
            (static_cast<float>(sums[index * p.n + col]) * scale - offset) * p.weight_scale[col] + bias[col];
      }
      const std::span y = activate_row(p.activation, p.gated, row);
      if (p.residual) cpu::load_floats(p.residual, p.dtype, index * p.y_cols, p.y_cols, residual.data());
      std::transform(y.begin(), y.end(), residual.begin(), y.begin(), std::plus<>());
      cpu::store_floats(y.data(), p.y_cols, p.y, p.dtype, index * p.y_cols);
    }
  });
}

}  // namespace ortops
