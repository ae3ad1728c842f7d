#include "core/cpu_numeric.h"
#include "core/row_count.h"
#include "ops/quantize/quantize.h"

namespace ortops {

void quantize_cpu(const QuantizeParams& p, Context& context) {
  const int64_t rows = checked_rows_in_use(p.row_count, p.rows), width = p.gated ? 2 * p.cols : p.cols;
  zero_unused_rows(p.quantised, rows, p.rows, p.cols);
  context.parallel_for(rows, width, [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t index = begin; index < end; ++index) {
      cpu::load_floats(p.x, p.dtype, index * width, width, row.data());
      quantise_row(p.quantised, index, activate_row(p.activation, p.gated, row));
    }
  });
}

}  // namespace ortops
