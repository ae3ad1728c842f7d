// The checks, inputs and attributes that CachedAttention and PagedAttention share.
#pragma once

#include "ops/attention/options.h"
#include "ops/cached_attention/cached_attention.h"
#include "ops/norm/eps.h"

namespace ortops::kv_cache {

constexpr int64_t kMaxCount = 1 << 28;  // as in Attention, whose kernels see all rows end to end

inline void check_heads(const Call& call, int64_t kv_heads, int64_t head_size) {
  const int64_t heads = call.attribute<int64_t>("num_heads");
  check_head_size(call, head_size);
  call.require(heads > 0 && heads <= 1 << 16, "num_heads is ", heads, ", expected 1 to ", 1 << 16);
  call.require(kv_heads > 0 && heads % kv_heads == 0, "key_cache has ", kv_heads,
               " heads, expected a divisor of num_heads, ", heads);
}

inline bool norms_all_heads(const Call& call) {
  const Tensor& weight = call.input("q_norm");
  return weight && weight.shape != Shape{call.input("key_cache").shape[3]};
}

inline void check_head_options(const Call& call) {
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
  const int64_t heads = call.attribute<int64_t>("num_heads");
  if (norms_all_heads(call)) {
    call.require_shape("q_norm", {heads * head_size}, "the head size, or that of all heads together");
    call.require_shape("k_norm", {call.input("key_cache").shape[2] * head_size},
                       "all key heads together, as q_norm has all query heads");
  } else {
    call.require_shape("k_norm", {head_size}, "the head size");
  }
  check_eps(call);
}

inline void check_score_options(const Call& call) {
  check_scale_and_window(call);
  const int64_t heads = call.attribute<int64_t>("num_heads");
  for (const char* name : {"alibi_slopes", "sinks"}) call.require_shape(name, {heads}, "num_heads");
  if (const Tensor& bias = call.input("distance_bias")) {
    call.require(
        bias.shape.size() == 2 && bias.shape[0] == heads && bias.shape[1] > 0 && bias.shape[1] <= kMaxCount,
        "distance_bias has shape ", bias.shape, ", expected [", heads, ", distances], with at least one");
  }
}

inline std::vector<Attribute> attributes() {
  return {{"num_heads", int64_t{0}, kRequired},
          {"scale", NAN},  // stands for 1 / sqrt(head size)
          {"window", int64_t{0}},
          {"softcap", 0.0f},
          {"eps", 1e-6f}};
}

// All but the rows' sizes. Tokens and slots are counted over all rows, so no tensor has a batch stride.
inline CachedAttentionParams shared_params(const Call& call) {
  const Tensor &qkv = call.input("qkv"), &cache = call.input("key_cache");
  CachedAttentionParams p{};
  p.is_cross = !call.input("value_cache");
  p.heads = call.attribute<int64_t>("num_heads"), p.kv_heads = cache.shape[2] >> p.is_cross;
  p.head_size = cache.shape[3], p.dtype = qkv.dtype;
  p.tokens = qkv.shape.without_last().numel();
  p.cache_bytes = cache.shape.numel() * (cache.dtype == DType::kInt8 ? 1 : float_bytes(p.dtype));
  const auto tokens = [&](const Tensor& tensor, int64_t heads) {
    return Tokens{tensor.data, 0, heads * p.head_size};
  };
  p.q = tokens(qkv, p.joined_heads()), p.y = tokens(call.output("y"), p.heads);
  p.k = tokens(p.is_cross ? cache : call.output("new_key_cache"), cache.shape[2]);
  p.v = tokens(call.output("new_value_cache"), cache.shape[2]);
  p.old_keys = cache.data, p.old_values = call.input("value_cache").data;
  p.positions = static_cast<const int32_t*>(call.input("positions").data);
  p.cache_lengths = static_cast<const int32_t*>(call.input("cache_lengths").data);

  p.cos = call.input("cos").floats(), p.sin = call.input("sin").floats();
  p.position_limit = call.input("cos") ? call.input("cos").shape[0] : INT64_MAX;
  p.q_norm = call.input("q_norm").data, p.k_norm = call.input("k_norm").data;
  p.norms_all_heads = norms_all_heads(call), p.eps = call.attribute<float>("eps");

  p.causal = !p.is_cross, p.keep_scale = 1;
  read_scale_and_window(call, p);
  p.alibi_slopes = call.input("alibi_slopes").floats(), p.sinks = call.input("sinks").floats();
  p.distance_bias = call.input("distance_bias").floats();
  if (p.distance_bias) p.distances = call.input("distance_bias").shape[1];
  if (const Tensor& mask = call.input("ancestors"); mask && mask.shape.back())
    p.ancestors = static_cast<const uint8_t*>(mask.data), p.tree = mask.shape.back();
  return p;
}

}  // namespace ortops::kv_cache
