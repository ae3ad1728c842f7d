// CrossEntropy and its gradient. They read the logits in their own dtype, and compute in fp32.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

// A row's log-sum-exp in two parts, as their sum would round away the second.
struct Normaliser {
  float shift, log_sum;

  ORTOPS_ANY_DEVICE float probability_of(float logit) const {
    return exp_nonpositive(logit - shift - log_sum);
  }
};

struct CrossEntropyParams {
  const void* logits;       // [rows, cols]
  const int64_t* labels;    // [rows]
  Normaliser* normalisers;  // [rows]: an input of the gradient; or null
  float* losses;            // [rows]; the gradient has theirs here
  void* dlogits;            // as logits
  int64_t rows;
  int cols;
  DType dtype;
  int64_t ignore_index;
  float smoothing;

  ORTOPS_ANY_DEVICE bool is_class(int64_t label) const { return label >= 0 && label < cols; }

  // `mean` is that of the row's logits. Without smoothing it may be -inf.
  ORTOPS_ANY_DEVICE float loss_of(const Normaliser& row, float labelled, float mean) const {
    const float own = row.shift - labelled + row.log_sum;
    return smoothing ? (1 - smoothing) * own + smoothing * (row.shift - mean + row.log_sum) : own;
  }

  // What every class gets of the target, and what the label gets on top.
  ORTOPS_ANY_DEVICE float even_share() const { return smoothing / cols; }
  ORTOPS_ANY_DEVICE float label_share() const { return 1 - smoothing; }
};

void cross_entropy_cpu(const CrossEntropyParams& params, Context& context);
void cross_entropy_cuda(const CrossEntropyParams& params, Context& context);
void cross_entropy_grad_cpu(const CrossEntropyParams& params, Context& context);
void cross_entropy_grad_cuda(const CrossEntropyParams& params, Context& context);

}  // namespace ortops
