#include <bit>

#include "ops/cached_attention/options.h"
#include "ops/cached_attention/rules.h"

namespace ortops {
namespace {

using namespace kv_cache;

constexpr int64_t kLeastBlockSize = 16;  // the decode kernel's tile of keys

void check_cross(const Call& call) {
  const Shape& cache = call.input("key_cache").shape;
  call.require(cache[2] % 2 == 0, "key_cache has ", cache[2],
               " heads, and without value_cache it holds as many of values as of keys");
  for (const char* name : {"cos", "sin", "q_norm", "k_norm", "alibi_slopes", "distance_bias", "ancestors"})
    call.require(!call.input(name), name, " needs value_cache: cross attention has no positions");
  call.require(!call.input("sinks"), "sinks needs value_cache: cross attention has none");
  call.require(!call.attribute<int64_t>("window"),
               "window needs value_cache: cross attention has no positions");
}

void check_layout(const Call& call) {
  call.require_rank("qkv", 2, "[tokens, (heads + 2 * kv heads) * head size]");
  call.require_rank("key_cache", 4, "[blocks, block size, kv heads, head size]");
  call.require_rank("block_table", 2, "[sequences, blocks of each]");
  const Shape &cache = call.input("key_cache").shape, &table = call.input("block_table").shape;
  const bool is_cross = !call.input("value_cache");
  if (is_cross) check_cross(call);
  const int64_t tokens = call.input("qkv").shape[0], heads = call.attribute<int64_t>("num_heads");
  check_heads(call, cache[2] >> is_cross, cache[3]);
  call.require(
      cache[1] >= kLeastBlockSize && cache[1] <= kMaxCount && std::has_single_bit<uint64_t>(cache[1]),
      "key_cache has blocks of ", cache[1], " slots, expected a power of two from ", kLeastBlockSize, " on");
  call.require_shape("qkv", {tokens, (is_cross ? heads : heads + 2 * cache[2]) * cache[3]},
                     is_cross ? "num_heads times the cache's head size"
                              : "num_heads and twice the cache's heads, times its head size");
  call.require_shape("value_cache", cache, "that of key_cache");
  call.require_shape("positions", {tokens}, "the tokens of qkv");
  call.require_shape("query_starts", {table[0] + 1}, "one more than the sequences of block_table");
  call.require_shape("cache_lengths", {table[0]}, "the sequences of block_table");
  call.require(std::max({table[0], tokens * heads}) <= kMaxCount &&
                   std::max(cache[0], table[1]) <= kMaxCount / cache[1],
               "qkv has shape ", call.input("qkv").shape, ", key_cache ", cache, " and block_table ", table,
               ", expected at most ", kMaxCount, " slots, and as many query heads over all tokens");
}

OutputShapes infer(const Call& call) {
  check_layout(call);
  check_head_options(call);
  check_score_options(call);
  const Shape &qkv = call.input("qkv").shape, &cache = call.input("key_cache").shape;
  if (const Tensor& mask = call.input("ancestors")) {
    call.require(mask.shape.size() == 2 && mask.shape[0] == qkv[0] && mask.shape[1] <= kMaxTree,
                 "ancestors has shape ", mask.shape, ", expected [", qkv[0], ", T] with T <= ", kMaxTree);
  }
  const int64_t most = call.host_integer("max_queries").value_or(0);
  call.require(most >= 0, "max_queries is ", most, ", expected the most tokens of a sequence");
  call.host_integer("balance");  // which checks its shape
  const bool writes(call.input("value_cache"));
  return {qkv.with_last(call.attribute<int64_t>("num_heads") * cache[3]), shape_if(writes, cache),
          shape_if(writes, cache)};
}

CachedAttentionParams params_of(const Call& call) {
  const Shape& cache = call.input("key_cache").shape;
  const Tensor& table = call.input("block_table");
  CachedAttentionParams p = shared_params(call);
  require_value(p.is_cross || (call.output("new_key_cache") && call.output("new_value_cache")),
                "the output new_key_cache or new_value_cache is missing, and value_cache needs both");
  p.batch = table.shape[0], p.keys = table.shape[1] * cache[1];
  p.queries = std::min(call.host_integer("max_queries").value_or(p.tokens), kMaxCount);
  p.row_starts = static_cast<const int32_t*>(call.input("query_starts").data);
  p.paging = {static_cast<const int32_t*>(table.data), int(table.shape[1]), int(cache[0]),
              std::countr_zero<uint64_t>(cache[1])};
  p.balances = call.host_integer("balance").value_or(1);
  if (p.is_cross) p.old_values = p.v.data = cross_values(p);
  return p;
}

OutputShapes infer_quant(const Call& call) {
  OutputShapes shapes = infer(call);
  const Shape& cache = call.input("key_cache").shape;
  call.require_shape("cache_scales", cache.with_last(2), "a key's and a value's for each head of key_cache");
  for (const char* name : {"key_offset", "key_scale"})
    call.require_shape(name, {cache[2], cache[3]}, "the heads of key_cache, and their size");
  call.require(
      !call.input("key_offset") || !(call.input("sinks") || call.attribute<float>("softcap")),
      "key_offset shifts a query's scores, which would change the result with sinks or softcap: omit it");
  const int64_t most = call.host_integer("max_prefills").value_or(0);
  call.require(most >= 0, "max_prefills is ", most, ", expected the most sequences with more than one token");
  shapes.push_back(cache.with_last(2));
  return shapes;
}

CachedAttentionParams quant_params_of(const Call& call) {
  const Tensor& scales = call.input("cache_scales");
  CachedAttentionParams p = params_of(call);
  p.codes = {
      .scales = call.output("new_cache_scales").data,
      .old_scales = scales.data,
      .scale_bytes = scales.shape.numel() * float_bytes(p.dtype),
      .key_offset = call.input("key_offset").floats(),
      .key_scale = call.input("key_scale").floats(),
      .most_prefills = int(std::min<int64_t>(call.host_integer("max_prefills").value_or(p.batch), p.batch)),
      .are_used = true};
  return p;
}

}  // namespace

static Op paged_attention_op() {
  const Types fp32 = one_of({DType::kFloat32}), int32 = one_of({DType::kInt32});
  return {
      .name = "PagedAttention",
      .inputs = {{"qkv", floats()},
                 {"positions", int32},
                 {"query_starts", int32},
                 {"cache_lengths", int32},
                 {"block_table", int32},
                 {"key_cache", like("qkv")},
                 {"value_cache", like("qkv"), kOptional},
                 {"cos", fp32, kOptional},
                 {"sin", fp32, kOptional},
                 {"q_norm", like("qkv"), kOptional},
                 {"k_norm", like("qkv"), kOptional},
                 {"alibi_slopes", fp32, kOptional},
                 {"distance_bias", fp32, kOptional},
                 {"ancestors", one_of({DType::kBool}), kOptional},
                 host_integer("max_queries", kOptional),
                 host_integer("balance", kOptional),
                 {"sinks", fp32, kOptional}},
      .outputs = {{"y", like("qkv")},
                  {"new_key_cache", like("qkv"), kOptional},
                  {"new_value_cache", like("qkv"), kOptional}},
      .attributes = kv_cache::attributes(),
      .infer = infer,
      .cpu = kernel<params_of, cached_attention_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, cached_attention_cuda>),
  };
}

// PagedAttention's signature, with 8-bit caches and their scales.
static Op quant_paged_attention_op() {
  const Types fp32 = one_of({DType::kFloat32}), int8 = one_of({DType::kInt8}),
              fp8 = one_of({DType::kFloat8E4M3});
  Op op = paged_attention_op();
  op.name = "QuantPagedAttention";
  const auto caches = op.inputs.begin() + index_of(op.inputs, "key_cache");
  caches[0] = {"key_cache", int8}, caches[1] = {"value_cache", fp8};
  op.inputs.insert(caches + 2, {"cache_scales", like("qkv")});
  op.inputs.insert(op.inputs.end(), {{"key_offset", fp32, kOptional},
                                     {"key_scale", fp32, kOptional},
                                     host_integer("max_prefills", kOptional)});
  op.outputs = {{"y", like("qkv")},
                {"new_key_cache", int8},
                {"new_value_cache", fp8},
                {"new_cache_scales", like("qkv")}};
  op.infer = infer_quant;
  op.cpu = kernel<quant_params_of, cached_attention_cpu>;
  op.cuda = ORTOPS_IF_CUDA(kernel<quant_params_of, cached_attention_cuda>);
  return op;
}

const Registered kOps{paged_attention_op, quant_paged_attention_op};

}  // namespace ortops
