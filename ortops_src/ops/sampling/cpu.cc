#include "core/cpu_numeric.h"
#include "ops/sampling/sampling.h"

namespace ortops {
namespace {

// The lowest logit that top-k and then top-p keep.
template <typename Weigh>
float lowest_kept(std::vector<float> logits, const Draw& draw, Weigh weigh) {
  float lowest = -INFINITY;
  if (draw.top_k && draw.top_k < std::ssize(logits)) {
    std::ranges::nth_element(logits, logits.begin() + draw.top_k - 1, std::greater<>());
    lowest = logits[draw.top_k - 1];
  }
  if (draw.top_p == 1) return lowest;
  std::erase_if(logits, [&](float logit) { return logit < lowest || !weigh(logit); });
  std::ranges::sort(logits, std::greater<>());
  uint64_t total = 0, reached = 0;
  for (float logit : logits) total += weigh(logit);
  return *std::ranges::find_if(
      logits, [&](float logit) { return (reached += weigh(logit)) >= draw.nucleus_of(total); });
}

int choose(const std::vector<float>& logits, const Draw& draw) {
  const auto best = std::ranges::max_element(logits);
  if (std::isinf(*best) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); }))
    return -1;
  if (draw.temperature == 0) return best - logits.begin();

  const auto weigh = [&, sharpness = draw.sharpness()](float logit) {
    return token_weight(logit, *best, sharpness);
  };
  const float lowest = draw.after_min_p(lowest_kept(logits, draw, weigh), *best);
  std::vector<uint64_t> sums;
  uint64_t total = 0;
  for (float logit : logits) sums.push_back(total += logit >= lowest ? weigh(logit) : 0);
  return std::ranges::upper_bound(sums, draw.target_in(total)) - sums.begin();
}

}  // namespace

void sample_tokens_cpu(const SamplingParams& p, Context& context) {
  for (int64_t row = 0; row < p.rows; ++row) {
    const char* fault = Draw(p, row).fault();
    require_value(!fault, fault, " (in row ", row, ")");
  }
  context.parallel_for(p.rows, p.vocabulary, [&](int64_t begin, int64_t end) {
    std::vector<float> logits(p.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      cpu::load_floats(p.logits, p.dtype, row * p.vocabulary, p.vocabulary, logits.data());
      p.tokens[row] = choose(logits, Draw(p, row));
    }
  });
}

}  // namespace ortops
