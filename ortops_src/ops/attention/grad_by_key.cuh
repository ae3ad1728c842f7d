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

  // T is the dtype of q.
  template <typename T>
  __device__ __forceinline__ void add_bias(Scores& scores) const {
    const auto add = [&](const auto* data) {
      const auto* plane = data + p.bias.offset(sequence.index, head, 0);
      scores.for_all([&](float& score, int half, int eight, int odd) {
        const auto* column = plane + key_at(half) * p.bias.key_stride;
        score += p.bias_scale *
                 static_cast<float>(__ldg(column + int64_t{query_at(eight, odd)} * int(p.bias.query_stride)));
      });
    };
    if (!p.bias.data) return;
    std::is_same_v<T, float> || p.bias_dtype == DType::kFloat32 ? add(static_cast<const float*>(p.bias.data))
                                                                : add(static_cast<const T*>(p.bias.data));
  }

  __device__ __forceinline__ void add_alibi(Scores& scores) const {
    if (!p.alibi_slopes) return;
    const float slope = __ldg(p.alibi_slopes + head);
    const float distance = query + fragment_col() + sequence.row_offset - key - fragment_row(0);
    scores.for_all([&](float& score, int half, int eight, int odd) {
      score -= slope * fabsf(distance + (8 * (eight - half) + odd));
    });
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
    Dropped() = default;

    __device__ __forceinline__ Dropped(const ByKey& at, const PhiloxKeys& keys) {
      static_assert(kQueries <= 64, "four verdicts for each eight queries fill a word");
      const int parity = fragment_row(0) % 2;
      uint32_t mine = 0;
      unrolled<kQueries / 8>([&](int eight) {
        DropoutDraw draw(at.p, keys, at.sequence.index, at.head,
                         at.query + fragment_col() + 8 * eight + parity, at.key + fragment_row(0));
        if (at.key & 16) draw.skip_sixteen();
        unrolled<4>([&](int i) {
          if (draw.drops(i / 2, i % 2)) mine |= bit_of(i / 2, eight, i % 2);
        });
      });
      const uint32_t of_my_keys = 0x55555555u << parity, other = __shfl_xor_sync(~0u, mine, 4) & of_my_keys;
      bits_ = (mine & of_my_keys) | (parity ? other >> 1 : other << 1);
    }

    __device__ __forceinline__ bool at(int half, int eight, int odd) const {
      return bits_ & bit_of(half, eight, odd);
    }

   private:
    static __device__ __forceinline__ uint32_t bit_of(int half, int eight, int odd) {
      return 1u << (16 * half + 2 * eight + odd);
    }

    uint32_t bits_ = 0;
  };
};

}  // namespace ortops::cuda
