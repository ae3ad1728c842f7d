// Where a row's tokens go and what they see, for both devices.
#pragma once

#include "ops/attention/rules.h"
#include "ops/cached_attention/cached_attention.h"

namespace ortops {

// A row's `size` tokens, from the token `start` of all rows on.
struct Span {
  int start, size;
};

// Wrong bounds are clamped.
ORTOPS_ANY_DEVICE Span span_of(const CachedAttentionParams& p, int batch) {
  if (!p.row_starts) return {batch * p.queries, p.queries};
  const auto clamp = [](int value, int least, int most) {
    return value < least ? least : value > most ? most : value;
  };
  const int start = clamp(p.row_starts[batch], 0, p.tokens);
  return {start, clamp(clamp(p.row_starts[batch + 1], start, p.tokens) - start, 0, p.queries)};
}

// A row's slot among those of the whole cache, or -1 if its block is not one of the cache's.
ORTOPS_ANY_DEVICE int place_of(const CachedAttentionParams& p, int batch, int slot) {
  return p.paging.table ? p.paging.place_of(batch, slot) : batch * p.keys + slot;
}

// A row's tokens between its padding: `count` from its token `first` on, which take the slots from `slot` on.
struct Run : Span {
  int first, count, slot;

  ORTOPS_ANY_DEVICE bool has(int token) const { return token >= first && token < first + count; }
  ORTOPS_ANY_DEVICE int slot_of(int token) const { return slot + token - first; }
  ORTOPS_ANY_DEVICE bool is_tree(const CachedAttentionParams& p) const { return size <= p.tree; }

  // The first slot that the ancestor mask speaks of. It is negative where the cache is shorter than the mask,
  // and past every slot for a row that is no tree.
  ORTOPS_ANY_DEVICE int tree_start(const CachedAttentionParams& p) const {
    return is_tree(p) ? slot - (p.tree - size) : 1 << 29;
  }

  // For a slot from tree_start on.
  ORTOPS_ANY_DEVICE bool is_ancestor(const CachedAttentionParams& p, int token, int key) const {
    if (key < 0 || key >= slot_of(token)) return key == slot_of(token);
    const int column = key - tree_start(p) + (key >= slot ? first : 0);
    return p.ancestors[int64_t{start + token} * p.tree + column];
  }

  // The bounds of the slots that a token may see.
  ORTOPS_ANY_DEVICE int first_seen(const CachedAttentionParams& p, int token) const {
    const int after = (is_tree(p) ? tree_start(p) : slot_of(token)) + 1;
    return p.window && after > p.window ? after - p.window : 0;
  }
  ORTOPS_ANY_DEVICE int end_seen(const CachedAttentionParams& p, int token) const {
    return p.is_cross ? slot : slot_of(token) + 1;
  }
};

// `distance` counts the slots that the query sees after the key, its own included.
ORTOPS_ANY_DEVICE float score_of(const CachedAttentionParams& p, int head, float qk, int distance) {
  float score = p.softcap ? capped_score(p, qk) : qk * p.scale;
  if (p.alibi_slopes) score -= p.alibi_slopes[head] * distance;
  if (p.distance_bias)
    score +=
        p.distance_bias[int64_t{head} * p.distances + (distance < p.distances ? distance : p.distances - 1)];
  return score;
}

// For a row of so many tokens. Prefill runs on Attention's kernels, which know neither trees nor a bias by
// distance.
inline bool is_prefill(const CachedAttentionParams& p, int tokens) {
  return tokens >= 64 && tokens > p.tree && p.keys && !p.distance_bias;
}

// In cross attention a slot holds its keys, and then its values.
inline void* cross_values(const CachedAttentionParams& p) {
  return static_cast<char*>(p.k.data) + p.k.token_stride / 2 * float_bytes(p.dtype);
}

}  // namespace ortops
