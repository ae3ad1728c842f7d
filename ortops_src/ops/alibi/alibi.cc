#include "ops/alibi/alibi.h"

namespace ortops {
namespace {

OutputShapes infer_alibi_bias(const Call& call) {
  call.require_rank("slopes", 1, "[heads]");
  const int64_t keys = *call.host_integer("key_length");
  call.require(keys >= 0, "key_length is ", keys, ", expected a number that is not negative");
  return {Shape{1, call.input("slopes").shape[0], 1, keys}};
}

AlibiParams alibi_params(const Call& call) {
  const Tensor& bias = call.output("bias");
  return {call.input("slopes").floats(), bias.floats(), bias.shape[1], bias.shape[3]};
}

}  // namespace

static Op alibi_bias_op() {
  return {
      .name = "AlibiBias",
      .inputs = {{"slopes", one_of({DType::kFloat32})}, host_integer("key_length")},
      .outputs = {{"bias", one_of({DType::kFloat32})}},
      .attributes = {},
      .infer = infer_alibi_bias,
      .cpu = kernel<alibi_params, alibi_bias_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<alibi_params, alibi_bias_cuda>),
  };
}

const Registered kOps{alibi_bias_op};

}  // namespace ortops
