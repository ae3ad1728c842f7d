#include "ops/norm/cpu.h"
#include "ops/norm/norm.h"

namespace ortops {

void norm_grad_cpu(const NormGradParams& p, Context& context) {
  const cpu::RowNorm norm(p.weight, nullptr, p.weight_dtype, p.cols, p.zero_centered);
  const int64_t parts = std::min(p.rows, cpu::kMostParts);
  std::vector<double> dweight(parts * p.cols), dbias(parts * p.cols);

  context.parallel_for(parts, p.rows / cpu::kMostParts * p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> x(p.cols), row(p.cols), joining(p.cols);
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t offset = part * p.cols; offset < p.rows * p.cols; offset += parts * p.cols) {
        cpu::load_floats(p.x, p.dtype, offset, p.cols, x.data());
        cpu::load_floats(p.dy, p.dtype, offset, p.cols, row.data());
        if (p.dx_plus_residual) cpu::load_floats(p.dx_plus_residual, p.dtype, offset, p.cols, joining.data());
        norm.differentiate(x, row, p.subtract_mean, p.eps, &dweight[part * p.cols], &dbias[part * p.cols]);
        std::ranges::transform(row, joining, row.begin(), std::plus<>());
        cpu::store_floats(row.data(), p.cols, p.dx, p.dtype, offset);
      }
    }
  });
  cpu::store_total(dweight, p.cols, p.dweight, p.weight_dtype);
  cpu::store_total(dbias, p.cols, p.dbias, p.weight_dtype);
}

}  // namespace ortops
