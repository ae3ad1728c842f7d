// The scores' options for fragments that are transposed: their rows are keys, and their columns queries.
// A fragment starts at `key` and `query`.
#pragma once

#include "ops/attention/grad_work.cuh"

namespace ortops::cuda {

// Walks over the tiles of kQueries queries of one head that see some of a block's kKeys keys.
// All lanes of a warp call it together.
template <int kKeys, int kQueries>
class QueryWalk {
 public:
  __device__ QueryWalk(const GradWork& work, const Sequence& sequence, int head, int first_key)
      : p(work), sequence_(sequence), head_(head), first_key_(first_key) {
    const int last_key = min(first_key + kKeys, sequence.keys) - 1;
    if (last_key < first_key) return;
    const QueryRange first = sequence.queries_of(p, first_key), last = sequence.queries_of(p, last_key);
    if (first.begin < last.end) some = {first.begin / kQueries * kQueries, last.end};
    if (p.tile_mask.rows.data || last_key < first_key + kKeys - 1) return;
    every_ = {last.begin, first.end};
  }

  // These give a tile's first query, or at least some.end.
  __device__ __forceinline__ int first() {
    if (p.mask.data && !p.tile_mask.rows.data && some.begin < some.end) {  // one verdict for all queries
      const int seen = keys_seen_by(0);
      if (seen == 0) return some.end;
      if (seen < kKeys) every_ = {};
    }
    return from(some.begin);
  }
  __device__ __forceinline__ int after(int query) const { return from(query + kQueries); }

  // Most tiles need no masking.
  __device__ __forceinline__ bool all_count(int query) const {
    return (every_.begin <= query) & (query + kQueries <= every_.end);
  }

  QueryRange some{};

 private:
  __device__ __forceinline__ int from(int query) const {
    while (p.tile_mask.rows.data && query < some.end && !keys_seen_by(query)) query += kQueries;
    return query;
  }

  __device__ int keys_seen_by(int query) const {
    const Broadcast& any = p.tile_mask.any;
    const uint8_t* row =
        static_cast<const uint8_t*>(any.data) + any.offset(sequence_.index, head_, query / p.tile_queries);
    int count = 0;
    unrolled<(kKeys + 31) / 32>([&](int word) {
      const int key = first_key_ + 32 * word + threadIdx.x % 32;
      count += __popc(__ballot_sync(~0u, key < first_key_ + kKeys && __ldg(row + min(key, any.keys - 1))));
    });
    return count;
  }

  const GradWork& p;
  const Sequence& sequence_;
  int head_, first_key_;
  QueryRange every_{};  // these see all of the keys
};

// The RowFacts of a fragment's columns, from [fact][pitch] in shared memory.
struct ColumnFacts {
  const float* first;
  int pitch;

  __device__ __forceinline__ float operator()(RowFact which, int eight, int odd) const {
    const float2 pair = reinterpret_cast<const float2*>(first + which * pitch)[4 * eight + threadIdx.x % 4];
    return odd ? pair.y : pair.x;
  }
};

template <int kQueries>
struct ByKey {
  using Scores = Fragment<kQueries>;
  const GradWork& p;
  const Sequence& sequence;
  int head, key, query;

  // Places past the sequence's ends stand for its last query or key; they are masked later.
  __device__ int query_at(int eight, int odd) const {
    return min(query + fragment_col() + 8 * eight + odd, sequence.queries - 1);
  }
  __device__ int key_at(int half) const { return min(key + fragment_row(half), sequence.keys - 1); }

  template <typename B>
  __device__ __forceinline__ void add_bias(Scores& scores) const {
    const B* plane = static_cast<const B*>(p.bias.data) + p.bias.offset(sequence.index, head, 0);
    scores.for_all([&](float& score, int half, int eight, int odd) {
      const B* column = plane + key_at(half) * p.bias.key_stride;
      score += p.bias_scale *
               static_cast<float>(__ldg(column + int64_t{query_at(eight, odd)} * int(p.bias.query_stride)));
    });
  }

  // The bias and ALiBi. T is the dtype of q.
  template <typename T>
  __device__ __forceinline__ void add_biases(Scores& scores) const {
    if (p.bias.data)
      std::is_same_v<T, float> || p.bias_dtype == DType::kFloat32 ? add_bias<float>(scores)
                                                                  : add_bias<T>(scores);
    if (p.alibi_slopes) {
      const float slope = __ldg(p.alibi_slopes + head);
      const float distance = query + fragment_col() + sequence.row_offset - key - fragment_row(0);
      scores.for_all([&](float& score, int half, int eight, int odd) {
        score -= slope * fabsf(distance + (8 * (eight - half) + odd));
      });
    }
  }

  // Sets what does not count to 0, also where it is NaN.
  template <typename... Others>
  __device__ __forceinline__ void apply_masks(Scores& weights, Others&... others) const {
    const Broadcast &any = p.tile_mask.any, &rows = p.tile_mask.rows;
    Bits<kQueries> counts[2];
    unrolled<2>([&](int half) {
      bool seen = key + fragment_row(half) < sequence.keys;
      if (any.data && !rows.data)
        seen &= __ldg(static_cast<const uint8_t*>(any.data) + any.offset(sequence.index, head, 0) +
                      key_at(half) * any.key_stride) != 0;
      const QueryRange range = seen ? sequence.queries_of(p, key_at(half)) : QueryRange{};
      unrolled<counts[0].kWords>([&](int i) {
        const int first = query + 32 * i;
        counts[half].words[i] =
            (low_bits(range.end - first) & ~low_bits(range.begin - first)) >> fragment_col();
      });
    });
    if (rows.data) {  // both of a thread's keys are in one word
      const uint32_t* words = static_cast<const uint32_t*>(rows.data) + rows.offset(sequence.index, head, 0) +
                              min(key >> 5, rows.keys - 1);
      weights.for_row(0, [&](float, int eight, int odd) {
        const uint32_t bits =
            __ldg(words + int64_t{query_at(eight, odd)} * rows.keys) >> (key % 32 + fragment_row(0));
        unrolled<2>([&](int half) {
          counts[half].words[eight / 4] &= ~((~bits >> 8 * half & 1) << (eight % 4 * 8 + odd));
        });
      });
    }
    weights.for_all([&](float& weight, int half, int eight, int odd) {
      if (!(counts[half].words[eight / 4] & 1u << (eight % 4 * 8 + odd)))
        weight = 0, ((others.at(half, eight, odd) = 0), ...);
    });
  }

  // The forward pass's pattern. A draw serves one query, and the keys of this thread and of the one in the
  // next row. So each of the two draws for one query of a pair, and they exchange their verdicts.
  class Dropped {
   public:
    __device__ __forceinline__ explicit Dropped(const ByKey& at) {
      static_assert(kQueries <= 64, "four verdicts for each eight queries fill a word");
      if (!at.p.seed) return;
      const int64_t seed = __ldg(at.p.seed);
      const int parity = fragment_row(0) % 2;
      uint32_t mine = 0;
      unrolled<kQueries / 8>([&](int eight) {
        const DropoutDraw draw(at.p, seed, at.sequence.index, at.head,
                               at.query + fragment_col() + 8 * eight + parity, at.key + fragment_row(0));
        unrolled<4>([&](int i) {
          const bool drops = at.key & 16 ? draw.drops(2 + i / 2, i % 2) : draw.drops(i / 2, i % 2);
          mine |= uint32_t{drops} << (4 * eight + i);
        });
      });
      const uint32_t other = __shfl_xor_sync(~0u, mine, 4);
      words_[0] = (parity ? other : mine) >> parity, words_[1] = (parity ? mine : other) >> parity;
    }

    __device__ __forceinline__ bool at(int half, int eight, int odd) const {
      return words_[odd] >> (4 * eight + 2 * half) & 1;
    }

   private:
    uint32_t words_[2] = {};
  };

  // For any options: turns q.k into the weights that dropout keeps, and dy.v into the gradient of q.k. Both
  // lack a factor, keep_scale and scale.
  template <typename T>
  __device__ __forceinline__ void differentiate(const Dropped& dropped, const ColumnFacts& fact,
                                                Scores& weights, Scores& gradients) const {
    scale_scores(p, weights);
    gradients.for_all([&](float& gradient, int half, int eight, int odd) {
      gradient = (dropped.at(half, eight, odd) ? 0 : gradient * p.keep_scale) - fact(kMean, eight, odd);
    });
    if (p.softcap) {
      gradients.for_all([&](float& gradient, int half, int eight, int odd) {
        gradient *= cap_slope(p, weights.at(half, eight, odd));
      });
    }
    add_biases<T>(weights);
    weights.for_all([&](float& weight, int half, int eight, int odd) {
      weight = weight_of<false>(p, weight, fact(kShift, eight, odd), fact(kExcess, eight, odd));
      gradients.at(half, eight, odd) *= weight;
      if (dropped.at(half, eight, odd)) weight = 0;
    });
  }
};

}  // namespace ortops::cuda
