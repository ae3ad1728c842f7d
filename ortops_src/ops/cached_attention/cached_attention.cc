#include "ops/cached_attention/cached_attention.h"

#include "ops/attention/options.h"
#include "ops/norm/eps.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 28;  // as in Attention, whose kernels see all rows end to end

void check_layout(const Call& call) {
  call.require_rank("qkv", 3, "[batch, sequence, (heads + 2 * kv heads) * head size]");
  call.require_rank("key_cache", 4, "[batch, slots, kv heads, head size]");
  const Shape &qkv = call.input("qkv").shape, &cache = call.input("key_cache").shape;
  const int64_t heads = call.attribute<int64_t>("num_heads"), kv_heads = cache[2], head_size = cache[3];
  check_head_size(call, head_size);
  call.require(heads > 0 && heads <= 1 << 16, "num_heads is ", heads, ", expected 1 to ", 1 << 16);
  call.require(kv_heads > 0 && heads % kv_heads == 0, "key_cache has ", kv_heads,
               " heads, expected a divisor of num_heads, ", heads);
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

void check_head_options(const Call& call) {
  for (const auto& [first, second] : {std::pair("cos", "sin"), std::pair("q_norm", "k_norm")}) {
    const bool has_first(call.input(first));
    call.require(has_first == bool(call.input(second)), has_first ? first : second, " needs ",
                 has_first ? second : first);
  }
  const int64_t head_size = call.input("key_cache").shape[3];
  if (const Tensor& cos = call.input("cos")) {
    call.require(cos.shape.size() == 2 && cos.shape[1] == head_size / 2, "cos has shape ", cos.shape,
                 ", expected [positions, ", head_size / 2, "] (half of the head size)");
    call.require_shape("sin", cos.shape, "that of cos");
  }
  for (const char* name : {"q_norm", "k_norm"}) call.require_shape(name, {head_size}, "the head size");
  check_eps(call);
}

void check_score_options(const Call& call) {
  check_scale_and_window(call);
  const int64_t heads = call.attribute<int64_t>("num_heads");
  call.require_shape("alibi_slopes", {heads}, "num_heads");
  if (const Tensor& bias = call.input("distance_bias")) {
    call.require(
        bias.shape.size() == 2 && bias.shape[0] == heads && bias.shape[1] > 0 && bias.shape[1] <= kMaxCount,
        "distance_bias has shape ", bias.shape, ", expected [", heads, ", distances], with at least one");
  }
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
  const Shape& cache = call.input("key_cache").shape;
  return {call.input("qkv").shape.with_last(call.attribute<int64_t>("num_heads") * cache[3]), cache, cache};
}

CachedAttentionParams params_of(const Call& call) {
  const Tensor &qkv = call.input("qkv"), &cache = call.input("key_cache");
  CachedAttentionParams p{};
  p.batch = cache.shape[0], p.queries = qkv.shape[1], p.keys = cache.shape[1];
  p.heads = call.attribute<int64_t>("num_heads"), p.kv_heads = cache.shape[2], p.head_size = cache.shape[3];
  p.dtype = qkv.dtype;
  const auto tokens = [&](const Tensor& tensor, int64_t heads) {
    return Tokens{tensor.data, tensor.shape[1] * heads * p.head_size, heads * p.head_size};
  };
  p.q = tokens(qkv, p.heads + 2 * p.kv_heads), p.y = tokens(call.output("y"), p.heads);
  p.k = tokens(call.output("new_key_cache"), p.kv_heads);
  p.v = tokens(call.output("new_value_cache"), p.kv_heads);
  p.old_keys = cache.data, p.old_values = call.input("value_cache").data;
  p.positions = static_cast<const int32_t*>(call.input("positions").data);
  p.cache_lengths = static_cast<const int32_t*>(call.input("cache_lengths").data);

  p.cos = call.input("cos").floats(), p.sin = call.input("sin").floats();
  p.position_limit = call.input("cos") ? call.input("cos").shape[0] : INT64_MAX;
  p.q_norm = call.input("q_norm").data, p.k_norm = call.input("k_norm").data;
  p.eps = call.attribute<float>("eps");

  p.causal = true, p.keep_scale = 1;
  read_scale_and_window(call, p);
  p.alibi_slopes = call.input("alibi_slopes").floats();
  p.distance_bias = call.input("distance_bias").floats();
  if (p.distance_bias) p.distances = call.input("distance_bias").shape[1];
  if (const Tensor& mask = call.input("ancestors"); mask && mask.shape[2])
    p.ancestors = static_cast<const uint8_t*>(mask.data), p.tree = mask.shape[2];
  return p;
}

}  // namespace

// The KV cache is laid out as a paged one is, with one block for each row. A block table can be a last input.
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
                 {"ancestors", one_of({DType::kBool}), kOptional}},
      .outputs = {{"y", like("qkv")}, {"new_key_cache", like("qkv")}, {"new_value_cache", like("qkv")}},
      .attributes = {{"num_heads", int64_t{0}, kRequired},
                     {"scale", NAN},  // stands for 1 / sqrt(head size)
                     {"window", int64_t{0}},
                     {"softcap", 0.0f},
                     {"eps", 1e-6f}},
      .infer = infer,
      .cpu = kernel<params_of, cached_attention_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, cached_attention_cuda>),
  };
}

const Registered kOps{cached_attention_op};

}  // namespace ortops
