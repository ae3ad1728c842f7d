#include "core/cpu_numeric.h"
#include "ops/softmax/softmax.h"

namespace ortops {

void softmax_cpu(const SoftmaxParams& p, Context& context) {
  context.parallel_for(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(p.cols);
    for (int64_t index = begin; index < end; ++index) {
      cpu::load_floats(p.x, p.dtype, index * p.cols, p.cols, row.data());
      const uint8_t* mask = p.mask ? p.mask + p.mask_runs.offset_of(index) : nullptr;
      const int visible = p.causal_cols(index);
      for (int col = 0; col < p.cols; ++col) {
        const bool kept = col < visible && (!mask || mask[p.mask_has_cols ? col : 0]);
        row[col] = kept ? row[col] * p.scale : -INFINITY;
      }
      cpu::softmax_in_place(row);
      cpu::store_floats(row.data(), p.cols, p.y, p.dtype, index * p.cols);
    }
  });
}

void softmax_grad_cpu(const SoftmaxGradParams& p, Context& context) {
  context.parallel_for(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> y(p.cols), row(p.cols);
    for (int64_t index = begin; index < end; ++index) {
      const int visible = p.causal_cols(index);
      cpu::load_floats(p.y, p.dtype, index * p.cols, visible, y.data());
      cpu::load_floats(p.dy, p.dtype, index * p.cols, visible, row.data());
      const float mean = cpu::dot(std::span(y).first(visible), row);
      for (int col = 0; col < p.cols; ++col)
        row[col] = col < visible ? p.scale * y[col] * (row[col] - mean) : 0;
      cpu::store_floats(row.data(), p.cols, p.dx, p.dtype, index * p.cols);
    }
  });
}

}  // namespace ortops
