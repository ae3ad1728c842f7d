#pragma once

#include "ops/attention/attention.h"

namespace ortops::cuda {

// For 16-bit tensors that start on 16-byte boundaries, with at least one key.
void attention_sm90(const AttentionParams& params, Context& context);

// The same, with at least one query too.
void attention_grad_sm90(const AttentionGradParams& params, Context& context);

constexpr int kMostSplitHeadSize = 128;

// For fp32, with heads of up to that size.
void attention_grad_fp32_sm90(const AttentionGradParams& params, Context& context);

}  // namespace ortops::cuda
