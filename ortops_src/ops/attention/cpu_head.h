// What the CPU kernels share. They take a head at a time, in blocks of queries, so that memory grows with the
// keys alone.
#pragma once

#include "core/cpu_numeric.h"
#include "ops/attention/rules.h"

namespace ortops::cpu {

constexpr int kQueriesPerBlock = 256;
// A BLAS may add up q.k in one fp32 chain, and a score's absolute error is its weight's relative one.
constexpr int kTermsPerSum = 128;

inline void check_values(const AttentionParams& p) {
  for (int index = 0; p.query_starts.data && index <= p.batch; ++index) {
    const char* fault = packing_fault(p, index);
    require_value(!fault, "the cumulative lengths ", fault, " (at entry ", index, ")");
  }
  for (int index = 0; p.key_lengths.data && index < p.batch; ++index) {
    const int64_t keys = p.key_starts.data ? p.key_starts[index + 1] - p.key_starts[index] : p.keys;
    const int64_t length = p.key_lengths[index];
    require_value(length >= 0 && length <= keys, "key_lengths[", index, "] is ", length, ", expected 0 to ",
                  keys);
  }
}

// One head of one sequence, with its keys and values in fp32.
class Head {
 public:
  Head(const AttentionParams& params, const Sequence& sequence, int head)
      : p(params), sequence_(sequence), head_(head) {
    const int kv_head = head / (p.heads / p.kv_heads);
    k = gather(p.k, sequence.first_key, sequence.keys, kv_head);
    v = gather(p.v, sequence.first_key, sequence.keys, kv_head);
    // Padding may hold NaN, which a weight of 0 would not remove.
    for (int64_t key = 0; p.mask.data && !p.mask.query_stride && sequence.queries && key < sequence.keys;
         ++key) {
      if (mask_row(0)[key * p.mask.key_stride]) continue;
      for (std::vector<float>* rows : {&k, &v}) std::fill_n(&(*rows)[key * p.head_size], p.head_size, 0);
    }
  }

  // [count, head size], of the queries from `first` on.
  std::vector<float> queries_in(const Tokens& from, int first, int count) const {
    return gather(from, sequence_.first_query + first, count, head_);
  }

  // All that any of those queries sees. It may be empty, but is never reversed.
  KeyRange keys_of(int first, int count) const {
    const int begin = sequence_.keys_of(p, first).begin;
    return {begin, std::max(sequence_.keys_of(p, first + count - 1).end, begin)};
  }

  // Writes q.k for `q` [count, head size] and a range that has keys: [count, keys].
  void multiply_keys(std::span<const float> q, KeyRange range, std::span<float> scores,
                     Context& context) const {
    const int64_t count = q.size() / p.head_size, keys = range.end - range.begin;
    const float* seen = &k[int64_t{range.begin} * p.head_size];
    if (p.head_size <= kTermsPerSum)
      return context.gemm({q.data(), seen, scores.data(), count, keys, p.head_size, false, true});
    std::vector<float> part(scores.size());
    for (int first = 0; first < p.head_size; first += kTermsPerSum) {
      const int terms = std::min(kTermsPerSum, p.head_size - first);
      context.gemm({columns(q.data() + first, count, terms).data(), columns(seen + first, keys, terms).data(),
                    first ? part.data() : scores.data(), count, keys, terms, false, true});
      if (first) std::ranges::transform(part, scores, scores.begin(), std::plus<>());
    }
  }

  void scale_scores(std::span<float> row) const {
    for (float& qk : row) qk = p.softcap ? capped_score(p, qk) : qk * p.scale;
  }

  // `row` has a query's scaled dot products with the keys from `begin` on.
  void add_biases_and_mask(int query, int begin, std::span<float> row) const {
    const int count = row.size();
    if (p.bias.data) {
      dispatch_float(p.bias_dtype, [&]<typename T>() {
        const T* bias = static_cast<const T*>(p.bias.data) + p.bias.offset(sequence_.index, head_, query);
        for (int i = 0; i < count; ++i) row[i] += p.bias_scale * bias[(begin + i) * p.bias.key_stride];
      });
    }
    for (int i = 0; p.alibi_slopes && i < count; ++i)
      row[i] -= p.alibi_slopes[head_] * std::abs(query + sequence_.row_offset - begin - i);

    const KeyRange range = sequence_.keys_of(p, query);
    const uint8_t* mask = p.mask.data ? mask_row(query) : nullptr;
    for (int key = begin; key < begin + count; ++key) {
      if (key < range.begin || key >= range.end || (mask && !mask[key * p.mask.key_stride]))
        row[key - begin] = -INFINITY;
    }
  }

  // Calls body(index in the row, factor) for `count` keys from `begin` on. The factor is 0 or 1 / (1 - p).
  template <typename Body>
  void for_dropout(int query, int begin, int count, Body body) const {
    for (int run = begin / 32 * 32; run < begin + count; run += 32) {
      for (int pair = run; pair < run + 8; pair += 2) {
        const DropoutDraw draw(p, *p.seed, sequence_.index, head_, query, pair);
        for (int i = 0; i < 8; ++i) {
          const int index = pair + i / 2 * 8 + i % 2 - begin;
          if (index >= 0 && index < count) body(index, draw.drops(i / 2, i % 2) ? 0 : p.keep_scale);
        }
      }
    }
  }

  std::vector<float> k, v;  // [keys, head size]

 private:
  std::vector<float> gather(const Tokens& from, int first, int64_t count, int head) const {
    std::vector<float> rows(count * p.head_size);
    for (int64_t row = 0; row < count; ++row) {
      load_floats(from.data, p.dtype, offset_in(from, p, sequence_.index, first + row, head), p.head_size,
                  &rows[row * p.head_size]);
    }
    return rows;
  }

  // [count, width], from rows that are a head size apart.
  std::vector<float> columns(const float* from, int64_t count, int width) const {
    std::vector<float> rows(count * width);
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(from + row * p.head_size, width, &rows[row * width]);
    return rows;
  }

  const uint8_t* mask_row(int query) const {
    return static_cast<const uint8_t*>(p.mask.data) + p.mask.offset(sequence_.index, head_, query);
  }

  const AttentionParams& p;
  const Sequence& sequence_;
  int head_;
};

// Writes rows [count, head size] to a head's tokens from `first` on.
inline void scatter(const AttentionParams& p, std::span<const float> rows, const Tokens& to, int batch,
                    int first, int head) {
  for (size_t row = 0; row < rows.size() / p.head_size; ++row)
    store_floats(&rows[row * p.head_size], p.head_size, to.data, p.dtype,
                 offset_in(to, p, batch, first + row, head));
}

}  // namespace ortops::cpu
