// From a fragment of q.k to its weights: the options of the scores, the online softmax, and dropout.
// A fragment starts at `query` and `key`.
#pragma once

#include "core/cuda/fragment.cuh"
#include "core/cuda/pack.cuh"
#include "ops/attention/schedule.cuh"

namespace ortops::cuda {

// Plain scores are a positive scale times q.k. Most kernels for them leave out all else but the masks.
inline bool has_plain_scores_before_dropout(const AttentionParams& p) {
  return p.scale > 0 && !p.softcap && !p.bias.data && !p.alibi_slopes;
}

inline bool has_plain_scores(const AttentionParams& p) {
  return has_plain_scores_before_dropout(p) && !p.seed;
}

// Places past the sequence's ends read its last query or key; they are masked or dropped later.
template <typename B, int kKeys>
__device__ __forceinline__ void add_bias_of_type(const AttentionParams& p, const QueryTile& tile, int query,
                                                 int key, Fragment<kKeys>& scores) {
  const Sequence& sequence = tile.sequence;
  const B* rows[2];
  unrolled<2>([&](int half) {
    const int mine = min(query + fragment_row(half), sequence.queries - 1);
    rows[half] = static_cast<const B*>(p.bias.data) + p.bias.offset(sequence.index, tile.head, mine);
  });
  const bool in_pairs =
      p.bias.keys % 2 == 0 && reinterpret_cast<uintptr_t>(p.bias.data) % (2 * sizeof(B)) == 0;
  const int first = key + fragment_col();
  if (in_pairs && key + kKeys <= p.bias.keys) {
    unrolled<2>([&](int half) {
      unrolled<kKeys / 8>([&](int eight) {
        const Floats pair = to_floats(load<2>(rows[half] + first + 8 * eight));
        unrolled<2>([&](int odd) { scores.at(half, eight, odd) += p.bias_scale * pair[odd]; });
      });
    });
  } else {
    unrolled<2>([&](int half) {
      scores.for_row(half, [&](float& score, int eight, int odd) {
        score += p.bias_scale * static_cast<float>(rows[half][min(first + 8 * eight + odd, p.bias.keys - 1)]);
      });
    });
  }
}

template <int kCols>
__device__ __forceinline__ void scale_scores(const AttentionParams& p, Fragment<kCols>& scores) {
  if (p.softcap) {
    scores.for_all([&](float& qk, int, int, int) { qk = capped_score(p, qk); });
  } else {
    scores.for_all([&](float& qk, int, int, int) { qk *= p.scale; });
  }
}

template <int kKeys>
__device__ __forceinline__ void add_alibi(const QueryTile& tile, float slope, int query, int key,
                                          Fragment<kKeys>& scores) {
  // The lower row's distances are the upper row's, eight columns on.
  const float distance = query + fragment_row(0) + tile.sequence.row_offset - key - fragment_col();
  scores.for_all([&](float& score, int half, int eight, int odd) {
    score -= slope * fabsf(distance - (8 * (eight - half) + odd));
  });
}

// T is the dtype of q.
template <typename T, int kKeys>
__device__ __forceinline__ void add_bias(const AttentionParams& p, const QueryTile& tile, int query, int key,
                                         Fragment<kKeys>& scores) {
  std::is_same_v<T, float> || p.bias_dtype == DType::kFloat32
      ? add_bias_of_type<float>(p, tile, query, key, scores)
      : add_bias_of_type<T>(p, tile, query, key, scores);
}

// The bias and ALiBi.
template <typename T, int kKeys>
__device__ __forceinline__ void add_biases(const AttentionParams& p, const QueryTile& tile, int query,
                                           int key, Fragment<kKeys>& scores) {
  if (p.bias.data) add_bias<T>(p, tile, query, key, scores);
  if (p.alibi_slopes) add_alibi(tile, __ldg(p.alibi_slopes + tile.head), query, key, scores);
}

// The online softmax of a thread's two rows: a level near their maximum, and the sum of weights against it.
// With kPlain it takes unscaled q.k, and counts in powers of 2: a weight is then one FMA and one exp2. Other
// scores are subtracted before they are multiplied, as a bias may be as low as a float gets.
template <bool kPlain>
class OnlineSoftmax {
 public:
  // False only if raise() would change nothing for this thread. It takes half the instructions and no
  // shuffle: positive floats order as their bits do, and Hopper compares three integers at once.
  template <int kKeys>
  __device__ __forceinline__ bool may_rise(const AttentionParams& p, Fragment<kKeys>& scores) const {
    bool may = false;
    unrolled<2>([&](int half) {
      int pair[2] = {};
      unrolled<kKeys / 8>([&](int eight) {
        pair[eight % 2] = __vimax3_s32(pair[eight % 2], __float_as_int(scores.at(half, eight, 0)),
                                       __float_as_int(scores.at(half, eight, 1)));
      });
      may |= is_far_above(as_level(p, __int_as_float(max(pair[0], pair[1]))), half);
    });
    return may;
  }

  // Whether may_rise() is true for any scores, as it counts negative ones as 0.
  __device__ __forceinline__ bool is_low() const { return is_far_above(0, 0) | is_far_above(0, 1); }

  // Raises a level to the scores' maximum, if that is far above it. rescale() must then follow.
  template <int kKeys>
  __device__ __forceinline__ bool raise(const AttentionParams& p, Fragment<kKeys>& scores) {
    bool rose = false;
    unrolled<2>([&](int half) {
      float pair[2] = {scores.at(half, 0, 0), scores.at(half, 0, 1)};  // two chains are shorter than one
      scores.for_row(half, [&](float score, int eight, int odd) {
        if (eight) pair[odd] = fmaxf(pair[odd], score);
      });
      float largest = fmaxf(pair[0], pair[1]);
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = as_level(p, fmaxf(largest, __shfl_xor_sync(~0u, largest, 2)));
      earlier_[half] = level_[half];
      if (is_far_above(largest, half)) level_[half] = largest, rose = true;
    });
    return rose;
  }

  // Brings a row's sum to its new level, and gives the factor that its result needs too.
  __device__ __forceinline__ float shrink(int half) {
    const float factor = fast_exp2((earlier_[half] - softmax_shift(level_[half])) * (kPlain ? 1 : kLog2E));
    sum_[half] *= factor;
    return factor;
  }

  template <int kDim>
  __device__ __forceinline__ void rescale(Fragment<kDim>& result) {
    unrolled<2>([&](int half) {
      const float factor = shrink(half);
      result.for_row(half, [&](float& value, int, int) { value *= factor; });
    });
  }

  // What a row's scores count from.
  __device__ __forceinline__ float shift(int half) const { return softmax_shift(level_[half]); }

  // Turns a row's scores into weights, and gives the thread's sum so far.
  template <int kKeys>
  __device__ __forceinline__ float weigh(const AttentionParams& p, int half, float shift,
                                         Fragment<kKeys>& scores) {
    scores.for_row(half, [&](float& score, int, int) {
      score = fast_exp2(kPlain ? fmaf(score, p.scale * kLog2E, -shift) : (score - shift) * kLog2E);
      sum_[half] += score;
    });
    return sum_[half];
  }

  template <int kKeys>
  __device__ __forceinline__ void weigh(const AttentionParams& p, Fragment<kKeys>& scores) {
    unrolled<2>([&](int half) { weigh(p, half, shift(half), scores); });
  }

  // After the last tile: divides the result by the sum, and writes the log-sum-exp.
  template <int kDim>
  __device__ __forceinline__ void finish(const AttentionParams& p, const QueryTile& tile, int query,
                                         Fragment<kDim>& result) {
    unrolled<2>([&](int half) {
      float& sum = sum_[half];
      if (tile.faulty) sum = NAN;
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      const float kept = p.sinks ? add_sink(p.sinks[tile.head], half) * p.keep_scale : p.keep_scale;
      const float factor = sum == 0 ? 0 : reciprocal(sum) * kept;
      result.for_row(half, [&](float& value, int, int) { value *= factor; });
    });
    if (!p.lse) return;
    unrolled<2>([&](int half) {
      const int mine = query + fragment_row(half);
      if (fragment_col() == 0 && mine < tile.sequence.queries)
        p.lse[row_index(p, tile.sequence, tile.head) + mine] =
            level_[half] * (kPlain ? 1 / kLog2E : 1) + logf(sum_[half]);
    });
  }

 private:
  // To a row's whole sum. Gives the factor that takes its result to the new level.
  __device__ __forceinline__ float add_sink(float sink, int half) {
    constexpr float kToLog2 = kPlain ? 1 : kLog2E;
    const float own = kPlain ? sink * kLog2E : sink, before = level_[half];
    level_[half] = fmaxf(before, own);
    const float shift = softmax_shift(level_[half]), kept = fast_exp2((before - shift) * kToLog2);
    sum_[half] = fmaf(sum_[half], kept, fast_exp2((own - shift) * kToLog2));
    return kept;
  }

  // Rounded up, so that huge scores cannot overflow.
  static __device__ __forceinline__ float as_level(const AttentionParams& p, float score) {
    return kPlain ? __fmul_ru(score, p.scale * kLog2E) : score;
  }

  __device__ __forceinline__ bool is_far_above(float level, int half) const {
    constexpr float kSlack = 4;  // weights stay below e^4, and most tiles need no rescaling
    return level - kSlack > level_[half];
  }

  float level_[2] = {-INFINITY, -INFINITY}, earlier_[2];
  float sum_[2] = {};  // of this thread's columns only
};

// The weights that stay are scaled up at the end, with the result.
template <int kKeys>
__device__ __forceinline__ void apply_dropout(const AttentionParams& p, const QueryTile& tile, int query,
                                              int key, Fragment<kKeys>& weights) {
  const int64_t seed = __ldg(p.seed);
  unrolled<2>([&](int half) {
    unrolled<kKeys / 32>([&](int word) {
      const DropoutDraw draw(p, seed, tile.sequence.index, tile.head, query + fragment_row(half),
                             key + 32 * word + fragment_col());
      unrolled<8>([&](int i) {
        if (draw.drops(i / 2, i % 2)) weights.at(half, 4 * word + i / 2, i % 2) = 0;
      });
    });
  });
}

}  // namespace ortops::cuda
