#include "core/row_count.h"
#include "ops/norm/adaptive.h"
#include "ops/norm/cpu.h"

namespace ortops {
namespace {

template <typename T>
void compute_row(const AdaptiveNormParams& p, const cpu::RowNorm& norm, int64_t index, std::span<float> row) {
  const int64_t offset = index * p.cols, entry = index / p.rows_per_entry;
  const T *gate = p.gate.of<T>(entry), *scale = p.scale.of<T>(entry), *shift = p.shift.of<T>(entry);
  cpu::load_floats(p.x, p.dtype, offset, p.cols, row.data());
  for (int i = 0; gate && i < p.cols; ++i) row[i] *= gate[i];
  for (int i = 0; p.residual && i < p.cols; ++i)
    row[i] = T(row[i] + static_cast<const T*>(p.residual)[offset + i]);
  if (p.x_plus_residual) cpu::store_floats(row.data(), p.cols, p.x_plus_residual, p.dtype, offset);

  norm.apply(row, p.subtract_mean, p.eps);
  for (int i = 0; scale && i < p.cols; ++i) row[i] *= p.scale_offset + scale[i];
  for (int i = 0; shift && i < p.cols; ++i) row[i] += shift[i];
  cpu::store_floats(row.data(), p.cols, p.y, p.dtype, offset);
}

}  // namespace

void adaptive_norm_cpu(const AdaptiveNormParams& p, Context& context) {
  const cpu::RowNorm norm(p.weight, p.bias, p.weight_dtype, p.cols, p.zero_centered);
  const int64_t rows = checked_rows_in_use(p.row_count, p.rows);
  for (void* output : {p.y, p.x_plus_residual}) zero_unused_rows(output, p.dtype, rows, p.rows, p.cols);
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    context.parallel_for(rows, p.cols, [&](int64_t begin, int64_t end) {
      std::vector<float> row(p.cols);
      for (int64_t index = begin; index < end; ++index) compute_row<T>(p, norm, index, row);
    });
  });
}

}  // namespace ortops
