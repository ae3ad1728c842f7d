// AdjustLogits: biases, penalties and bans before a draw. TokenLogProbs: log-probabilities after it.
#pragma once

#include "core/op.h"

namespace ortops {

constexpr int kMaxRowsEach = 256;  // of a request: a draft tree's nodes
constexpr int kMaxTop = 32;

// A setting is null where its input is omitted.
struct AdjustParams {
  const void* logits;                              // [batch * rows_each, vocabulary] of dtype
  float* adjusted;                                 // as logits
  const int32_t* input_ids;                        // [batch, rows_each]
  const int32_t* history;                          // [history_size]
  const int32_t* history_starts;                   // [batch + 1]
  const int32_t* prompt_lengths;                   // [batch]
  const uint8_t* ancestors;                        // [batch, rows_each, rows_each], or null
  const float *repetition, *presence, *frequency;  // [batch]
  const int32_t* ngram_sizes;                      // [batch]
  const int32_t* rule_tokens;                      // [rules, rule_length]
  const float* rule_bias;                          // [rules]
  const int32_t* rule_until;                       // [rules]
  const int32_t* rule_spans;                       // [batch, 2]
  const int32_t* timestamp_ids;                    // [batch, 3]
  const int32_t* token_masks;                      // [masks, ceil(vocabulary / 32)]
  const int32_t* mask_rows;                        // [batch * rows_each]
  int batch, rows_each, vocabulary, history_size, rules, rule_length, masks;
  DType dtype;
};

struct LogProbsParams {
  const void* logits;     // [rows, vocabulary] of dtype
  const int32_t* tokens;  // [rows]
  float* logprobs;        // [rows]
  int32_t* top_ids;       // [rows, top]
  float* top_logprobs;    // [rows, top]
  int64_t rows;
  int vocabulary, top;
  DType dtype;
};

void adjust_logits_cpu(const AdjustParams& params, Context& context);
void adjust_logits_cuda(const AdjustParams& params, Context& context);
void token_log_probs_cpu(const LogProbsParams& params, Context& context);
void token_log_probs_cuda(const LogProbsParams& params, Context& context);

}  // namespace ortops
