// What attention's options mean, for every kernel on both devices.
#pragma once

#include "core/philox.h"
#include "ops/attention/attention.h"

namespace ortops {

struct KeyRange {
  int begin, end;
};
using QueryRange = KeyRange;

// One entry of the batch.
struct Sequence {
  int index;
  int first_query, first_key;  // among all tokens, for a packed sequence
  int queries, keys;           // keys ends at key_lengths
  int row_offset;              // the position of query 0

  // What `causal`, `window` and `key_lengths` leave to a query. Both ends ascend with the query. A range
  // without keys may be reversed.
  ORTOPS_ANY_DEVICE KeyRange keys_of(const AttentionParams& p, int query) const {
    const int after = query + row_offset + 1, end = after + p.lookahead;
    return {p.window && after > p.window ? after - p.window : 0, end < keys ? end : keys};
  }

  // The same the other way round, for one of `keys`.
  ORTOPS_ANY_DEVICE QueryRange queries_of(const AttentionParams& p, int key) const {
    const int level = key - row_offset, begin = level - p.lookahead;  // `level` has the key's position
    return {begin > 0 ? begin : 0, p.window && level + p.window < queries ? level + p.window : queries};
  }
};

// Why the bounds of this packed sequence cannot be used, or null.
ORTOPS_ANY_DEVICE const char* packing_fault(const AttentionParams& p, int index) {
  const int64_t first_query = p.query_starts[index], first_key = p.key_starts[index];
  if (index == 0 && (first_query || first_key)) return "do not start at 0";
  if (index == p.batch)
    return first_query > p.queries || first_key > p.keys ? "end past the last token" : nullptr;
  const int64_t query_end = p.query_starts[index + 1], key_end = p.key_starts[index + 1];
  if (first_query < 0 || first_key < 0 || query_end < first_query || key_end < first_key)
    return "do not ascend";
  if (query_end > p.queries || key_end > p.keys) return "end past the last token";
  const bool covered = query_end - first_query <= p.most_queries && key_end - first_key <= p.most_keys;
  return covered ? nullptr : "hold a sequence that is longer than the mask or the bias";
}

// Tokens after the last packed sequence form one more, with the index p.batch and no keys.
// Key lengths are clamped.
ORTOPS_ANY_DEVICE Sequence sequence_at(const AttentionParams& p, int index) {
  Sequence sequence{index, 0, 0, p.queries, p.keys, 0};
  if (p.query_starts.data) {
    sequence.first_query = p.query_starts[index];
    if (index == p.batch) return {index, sequence.first_query, 0, p.queries - sequence.first_query, 0, 0};
    sequence.first_key = p.key_starts[index];
    sequence.queries = p.query_starts[index + 1] - sequence.first_query;
    sequence.keys = p.key_starts[index + 1] - sequence.first_key;
  }
  sequence.row_offset = p.has_row_offset ? p.row_offset : sequence.keys - sequence.queries;
  if (p.key_lengths.data) {
    const int64_t length = p.key_lengths[index];
    if (length < sequence.keys) sequence.keys = length < 0 ? 0 : length;
  }
  return sequence;
}

// The same sequences with their keys in the place of their queries: all keys, as each gets a gradient.
inline AttentionParams mirrored(AttentionParams p) {
  std::swap(p.queries, p.keys);
  std::swap(p.query_starts, p.key_starts);
  std::swap(p.most_queries, p.most_keys);
  p.heads = p.kv_heads;
  return p;
}

ORTOPS_ANY_DEVICE bool is_packed(const AttentionParams& p) { return p.query_starts.data || p.listed; }

// The size of the tensors' batch axis. Packed sequences share one entry.
ORTOPS_ANY_DEVICE int64_t stored_batch(const AttentionParams& p) { return is_packed(p) ? 1 : p.batch; }

// Where a tile of keys lies, counted from the sequence's first_key. A wrong block reads as block 0.
ORTOPS_ANY_DEVICE int stored_key(const AttentionParams& p, const Sequence& sequence, int key) {
  if (!p.paging.table) return key;
  const int place = p.paging.place_of(sequence.index, key);
  return place < 0 ? 0 : place;
}

// Of a head's first element at a token.
ORTOPS_ANY_DEVICE int64_t offset_in(const Tokens& tokens, const AttentionParams& p, int batch, int token,
                                    int head) {
  return batch * tokens.batch_stride + token * tokens.token_stride + head * p.head_size;
}

// Of a head's first query, in a tensor that is laid out as the log-sum-exp is.
ORTOPS_ANY_DEVICE int64_t row_index(const AttentionParams& p, const Sequence& sequence, int head) {
  const int64_t batch = p.query_starts.data ? 0 : sequence.index;
  return (batch * p.heads + head) * p.queries + sequence.first_query;
}

// A bias near a float's lowest, on all of a row, leaves no bits of the log-sum-exp for the sum. The backward
// pass then adds up the row's weights again.
ORTOPS_ANY_DEVICE bool has_lost_its_sum(float lse) { return fabsf(lse) > 256 && lse != -INFINITY; }

ORTOPS_ANY_DEVICE float capped_score(const AttentionParams& p, float qk) {
  return p.softcap * tanhf(qk * (p.scale / p.softcap));
}

// The softcap's derivative, from its result.
ORTOPS_ANY_DEVICE float cap_slope(const AttentionParams& p, float capped) {
  const float share = capped / p.softcap;
  return 1 - share * share;
}

// One Philox call decides eight weights, with 16 bits each: those that one thread holds of a tensor core's
// result. Of 32 adjacent keys, the pair 2 * lane and 2 * lane + 1 of each eight takes a word of call `lane`.
class DropoutDraw {
 public:
  ORTOPS_ANY_DEVICE DropoutDraw(const AttentionParams& p, const PhiloxKeys& keys, int batch, int head,
                                int query, int key)
      : random_(philox(keys, {{static_cast<uint32_t>(key / 32 * 4 + key % 8 / 2),
                               static_cast<uint32_t>(query), head + p.head_offset, batch + p.batch_offset}})),
        threshold_(p.drop_threshold) {}

  // `eight` is key % 32 / 8, and `odd` is key % 2.
  ORTOPS_ANY_DEVICE bool drops(int eight, int odd) const {
    return (random_.words[eight] >> 16 * odd & 0xffff) < threshold_;
  }

  // The third and the fourth eight become the first two.
  ORTOPS_ANY_DEVICE void skip_sixteen() {
    random_.words[0] = random_.words[2], random_.words[1] = random_.words[3];
  }

 private:
  Words4 random_;
  uint32_t threshold_;
};

}  // namespace ortops
