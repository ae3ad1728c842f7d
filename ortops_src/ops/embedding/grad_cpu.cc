#include <numeric>
#include <vector>

#include "core/cpu_numeric.h"
#include "ops/embedding/embedding.h"

namespace ortops {

void embedding_grad_cpu(const EmbeddingGradParams& p, Context& context) {
  for (const int64_t id : std::span(p.ids, p.tokens))
    require_value(p.is_inside(id), "ids holds ", id, ", expected ", -p.rows, " to ", p.rows - 1);
  const auto row_of = [&](int token) { return p.row_of(token); };
  std::vector<int> tokens(p.tokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, {}, row_of);

  context.parallel_for(p.rows, p.cols, [&](int64_t begin, int64_t end) {
    std::vector<float> term(p.cols);
    std::vector<double> sum(p.cols);
    for (int64_t row = begin; row < end; ++row) {
      const auto add = [&](const void* from, int64_t index) {
        cpu::load_floats(from, p.dtype, index * p.cols, p.cols, term.data());
        std::ranges::transform(sum, term, sum.begin(), std::plus<>());
      };
      std::ranges::fill(sum, 0);
      if (p.residual) add(p.residual, row);
      for (const int token : std::ranges::equal_range(tokens, row, {}, row_of)) add(p.dy, token);
      std::ranges::copy(sum, term.begin());
      cpu::store_floats(term.data(), p.cols, p.dtable, p.dtype, row * p.cols);
    }
  });
}

}  // namespace ortops
