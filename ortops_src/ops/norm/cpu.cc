#include "ops/norm/cpu.h"

#include "core/row_count.h"
#include "ops/norm/norm.h"

namespace ortops {
namespace {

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

void normalise(const NormParams& p, const cpu::RowNorm& norm, std::span<float> row) {
  norm.apply(row, p.subtract_mean, p.eps);
  for (size_t i = 0; p.clamp && i < row.size(); ++i) row[i] = std::clamp(row[i], p.clamp_min, p.clamp_max);
}

void add_addend(const NormParams& p, int64_t offset, std::span<float> row) {
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    for (size_t i = 0; i < row.size(); ++i) row[i] += static_cast<const T*>(p.addend)[offset + i];
  });
}

}  // namespace

void norm_cpu(const NormParams& p, Context& context) {
  const cpu::RowNorm norm(p.weight, p.bias, p.weight_dtype, p.cols, p.zero_centered);
  const int64_t rows = checked_rows_in_use(p.row_count, p.rows);
  for (void* output : {p.y, p.x_plus_residual}) {
    if (rows < p.rows) zero_unused_rows(output, p.dtype, rows, p.rows, p.cols);
  }
  zero_unused_rows(p.quantised, rows, p.rows, p.cols);
  context.parallel_for(rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(p.cols);
    for (int64_t index = begin; index < end; ++index) {
      load_input(p, index * p.cols, row);
      normalise(p, norm, row);
      if (p.addend) add_addend(p, index * p.cols, row);
      if (p.y) cpu::store_floats(row.data(), p.cols, p.y, p.dtype, index * p.cols);
      if (p.quantises()) quantise_row(p.quantised, index, row);
    }
  });
}

}  // namespace ortops
