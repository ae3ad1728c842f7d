// Where a row's tokens go and what they see, for both devices.
#pragma once

#include "ops/attention/rules.h"
#include "ops/cached_attention/cached_attention.h"

namespace ortops {

// A row's tokens between its padding: `count` from the token `first` on, which take the slots from `slot` on.
struct Run {
  int first, count, slot;

  ORTOPS_ANY_DEVICE bool has(int token) const { return token >= first && token < first + count; }
  ORTOPS_ANY_DEVICE int slot_of(int token) const { return slot + token - first; }

  // The first slot that the ancestor mask speaks of. It is negative where the cache is shorter than the mask.
  ORTOPS_ANY_DEVICE int tree_start(const CachedAttentionParams& p) const {
    return slot - (p.tree - p.queries);
  }

  // For a slot from tree_start on.
  ORTOPS_ANY_DEVICE bool is_ancestor(const CachedAttentionParams& p, int batch, int token, int key) const {
    if (key < 0 || key >= slot_of(token)) return key == slot_of(token);
    const int column = key - tree_start(p) + (key >= slot ? first : 0);
    return p.ancestors[(int64_t{batch} * p.queries + token) * p.tree + column];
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

// Prefill runs on Attention's kernels, which know neither trees nor a bias by distance.
inline bool is_prefill(const CachedAttentionParams& p) {
  return p.queries >= 64 && p.keys && !p.ancestors && !p.distance_bias;
}

// The rows as Attention's packed sequences, two for each. The first has no keys, and takes the padding and
// the unused slots since the row before. The second is the run, over the slots in use.
struct PackedRows {
  Run* runs;                           // [batch]
  int32_t *query_starts, *key_starts;  // [2 * batch + 1]
  int32_t* key_lengths;                // [2 * batch]
  void* q;                             // [batch * queries, heads, head_size], as the scores take it

  PackedRows(const CachedAttentionParams& p, Context& context) {
    const int64_t bounds = 2 * p.batch + 1;
    runs = static_cast<Run*>(context.scratch(p.batch * sizeof(Run) + 3 * bounds * sizeof(int32_t)));
    query_starts = reinterpret_cast<int32_t*>(runs + p.batch);
    key_starts = query_starts + bounds, key_lengths = key_starts + bounds;
    q = context.scratch(p.batch * p.y.batch_stride * float_bytes(p.dtype));
  }

  ORTOPS_ANY_DEVICE void record(const CachedAttentionParams& p, int batch, const Run& run) const {
    runs[batch] = run;
    if (batch == 0) query_starts[0] = key_starts[0] = 0;
    const int own = 2 * batch + 1, query = batch * p.queries + run.first, key = batch * p.keys;
    query_starts[own] = query, query_starts[own + 1] = query + run.count;
    key_starts[own] = key, key_starts[own + 1] = key + run.slot + run.count;
    key_lengths[own - 1] = 0, key_lengths[own] = run.slot + run.count;
  }

  AttentionParams attention(const CachedAttentionParams& cached) const {
    AttentionParams p = cached;
    p.q = {q, 0, p.y.token_stride};
    p.k.batch_stride = p.v.batch_stride = p.y.batch_stride = 0;
    p.most_queries = p.queries *= p.batch, p.most_keys = p.keys *= p.batch;
    p.batch *= 2;
    p.query_starts = {query_starts, false}, p.key_starts = {key_starts, false};
    p.key_lengths = {key_lengths, false};
    return p;
  }
};

}  // namespace ortops
