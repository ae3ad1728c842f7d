#include "ops/eagle/cpu.h"

#include <unordered_map>

#include "core/cpu_numeric.h"
#include "ops/logits/rules.h"

namespace ortops {
namespace {

void check_request(const AdjustParams& p, int request) {
  const auto check_span = [&](const char* name, const int32_t* bounds, int limit, const char* of) {
    require_value(0 <= bounds[0] && bounds[0] <= bounds[1] && bounds[1] <= limit, name, " gives request ",
                  request, " the span ", bounds[0], " to ", bounds[1],
                  ", expected one that ascends within the ", limit, of);
  };
  check_span("history_starts", p.history_starts + request, p.history_size, " tokens of history");
  if (p.rule_spans) check_span("rule_spans", p.rule_spans + 2 * int64_t{request}, p.rules, " rules");

  const auto check = [&](bool is_valid, const char* name, auto value, const char* expected) {
    require_value(is_valid, name, "[", request, "] is ", value, ", expected ", expected);
  };
  const auto [repetition, presence, frequency, ngram_size] = Penalties(p, request);
  check(p.prompt_lengths[request] >= 0, "prompt_lengths", p.prompt_lengths[request], "at least 0");
  check(repetition > 0 && std::isfinite(repetition), "repetition_penalty", repetition,
        "a finite number above 0");
  check(std::isfinite(presence), "presence_penalty", presence, "a finite number");
  check(std::isfinite(frequency), "frequency_penalty", frequency, "a finite number");
  check(ngram_size >= 0, "no_repeat_ngram_size", ngram_size, "at least 0");
}

void apply_timestamp_rules(const TimestampRules& rules, std::span<float> logits) {
  float best_word = -INFINITY, best_timestamp = -INFINITY;
  for (int token = 0; token < std::ssize(logits); ++token) {
    if (!rules.allows(token)) logits[token] = -INFINITY;
    float& best = token < rules.first ? best_word : best_timestamp;
    best = std::max(best, nan_as_largest(logits[token]));
  }
  const size_t words = std::min<size_t>(rules.first, logits.size());
  const float sum = cpu::sum_of(logits.subspan(words),
                                [&](float logit) { return exp_nonpositive(logit - best_timestamp); });
  if (timestamps_win(best_word, best_timestamp, sum)) std::ranges::fill(logits.first(words), -INFINITY);
}

void adjust_row(const AdjustParams& p, int row) {
  const int request = row / p.rows_each;
  const auto is_token = [&](int id) { return id >= 0 && id < p.vocabulary; };
  float* logits = p.adjusted + int64_t{row} * p.vocabulary;
  cpu::load_floats(p.logits, p.dtype, int64_t{row} * p.vocabulary, p.vocabulary, logits);
  Path path;
  path.read(p, row);
  const Sequence sequence(p, request, path);

  const Span rules = rules_of(p, request);
  for (int rule = rules.begin; rule < rules.end; ++rule) {
    const int token = *rule_token(p, rule);
    if (is_token(token) && rule_applies(p, rule, sequence)) logits[token] += p.rule_bias[rule];
  }

  const Penalties penalties(p, request);
  std::unordered_map<int, int> counts;  // for each token of the sequence, how many of its new ones it is
  for (int index = 0; !penalties.are_neutral() && index < sequence.length; ++index) {
    if (is_token(sequence[index])) counts[sequence[index]] += index >= sequence.prompt;
  }
  for (const auto& [token, count] : counts) logits[token] = penalties.applied(logits[token], count);

  for (int index = 0; penalties.ngram_size && index < sequence.length; ++index) {
    if (is_token(sequence[index]) && sequence.would_repeat(index, penalties.ngram_size))
      logits[sequence[index]] = -INFINITY;
  }

  const TokenMask mask(p, row);
  for (int token = 0; mask.words && token < p.vocabulary; ++token) {
    if (!mask.allows(token)) logits[token] = -INFINITY;
  }

  if (has_timestamps(p, request))
    apply_timestamp_rules(TimestampRules(p, request, sequence), std::span<float>(logits, p.vocabulary));
}

void score_row(const LogProbsParams& p, int64_t row, std::span<const float> logits) {
  float largest = -INFINITY;
  for (float logit : logits) largest = std::max(largest, logit);
  const float log_sum =
      std::log(cpu::sum_of(logits, [&](float logit) { return exp_nonpositive(logit - largest); }));
  const auto logprob = [&](int token) {
    return token >= 0 && token < p.vocabulary ? (logits[token] - largest) - log_sum : NAN;
  };
  p.logprobs[row] = logprob(p.tokens[row]);
  if (!p.top) return;
  const std::span<int32_t> best(p.top_ids + row * p.top, p.top);
  choose_best_tokens(logits, best);
  std::ranges::transform(best, p.top_logprobs + row * p.top, logprob);
}

}  // namespace

void adjust_logits_cpu(const AdjustParams& p, Context& context) {
  for (int request = 0; request < p.batch; ++request) check_request(p, request);
  for (int row = 0; p.mask_rows && row < p.batch * p.rows_each; ++row) {
    require_value(p.mask_rows[row] >= -1 && p.mask_rows[row] < p.masks, "mask_rows[", row, "] is ",
                  p.mask_rows[row], ", expected -1 or one of the ", p.masks, " rows of token_masks");
  }
  context.parallel_for(p.batch * p.rows_each, p.vocabulary, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) adjust_row(p, row);
  });
}

void token_log_probs_cpu(const LogProbsParams& p, Context& context) {
  context.parallel_for(p.rows, p.vocabulary, [&](int64_t begin, int64_t end) {
    std::vector<float> logits(p.vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      cpu::load_floats(p.logits, p.dtype, row * p.vocabulary, p.vocabulary, logits.data());
      score_row(p, row, logits);
    }
  });
}

}  // namespace ortops
