#include "ops/logits/logits.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 30;  // rows, tokens and rules are indexed with int

template <typename T = int32_t>
const T* read(const Call& call, const char* input) {
  return static_cast<const T*>(call.input(input).data);
}

const Shape& checked_logits(const Call& call) {
  call.require_rank("logits", 2, "[rows, vocabulary]");
  const Shape& logits = call.input("logits").shape;
  call.require(logits[1] > 0 && std::max(logits[0], logits[1]) <= kMaxCount, "logits has shape ", logits,
               ", expected a vocabulary that is not empty, and sizes of at most ", kMaxCount);
  return logits;
}

void check_rules(const Call& call, int64_t batch) {
  const Tensor& tokens = call.input("rule_tokens");
  for (const char* name : {"rule_bias", "rule_until", "rule_spans"}) {
    call.require(bool(tokens) == bool(call.input(name)), tokens ? "rule_tokens" : name, " needs ",
                 tokens ? name : "rule_tokens");
  }
  if (!tokens) return;
  call.require_rank("rule_tokens", 2, "[rules, tokens of the longest word]");
  const Shape& shape = tokens.shape;
  call.require((shape[1] > 0 || shape[0] == 0) && std::max(shape[0], shape[1]) <= kMaxCount,
               "rule_tokens has shape ", shape, ", expected a token for each rule, and sizes of at most ",
               kMaxCount);
  for (const char* name : {"rule_bias", "rule_until"})
    call.require_shape(name, {shape[0]}, "the rows of rule_tokens");
  call.require_shape("rule_spans", {batch, 2}, "each request's first rule, and the one after its last");
}

void check_masks(const Call& call, const Shape& logits) {
  const Tensor& masks = call.input("token_masks");
  call.require(bool(masks) == bool(call.input("mask_rows")),
               masks ? "token_masks needs mask_rows" : "mask_rows needs token_masks");
  if (!masks) return;
  call.require_rank("token_masks", 2, "[masks, words]");
  call.require_indexable_rows("token_masks");
  call.require_shape("token_masks", {masks.shape[0], (logits[1] + 31) / 32}, "a bit for each token");
  call.require_shape("mask_rows", {logits[0]}, "the rows of logits");
}

OutputShapes infer_adjust(const Call& call) {
  const Shape& logits = checked_logits(call);
  call.require_rank("input_ids", 2, "[batch, rows of a request]");
  const int64_t batch = call.input("input_ids").shape[0], rows_each = call.input("input_ids").shape[1];
  call.require(rows_each <= kMaxRowsEach, "input_ids has shape ", call.input("input_ids").shape,
               ", expected at most ", kMaxRowsEach, " rows for a request");
  call.require_shape("logits", {batch * rows_each, logits[1]}, "a row for each of input_ids");
  call.require_rank("history", 1, "[tokens]");
  call.require_indexable_rows("history");
  call.require_shape("history_starts", {batch + 1}, "one more than the batch of input_ids");
  for (const char* name : {"prompt_lengths", "repetition_penalty", "presence_penalty", "frequency_penalty",
                           "no_repeat_ngram_size"})
    call.require_shape(name, {batch}, "the batch of input_ids");
  call.require_shape("ancestors", {batch, rows_each, rows_each}, "a mask over input_ids for each of them");
  check_rules(call, batch);
  check_masks(call, logits);
  call.require_shape("timestamp_ids", {batch, 3},
                     "each request's end of text, first timestamp and last initial timestamp");
  return {logits};
}

AdjustParams adjust_params(const Call& call) {
  const Tensor &logits = call.input("logits"), &ids = call.input("input_ids"),
               &words = call.input("rule_tokens"), &masks = call.input("token_masks");
  return {
      .logits = logits.data,
      .adjusted = call.output("adjusted").floats(),
      .input_ids = read(call, "input_ids"),
      .history = read(call, "history"),
      .history_starts = read(call, "history_starts"),
      .prompt_lengths = read(call, "prompt_lengths"),
      .ancestors = read<uint8_t>(call, "ancestors"),
      .repetition = read<float>(call, "repetition_penalty"),
      .presence = read<float>(call, "presence_penalty"),
      .frequency = read<float>(call, "frequency_penalty"),
      .ngram_sizes = read(call, "no_repeat_ngram_size"),
      .rule_tokens = read(call, "rule_tokens"),
      .rule_bias = read<float>(call, "rule_bias"),
      .rule_until = read(call, "rule_until"),
      .rule_spans = read(call, "rule_spans"),
      .timestamp_ids = read(call, "timestamp_ids"),
      .token_masks = read(call, "token_masks"),
      .mask_rows = read(call, "mask_rows"),
      .batch = static_cast<int>(ids.shape[0]),
      .rows_each = static_cast<int>(ids.shape[1]),
      .vocabulary = static_cast<int>(logits.shape[1]),
      .history_size = static_cast<int>(call.input("history").shape[0]),
      .rules = words ? static_cast<int>(words.shape[0]) : 0,
      .rule_length = words ? static_cast<int>(words.shape[1]) : 0,
      .masks = masks ? static_cast<int>(masks.shape[0]) : 0,
      .dtype = logits.dtype,
  };
}

OutputShapes infer_log_probs(const Call& call) {
  const Shape& logits = checked_logits(call);
  call.require_shape("tokens", {logits[0]}, "the rows of logits");
  const int64_t top = call.attribute<int64_t>("top");
  call.require(top >= 0 && top <= std::min<int64_t>(logits[1], kMaxTop), "top is ", top, ", expected 0 to ",
               kMaxTop, ", and at most the vocabulary's ", logits[1]);
  return {Shape{logits[0]}, logits.with_last(top), logits.with_last(top)};
}

LogProbsParams log_probs_params(const Call& call) {
  const Tensor& logits = call.input("logits");
  return {
      .logits = logits.data,
      .tokens = read(call, "tokens"),
      .logprobs = call.output("logprobs").floats(),
      .top_ids = static_cast<int32_t*>(call.output("top_ids").data),
      .top_logprobs = call.output("top_logprobs").floats(),
      .rows = logits.shape[0],
      .vocabulary = static_cast<int>(logits.shape[1]),
      .top = static_cast<int>(call.attribute<int64_t>("top")),
      .dtype = logits.dtype,
  };
}

}  // namespace

static Op adjust_logits_op() {
  const Types fp32 = one_of({DType::kFloat32}), int32 = one_of({DType::kInt32});
  return {
      .name = "AdjustLogits",
      .inputs = {{"logits", floats()},
                 {"input_ids", int32},
                 {"history", int32},
                 {"history_starts", int32},
                 {"prompt_lengths", int32},
                 {"ancestors", one_of({DType::kBool}), kOptional},
                 {"repetition_penalty", fp32, kOptional},
                 {"presence_penalty", fp32, kOptional},
                 {"frequency_penalty", fp32, kOptional},
                 {"no_repeat_ngram_size", int32, kOptional},
                 {"rule_tokens", int32, kOptional},
                 {"rule_bias", fp32, kOptional},
                 {"rule_until", int32, kOptional},
                 {"rule_spans", int32, kOptional},
                 {"timestamp_ids", int32, kOptional},
                 {"token_masks", int32, kOptional},
                 {"mask_rows", int32, kOptional}},
      .outputs = {{"adjusted", fp32}},
      .attributes = {},
      .infer = infer_adjust,
      .cpu = kernel<adjust_params, adjust_logits_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<adjust_params, adjust_logits_cuda>),
  };
}

static Op token_log_probs_op() {
  const Types fp32 = one_of({DType::kFloat32}), int32 = one_of({DType::kInt32});
  return {
      .name = "TokenLogProbs",
      .inputs = {{"logits", floats()}, {"tokens", int32}},
      .outputs = {{"logprobs", fp32}, {"top_ids", int32}, {"top_logprobs", fp32}},
      .attributes = {{"top", int64_t{0}}},
      .infer = infer_log_probs,
      .cpu = kernel<log_probs_params, token_log_probs_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<log_probs_params, token_log_probs_cuda>),
  };
}

const Registered kOps{adjust_logits_op, token_log_probs_op};

}  // namespace ortops
