// CachedAttention and PagedAttention: QK-norm, RoPE, the KV cache write, and causal attention over the KV
// cache, with GQA. A row is one sequence. A dense KV cache is the case of one block for each row.
#pragma once

#include "ops/attention/attention.h"

namespace ortops {

constexpr int kMaxTree = 256;  // columns of an ancestor mask

// What QuantPagedAttention adds, whose caches hold 8-bit codes.
struct Codes {
  void* scales;            // [blocks, block size, kv_heads, 2], in the dtype
  const void* old_scales;  // may be the same
  int64_t scale_bytes;
  const float *key_offset, *key_scale;  // [kv_heads, head_size], or null
  int most_prefills;                    // rows of more than one token
  bool are_used;
};

// q is the joined qkv, and k and v are the new KV cache. `queries` and `keys` are the most tokens and slots
// of a row.
struct CachedAttentionParams : AttentionParams {
  const void *old_keys, *old_values;  // may be k and v themselves
  int64_t cache_bytes;                // of each
  int tokens;                         // of all rows
  const int32_t* row_starts;          // [batch + 1], or null where each row has `queries` tokens
  const int32_t* positions;           // [tokens]
  const int32_t* cache_lengths;       // [batch], or null
  bool is_cross;                      // q has no keys or values, and a token sees all of its row's cache
  bool balances;                      // the rows' lengths may be far apart

  const float *cos, *sin;       // [position_limit, head_size / 2], or null
  int64_t position_limit;       // past every int32, without a table
  const void *q_norm, *k_norm;  // [head_size], or null
  bool norms_all_heads;  // as one vector, so that they are [heads * head_size] and [kv_heads * head_size]
  float eps;

  const float* distance_bias;  // [heads, distances], or null
  int distances;
  const uint8_t* ancestors;  // [tokens, tree], or null
  int tree;

  Codes codes;

  ORTOPS_ANY_DEVICE int joined_heads() const { return is_cross ? heads : heads + 2 * kv_heads; }
};

void cached_attention_cpu(const CachedAttentionParams& params, Context& context);
void cached_attention_cuda(const CachedAttentionParams& params, Context& context);

// The part of that for 8-bit caches. The decode kernel takes the rows of up to `most_decoded` tokens.
void coded_attention_cuda(const CachedAttentionParams& params, int most_decoded, Context& context);

}  // namespace ortops
