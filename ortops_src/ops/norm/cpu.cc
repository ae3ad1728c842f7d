#include <span>

#include "core/cpu_numeric.h"
#include "core/row_count.h"
#include "ops/norm/norm.h"

namespace ortops {
namespace {

using cpu::sum_of;

// row = x + residual, rounded to their dtype.
void load_input(const NormParams& p, int64_t offset, std::span<float> row) {
  cpu::load_floats(p.x, p.dtype, offset, p.cols, row.data());
  if (!p.residual) return;
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    const T* residual = static_cast<const T*>(p.residual) + offset;
    for (size_t i = 0; i < row.size(); ++i) row[i] = T(row[i] + residual[i]);
  });
  if (p.x_plus_residual) cpu::store_floats(row.data(), p.cols, p.x_plus_residual, p.dtype, offset);
}

void normalise(const NormParams& p, const float* weight, const float* bias, std::span<float> row) {
  const float mean = p.subtract_mean ? sum_of(row) / p.cols : 0;
  const double squares = sum_of(row, [&](float value) { return (value - mean) * (value - mean); });
  const float inverse_std = 1 / std::sqrt(squares / p.cols + p.eps);
  for (size_t i = 0; i < row.size(); ++i) row[i] = (row[i] - mean) * inverse_std * weight[i] + bias[i];
  for (size_t i = 0; p.clamp && i < row.size(); ++i) row[i] = std::clamp(row[i], p.clamp_min, p.clamp_max);
}

}  // namespace

void norm_cpu(const NormParams& p, Context& context) {
  std::vector<float> weight(p.cols), bias(p.cols);
  cpu::load_floats(p.weight, p.weight_dtype, 0, p.cols, weight.data());
  if (p.bias) cpu::load_floats(p.bias, p.weight_dtype, 0, p.cols, bias.data());
  if (p.zero_centered) {
    for (float& value : weight) value += 1;
  }

  const int64_t rows = checked_rows_in_use(p.row_count, p.rows);
  for (void* output : {p.y, p.x_plus_residual}) {
    if (rows < p.rows) zero_unused_rows(output, p.dtype, rows, p.rows, p.cols);
  }
  zero_unused_rows(p.quantised, rows, p.rows, p.cols);
  context.parallel_for(rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(p.cols);
    for (int64_t index = begin; index < end; ++index) {
      load_input(p, index * p.cols, row);
      normalise(p, weight.data(), bias.data(), row);
      if (p.y) cpu::store_floats(row.data(), p.cols, p.y, p.dtype, index * p.cols);
      if (p.quantises()) quantise_row(p.quantised, index, row);
    }
  });
}

}  // namespace ortops
