#include "core/cpu_numeric.h"
#include "ops/cross_entropy/cross_entropy.h"

namespace ortops {
namespace {

// Calls body(index, the row's logits in fp32, whether its label is ignored).
template <typename Body>
void for_each_row(const CrossEntropyParams& p, Context& context, Body body) {
  for (const int64_t label : std::span(p.labels, p.rows)) {
    require_value(p.is_class(label) || label == p.ignore_index, "labels holds ", label, ", expected 0 to ",
                  p.cols - 1, " or the ignore_index, ", p.ignore_index);
  }
  context.parallel_for(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(p.cols);
    for (int64_t index = begin; index < end; ++index) {
      cpu::load_floats(p.logits, p.dtype, index * p.cols, p.cols, row.data());
      body(index, std::span(row), p.labels[index] == p.ignore_index);
    }
  });
}

}  // namespace

void cross_entropy_cpu(const CrossEntropyParams& p, Context& context) {
  for_each_row(p, context, [&](int64_t index, std::span<float> row, bool is_ignored) {
    Normaliser found{};
    p.losses[index] = 0;
    if (!is_ignored) {
      found.shift = softmax_shift(std::ranges::max(row));
      found.log_sum =
          std::log(cpu::sum_of(row, [&](float logit) { return exp_nonpositive(logit - found.shift); }));
      p.losses[index] = p.loss_of(found, row[p.labels[index]], p.smoothing ? cpu::sum_of(row) / p.cols : 0);
    }
    if (p.normalisers) p.normalisers[index] = found;
  });
}

void cross_entropy_grad_cpu(const CrossEntropyParams& p, Context& context) {
  for_each_row(p, context, [&](int64_t index, std::span<float> row, bool is_ignored) {
    if (is_ignored) {
      std::ranges::fill(row, 0);
    } else {
      const Normaliser found = p.normalisers[index];
      for (float& value : row) value = found.probability_of(value) - p.even_share();
      row[p.labels[index]] -= p.label_share();
      for (float& value : row) value *= p.losses[index];
    }
    cpu::store_floats(row.data(), p.cols, p.dlogits, p.dtype, index * p.cols);
  });
}

}  // namespace ortops
