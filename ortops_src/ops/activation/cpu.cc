#include "core/cpu_numeric.h"
#include "ops/activation/activation.h"

namespace ortops {
namespace {

// Calls body(index, the row of x in fp32).
template <typename Body>
void for_each_row(const ActivationParams& p, Context& context, Body body) {
  const int64_t width = p.gated ? 2 * p.cols : p.cols;
  context.parallel_for(p.rows, width, [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t index = begin; index < end; ++index) {
      cpu::load_floats(p.x, p.dtype, index * width, width, row.data());
      body(index, std::span(row));
    }
  });
}

}  // namespace

std::span<float> activate_row(Activation activation, bool gated, std::span<float> row) {
  const std::span result = row.first(gated ? row.size() / 2 : row.size());
  activate(activation, result);
  for (size_t col = 0; gated && col < result.size(); ++col) row[col] *= row[result.size() + col];
  return result;
}

void activation_cpu(const ActivationParams& p, Context& context) {
  for_each_row(p, context, [&](int64_t index, std::span<float> row) {
    activate_row(p.activation, p.gated, row);
    cpu::store_floats(row.data(), p.cols, p.result, p.dtype, index * p.cols);
  });
}

void activation_grad_cpu(const ActivationParams& p, Context& context) {
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    for_each_row(p, context, [&](int64_t index, std::span<float> row) {
      const T* dy = static_cast<const T*>(p.dy) + index * p.cols;
      for (int64_t col = 0; col < p.cols; ++col) {
        const Tangent tangent = tangent_of(p.activation, row[col]);
        row[col] = dy[col] * tangent.slope * (p.gated ? row[p.cols + col] : 1);
        if (p.gated) row[p.cols + col] = dy[col] * tangent.value;
      }
      cpu::store_floats(row.data(), row.size(), p.result, p.dtype, index * row.size());
    });
  });
}

}  // namespace ortops
