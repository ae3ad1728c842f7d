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

void activation_cpu(const ActivationParams& p, Context& context) {
  for_each_row(p, context, [&](int64_t index, std::span<float> row) {
    activate(p.activation, row.first(p.cols));
    for (int64_t col = 0; p.gated && col < p.cols; ++col) row[col] *= row[p.cols + col];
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
