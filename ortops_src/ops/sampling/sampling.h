// SampleTokens: the best token of each row, or a draw with a temperature, top-k, top-p and min-p.
#pragma once

#include <cfloat>

#include "core/math.h"
#include "core/op.h"

namespace ortops {

// One value for all rows, or one for each.
template <typename T>
struct PerRow {
  const T* data;
  int stride;
  T fallback;  // where the input is omitted

  ORTOPS_ANY_DEVICE T operator[](int64_t row) const { return data ? data[row * stride] : fallback; }
};

struct SamplingParams {
  const void* logits;  // [rows, vocabulary]
  int32_t* tokens;     // [rows]
  int64_t rows;
  int vocabulary;
  DType dtype;
  PerRow<float> uniform, temperature, top_p, min_p;
  PerRow<int32_t> top_k;
};

// How one row is drawn. Weights are integers, so that their sums do not depend on the order of the terms.
struct Draw {
  float uniform, temperature, top_p, min_p;
  int top_k;

  ORTOPS_ANY_DEVICE Draw(const SamplingParams& p, int64_t row)
      : uniform(p.uniform[row]),
        temperature(p.temperature[row]),
        top_p(p.top_p[row]),
        min_p(p.min_p[row]),
        top_k(p.top_k[row]) {}

  // What is wrong with the settings, or null.
  ORTOPS_ANY_DEVICE const char* fault() const {
    if (!(uniform >= 0 && uniform < 1)) return "uniform is not at least 0 and below 1";
    if (!(temperature >= 0 && temperature <= FLT_MAX)) return "temperature is negative or not finite";
    if (!(top_p > 0 && top_p <= 1)) return "top_p is not above 0 and at most 1";
    if (!(min_p >= 0 && min_p <= 1)) return "min_p is not at least 0 and at most 1";
    return top_k < 0 ? "top_k is negative" : nullptr;
  }

  ORTOPS_ANY_DEVICE float sharpness() const { return fminf(1 / temperature, FLT_MAX); }

  // The lowest logit that min-p keeps, of those from `lowest` on.
  ORTOPS_ANY_DEVICE float after_min_p(float lowest, float best) const {
    return min_p > 0 ? fmaxf(lowest, best + temperature * logf(min_p)) : lowest;
  }

  // The weight that the tokens kept by top-p must reach, and the one that the drawn token passes.
  ORTOPS_ANY_DEVICE uint64_t nucleus_of(uint64_t total) const { return ceil(double(top_p) * total); }
  ORTOPS_ANY_DEVICE uint64_t target_in(uint64_t total) const { return double(uniform) * total; }
};

// 2^31 for the best token.
ORTOPS_ANY_DEVICE uint32_t token_weight(float logit, float best, float sharpness) {
  return static_cast<uint32_t>(exp_nonpositive((logit - best) * sharpness) * 0x1p31f + 0.5f);
}

void sample_tokens_cpu(const SamplingParams& params, Context& context);
void sample_tokens_cuda(const SamplingParams& params, Context& context);

}  // namespace ortops
