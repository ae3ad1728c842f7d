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
}

void quantise(const NormParams& p, int64_t index, std::span<float> row) {
  float largest = kSmallestRowMax;
  for (float& value : row) {
    value = std::clamp(value, p.clamp_min, p.clamp_max);
    if (std::isnan(value) || std::fabs(value) > largest) largest = std::fabs(value);
  }
  if (p.row_scale) p.row_scale[index] = largest / p.q_max;
  if (p.row_sum) p.row_sum[index] = sum_of(row);

  const float multiplier = p.static_scale ? *p.static_scale : p.q_max / largest;
  uint8_t* q = static_cast<uint8_t*>(p.y) + index * p.cols;
  for (float value : row) {
    *q++ = p.y_dtype == DType::kInt8 ? cpu::to_int8(value * multiplier)
                                     : cpu::to_float8_e4m3(value * multiplier);
  }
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
  context.parallel_for(rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(p.cols);
    for (int64_t index = begin; index < end; ++index) {
      load_input(p, index * p.cols, row);
      normalise(p, weight.data(), bias.data(), row);
      if (p.q_max) {
        quantise(p, index, row);
      } else {
        cpu::store_floats(row.data(), p.cols, p.y, p.dtype, index * p.cols);
      }
    }
  });
}

}  // namespace ortops
