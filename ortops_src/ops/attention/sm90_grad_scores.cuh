// The Hopper backward kernel's arithmetic between its GEMMs, on a fragment with a row for each key. It takes
// two passes, so that dv can start before dy.v is known. Hidden keys, values and queries are zeros by then.
#pragma once

#include "ops/attention/grad_by_key.cuh"

namespace ortops::cuda::sm90 {

// Dropout goes with each.
enum class GradOptions {
  kPlain,      // a positive scale
  kBiasPairs,  // any scale, and a bias that suits BiasPairs
  kAny,
};

// A fragment's bias, which is read as pairs of keys, and transposed.
template <typename T, int kQueries>
class BiasPairs {
 public:
  static bool suits(const AttentionParams& p) {
    const bool in_pairs = p.bias.keys % 2 == 0 && reinterpret_cast<uintptr_t>(p.bias.data) % 4 == 0;
    return p.bias.data && p.bias_dtype == p.dtype && in_pairs;
  }

  __device__ __forceinline__ void start(const ByKey<kQueries>& at) {
    const Broadcast& bias = at.p.bias;
    const int query = at.query + fragment_row(0), key = at.key + fragment_col();
    const T* row = static_cast<const T*>(bias.data) + bias.offset(at.sequence.index, at.head, query) + key;
    const int queries = at.sequence.queries - query;
    unrolled<kQueries / 8>([&](int eight) {
      unrolled<2>([&](int half) {
        const bool inside = 8 * eight < queries && key + 8 * half < bias.keys;
        words_[eight][half] = inside ? __ldg(reinterpret_cast<const uint32_t*>(row + 8 * half)) : 0;
      });
      row += 8 * bias.query_stride;
    });
  }

  // Calls visit(score, bias).
  template <typename Visit>
  __device__ __forceinline__ void for_all(Fragment<kQueries>& scores, Visit visit) const {
    unrolled<kQueries / 4>([&](int i) {
      Pack<T, 2> pair;
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair.words[0]) : "r"(words_[i / 2][i % 2]));
      const Floats bias = to_floats(pair);
      unrolled<2>([&](int odd) { visit(scores.at(i % 2, i / 2, odd), bias[odd]); });
    });
  }

 private:
  uint32_t words_[kQueries / 8][2];
};

template <typename T, int kQueries, GradOptions kOptions>
class GradScores {
  static constexpr bool kPlain = kOptions == GradOptions::kPlain, kAny = kOptions == GradOptions::kAny;
  using Place = ByKey<kQueries>;
  using Scores = Fragment<kQueries>;

 public:
  using Squares = Square<T>[kQueries / 16];

  // `keys` are in shared memory, or the compiler would work them out again for each draw.
  __device__ explicit GradScores(const PhiloxKeys& keys) : keys_(keys) {}

  __device__ __forceinline__ void start_bias(const Place& at) {
    if (kOptions == GradOptions::kBiasPairs) bias_.start(at);
  }

  // From q.k: the weights that dropout keeps, without keep_scale. `scores` becomes the factors for the next
  // pass.
  __device__ __forceinline__ void weigh(const Place& at, const ColumnFacts& fact, bool masked, Scores& scores,
                                        Squares& weights) {
    const GradWork& p = at.p;
    Scores capped;
    if constexpr (kAny) {
      scale_scores(p, scores);
      if (p.softcap) capped = scores;
      at.template add_bias<T>(scores);
      at.add_alibi(scores);
    } else if constexpr (!kPlain) {
      bias_.for_all(scores,
                    [&](float& score, float bias) { score = fmaf(score, p.scale, bias * p.bias_scale); });
    }
    scores.for_all([&](float& score, int, int eight, int odd) {
      score = weight_of<kPlain>(p, score, fact(kShift, eight, odd), kPlain ? 0 : fact(kExcess, eight, odd));
    });
    if (masked) at.apply_masks(scores);
    if (p.seed) {
      dropped_ = {at, PhiloxKeys(keys_)};
      Scores kept = scores;
      kept.for_all([&](float& weight, int half, int eight, int odd) {
        if (dropped_.at(half, eight, odd)) weight = 0;
      });
      round(kept, weights);
    } else {
      round(scores, weights);
    }
    if (kAny && p.softcap)
      scores.for_all([&](float& factor, int half, int eight, int odd) {
        factor *= cap_slope(p, capped.at(half, eight, odd));
      });
  }

  // What dy.v is added to, which saves a pass unless there is dropout.
  static __device__ __forceinline__ void start_products(const GradWork& p, const ColumnFacts& fact,
                                                        Scores& products) {
    if (p.seed) {
      products = {};
    } else {
      products.for_all([&](float& product, int, int eight, int odd) { product = fact(kMean, eight, odd); });
    }
  }

  // Turns that sum into the gradients of q.k, without the scale.
  __device__ __forceinline__ void differentiate(const GradWork& p, const ColumnFacts& fact, Scores& factors,
                                                Scores& products) const {
    if (p.seed) {
      products.for_all([&](float& product, int half, int eight, int odd) {
        product = fmaf(dropped_.at(half, eight, odd) ? 0 : product, p.keep_scale, fact(kMean, eight, odd));
      });
    }
    products.for_all(
        [&](float& product, int half, int eight, int odd) { product *= factors.at(half, eight, odd); });
  }

  static __device__ __forceinline__ void round(Scores& scores, Squares& squares) {
    unrolled<kQueries / 16>([&](int i) { squares[i] = square_of<T>(scores, i); });
  }

 private:
  const PhiloxKeys& keys_;
  BiasPairs<T, kQueries> bias_;
  typename Place::Dropped dropped_;
};

}  // namespace ortops::cuda::sm90
