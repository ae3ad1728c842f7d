#include "ops/cached_attention/options.h"

namespace ortops {
namespace {

using namespace kv_cache;

void check_layout(const Call& call) {
  call.require_rank("qkv", 3, "[batch, sequence, (heads + 2 * kv heads) * head size]");
  call.require_rank("key_cache", 4, "[batch, slots, kv heads, head size]");
  const Shape &qkv = call.input("qkv").shape, &cache = call.input("key_cache").shape;
  const int64_t heads = call.attribute<int64_t>("num_heads"), kv_heads = cache[2], head_size = cache[3];
  check_heads(call, kv_heads, head_size);
  call.require_shape("qkv", {cache[0], qkv[1], (heads + 2 * kv_heads) * head_size},
                     "the cache's batch, and num_heads and twice its heads times its head size");
  call.require_shape("value_cache", cache, "that of key_cache");
  call.require_shape("positions", qkv.without_last(), "the tokens of qkv");
  call.require_shape("cache_lengths", {cache[0]}, "the batch");
  call.require(
      std::max({qkv[1], cache[1], cache[0], cache[0] * cache[1], cache[0] * qkv[1] * heads}) <= kMaxCount,
      "qkv has shape ", qkv, " and key_cache ", cache, ", expected at most ", kMaxCount,
      " slots, and as many query heads over all tokens");
}

void check_ancestors(const Call& call) {
  if (const Tensor& mask = call.input("ancestors")) {
    const Shape& tokens = call.input("positions").shape;
    call.require(mask.shape.size() == 3 && mask.shape.without_last() == tokens &&
                     (mask.shape[2] == 0 || (mask.shape[2] >= tokens[1] && mask.shape[2] <= kMaxTree)),
                 "ancestors has shape ", mask.shape, ", expected [", tokens[0], ", ", tokens[1], ", T] with ",
                 tokens[1], " <= T <= ", kMaxTree, ", or T = 0 for no tree");
  }
}

OutputShapes infer(const Call& call) {
  check_layout(call);
  check_head_options(call);
  check_score_options(call);
  check_ancestors(call);
  const Shape& cache = call.input("key_cache").shape;
  return {call.input("qkv").shape.with_last(call.attribute<int64_t>("num_heads") * cache[3]), cache, cache};
}

CachedAttentionParams params_of(const Call& call) {
  const Shape& cache = call.input("key_cache").shape;
  CachedAttentionParams p = shared_params(call);
  p.batch = cache[0], p.queries = call.input("qkv").shape[1], p.keys = cache[1];
  return p;
}

}  // namespace

static Op cached_attention_op() {
  const Types fp32 = one_of({DType::kFloat32}), int32 = one_of({DType::kInt32});
  return {
      .name = "CachedAttention",
      .inputs = {{"qkv", floats()},
                 {"key_cache", like("qkv")},
                 {"value_cache", like("qkv")},
                 {"positions", int32},
                 {"cos", fp32, kOptional},
                 {"sin", fp32, kOptional},
                 {"q_norm", like("qkv"), kOptional},
                 {"k_norm", like("qkv"), kOptional},
                 {"alibi_slopes", fp32, kOptional},
                 {"distance_bias", fp32, kOptional},
                 {"cache_lengths", int32, kOptional},
                 {"ancestors", one_of({DType::kBool}), kOptional},
                 {"sinks", fp32, kOptional}},
      .outputs = {{"y", like("qkv")}, {"new_key_cache", like("qkv")}, {"new_value_cache", like("qkv")}},
      .attributes = kv_cache::attributes(),
      .infer = infer,
      .cpu = kernel<params_of, cached_attention_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, cached_attention_cuda>),
  };
}

const Registered kOps{cached_attention_op};

}  // namespace ortops
