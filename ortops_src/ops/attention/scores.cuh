// From a fragment of products to its weights: the options of the scores, the running softmax, and dropout.
// A fragment starts at `query` and `key`.
#pragma once

#include "core/cuda/pack.cuh"
#include "ops/attention/fragment.cuh"
#include "ops/attention/schedule.cuh"

namespace ortops::cuda {

// Plain scores are a positive scale times the product. Kernels for them leave out all else but the masks.
inline bool has_plain_scores(const AttentionParams& p) {
  return p.scale > 0 && !p.softcap && !p.bias.data && !p.alibi_slopes && !p.seed;
}

// Places past the sequence's ends read its last query or key; they are masked or dropped later.
template <typename B, int kKeys>
__device__ __forceinline__ void add_bias(const AttentionParams& p, const QueryTile& tile, int query, int key,
                                         Fragment<kKeys>& scores) {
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
__device__ __forceinline__ void scale_products(const AttentionParams& p, Fragment<kCols>& products) {
  if (p.softcap) {
    products.for_all([&](float& product, int, int, int) { product = capped_score(p, product); });
  } else {
    products.for_all([&](float& product, int, int, int) { product *= p.scale; });
  }
}

// The bias and ALiBi. T is the dtype of q.
template <typename T, int kKeys>
__device__ __forceinline__ void add_biases(const AttentionParams& p, const QueryTile& tile, int query,
                                           int key, Fragment<kKeys>& scores) {
  if (p.bias.data) {
    std::is_same_v<T, float> || p.bias_dtype == DType::kFloat32 ? add_bias<float>(p, tile, query, key, scores)
                                                                : add_bias<T>(p, tile, query, key, scores);
  }
  if (p.alibi_slopes) {
    const float slope = __ldg(p.alibi_slopes + tile.head);
    unrolled<2>([&](int half) {
      const float distance = query + fragment_row(half) + tile.sequence.row_offset - key - fragment_col();
      scores.for_row(half, [&](float& score, int eight, int odd) {
        score -= slope * fabsf(distance - (8 * eight + odd));
      });
    });
  }
}

// The softmax so far of a thread's two rows: a level near their maximum, and the sum of weights against it.
// With kPlain it takes bare products, and counts in powers of 2: a weight is then one FMA and one exp2. Other
// scores are subtracted before they are multiplied, as a bias may be as low as a float gets.
template <bool kPlain>
class RunningSoftmax {
 public:
  // Raises a level to the scores' maximum, if that is far above it. rescale() must then follow.
  template <int kKeys>
  __device__ __forceinline__ bool raise(const AttentionParams& p, Fragment<kKeys>& scores) {
    constexpr float kSlack = 4;  // weights stay below e^4, and most tiles need no rescaling
    bool rose = false;
    unrolled<2>([&](int half) {
      float largest = -INFINITY;
      scores.for_row(half, [&](float score, int, int) { largest = fmaxf(largest, score); });
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
      if (kPlain) largest = __fmul_ru(largest, p.scale * kLog2E);  // up, so that huge ones cannot overflow
      earlier_[half] = level_[half];
      if (largest - kSlack > level_[half]) level_[half] = largest, rose = true;
    });
    return rose;
  }

  // Brings the sums to the new levels.
  template <int kDim>
  __device__ __forceinline__ void rescale(Fragment<kDim>& result) {
    unrolled<2>([&](int half) {
      const float shrink = fast_exp2((earlier_[half] - softmax_shift(level_[half])) * (kPlain ? 1 : kLog2E));
      sum_[half] *= shrink;
      result.for_row(half, [&](float& value, int, int) { value *= shrink; });
    });
  }

  // Turns scores into weights.
  template <int kKeys>
  __device__ __forceinline__ void weigh(const AttentionParams& p, Fragment<kKeys>& scores) {
    unrolled<2>([&](int half) {
      const float shift = softmax_shift(level_[half]);
      scores.for_row(half, [&](float& score, int, int) {
        score = fast_exp2(kPlain ? fmaf(score, p.scale * kLog2E, -shift) : (score - shift) * kLog2E);
        sum_[half] += score;
      });
    });
  }

  // After the last tile: divides the result by the sum, and writes the log-sum-exp.
  template <int kDim>
  __device__ __forceinline__ void finish(const AttentionParams& p, const QueryTile& tile, int query,
                                         Fragment<kDim>& result) {
    unrolled<2>([&](int half) {
      float sum = tile.faulty ? NAN : sum_[half];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      const float factor = softmax_factor(sum) * p.keep_scale;
      result.for_row(half, [&](float& value, int, int) { value *= factor; });

      const int mine = query + fragment_row(half);
      if (p.lse && fragment_col() == 0 && mine < tile.sequence.queries)
        p.lse[row_index(p, tile.sequence, tile.head) + mine] =
            level_[half] * (kPlain ? 1 / kLog2E : 1) + logf(sum);
    });
  }

 private:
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
