#include "ops/sampling/sampling.h"

namespace ortops {
namespace {

constexpr int64_t kMaxVocabulary = 1 << 22;  // the weights' sum is exact in a double

OutputShapes infer(const Call& call) {
  call.require_rank("logits", 2, "[rows, vocabulary]");
  const Shape& logits = call.input("logits").shape;
  call.require(logits[1] > 0 && logits[1] <= kMaxVocabulary, "logits has shape ", logits,
               ", expected a vocabulary of 1 to ", kMaxVocabulary);
  call.require_shape("uniform", {logits[0]}, "the rows of logits");
  for (const char* name : {"temperature", "top_k", "top_p", "min_p"}) {
    call.require(!call.input(name) || call.input("uniform"), name,
                 " needs uniform, the random numbers to sample with");
    call.require_broadcast(name, {logits[0]}, "the rows of logits");
  }
  return {Shape{logits[0]}};
}

template <typename T>
PerRow<T> per_row(const Tensor& tensor, T fallback) {
  return {static_cast<const T*>(tensor.data), tensor.shape.numel() > 1, fallback};
}

SamplingParams params_of(const Call& call) {
  const Tensor &logits = call.input("logits"), &uniform = call.input("uniform");
  return {logits.data,
          static_cast<int32_t*>(call.output("tokens").data),
          logits.shape[0],
          static_cast<int>(logits.shape[1]),
          logits.dtype,
          per_row(uniform, 0.0f),
          per_row(call.input("temperature"), uniform ? 1.0f : 0.0f),
          per_row(call.input("top_p"), 1.0f),
          per_row(call.input("min_p"), 0.0f),
          per_row(call.input("top_k"), 0)};
}

}  // namespace

// The random numbers are an input, so that a replayed CUDA graph draws anew, and so that the op has a body.
static Op sample_tokens_op() {
  const Types fp32 = one_of({DType::kFloat32}), int32 = one_of({DType::kInt32});
  return {
      .name = "SampleTokens",
      .inputs = {{"logits", floats()},
                 {"uniform", fp32, kOptional},
                 {"temperature", fp32, kOptional},
                 {"top_k", int32, kOptional},
                 {"top_p", fp32, kOptional},
                 {"min_p", fp32, kOptional}},
      .outputs = {{"tokens", int32}},
      .attributes = {},
      .infer = infer,
      .cpu = kernel<params_of, sample_tokens_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, sample_tokens_cuda>),
  };
}

const Registered kOps{sample_tokens_op};

}  // namespace ortops
