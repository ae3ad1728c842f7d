#include "core/cpu_numeric.h"
#include "ops/norm/norm.h"

namespace ortops {
namespace {

// Rows add up in a fixed number of parts, so that the sums do not depend on the threads.
constexpr int64_t kMostParts = 16;

// Turns x into its normalised values, and gives 1 / its standard deviation.
float normalise(const NormGradParams& p, std::span<float> x) {
  const float mean = p.subtract_mean ? cpu::sum_of(x) / p.cols : 0;
  for (float& value : x) value -= mean;
  const float inverse_std = 1 / std::sqrt(cpu::dot(x, x) / p.cols + p.eps);
  for (float& value : x) value *= inverse_std;
  return inverse_std;
}

void store_total(const NormGradParams& p, std::span<const double> parts, void* to) {
  if (!to) return;
  std::vector<double> total(p.cols);
  for (size_t i = 0; i < parts.size(); ++i) total[i % p.cols] += parts[i];
  cpu::store_floats(std::vector<float>(total.begin(), total.end()).data(), p.cols, to, p.weight_dtype, 0);
}

}  // namespace

void norm_grad_cpu(const NormGradParams& p, Context& context) {
  std::vector<float> weight(p.cols);
  cpu::load_floats(p.weight, p.weight_dtype, 0, p.cols, weight.data());
  const int64_t parts = std::min(p.rows, kMostParts);
  std::vector<double> dweight(parts * p.cols), dbias(parts * p.cols);

  context.parallel_for(parts, p.rows / kMostParts * p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> x(p.cols), row(p.cols), joining(p.cols);
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t offset = part * p.cols; offset < p.rows * p.cols; offset += parts * p.cols) {
        cpu::load_floats(p.x, p.dtype, offset, p.cols, x.data());
        cpu::load_floats(p.dy, p.dtype, offset, p.cols, row.data());
        if (p.dx_plus_residual) cpu::load_floats(p.dx_plus_residual, p.dtype, offset, p.cols, joining.data());
        const float inverse_std = normalise(p, x);
        for (int col = 0; col < p.cols; ++col) {
          dweight[part * p.cols + col] += row[col] * x[col];
          dbias[part * p.cols + col] += row[col];
          row[col] *= weight[col] + p.zero_centered;
        }
        const float mean = p.subtract_mean ? cpu::sum_of(row) / p.cols : 0,
                    along_x = cpu::dot(row, x) / p.cols;
        for (int col = 0; col < p.cols; ++col)
          row[col] = (row[col] - mean - x[col] * along_x) * inverse_std + joining[col];
        cpu::store_floats(row.data(), p.cols, p.dx, p.dtype, offset);
      }
    }
  });
  store_total(p, dweight, p.dweight);
  store_total(p, dbias, p.dbias);
}

}  // namespace ortops
