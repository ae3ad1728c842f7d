#include "core/cpu_numeric.h"
#include "ops/activation/activation.h"

namespace ortops {
namespace {

// Calls body(index, the row of x and then that of up, in fp32).
template <typename Body>
void for_each_row(const ActivationParams& p, Context& context, Body body) {
  const int64_t width = p.up ? 2 * p.cols : p.cols;
  context.parallel_for(p.rows, width, [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t index = begin; index < end; ++index) {
      cpu::load_floats(p.x, p.dtype, index * p.pitch, p.cols, row.data());
      if (p.up) cpu::load_floats(p.up, p.dtype, index * p.pitch, p.cols, row.data() + p.cols);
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
    activate_row(p.activation, p.up, row);
    cpu::store_floats(row.data(), p.cols, p.y, p.dtype, index * p.cols);
  });
}

void activation_grad_cpu(const ActivationParams& p, Context& context) {
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    for_each_row(p, context, [&](int64_t index, std::span<float> row) {
      for (int64_t col = 0; col < p.cols; ++col) {
        const Tangent tangent = tangent_of(p.activation, row[col]);
        const float dy = static_cast<const T*>(p.dy)[index * p.cols + col], up = p.up ? row[p.cols + col] : 1;
        row[col] = dy * tangent.slope * up;
        if (p.up) row[p.cols + col] = dy * tangent.value;
        if (p.y) static_cast<T*>(p.y)[index * p.cols + col] = T(tangent.value * up);
      }
      cpu::store_floats(row.data(), p.cols, p.dx, p.dtype, index * p.pitch);
      if (p.dup) cpu::store_floats(row.data() + p.cols, p.cols, p.dup, p.dtype, index * p.pitch);
    });
  });
}

}  // namespace ortops
