// CachedAttention: QK-norm, RoPE, the KV cache write, and causal attention over the KV cache, with GQA.
#pragma once

#include "ops/attention/attention.h"

namespace ortops {

constexpr int kMaxTree = 256;  // columns of an ancestor mask

// q is the joined qkv, and k and v are the new KV cache. `queries` counts a row's tokens, and `keys` its
// slots.
struct CachedAttentionParams : AttentionParams {
  const void *old_keys, *old_values;  // may be k and v themselves
  const int32_t* positions;           // [batch, queries]
  const int32_t* cache_lengths;       // [batch], or null

  const float *cos, *sin;       // [position_limit, head_size / 2], or null
  int64_t position_limit;       // past every int32, without a table
  const void *q_norm, *k_norm;  // [head_size], or null
  float eps;

  const float* distance_bias;  // [heads, distances], or null
  int distances;
  const uint8_t* ancestors;  // [batch, queries, tree], or null
  int tree;

  int64_t cache_bytes() const { return batch * k.batch_stride * float_bytes(dtype); }
};

void cached_attention_cpu(const CachedAttentionParams& params, Context& context);
void cached_attention_cuda(const CachedAttentionParams& params, Context& context);

}  // namespace ortops
