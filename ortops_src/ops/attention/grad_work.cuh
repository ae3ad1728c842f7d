// What the backward pass's kernels share. Each forms the weights again from the saved log-sum-exp, and adds
// up its results in a fixed order.
#pragma once

#include "ops/attention/masking.cuh"
#include "ops/attention/scores.cuh"

namespace ortops::cuda {

// What a query's weights and their gradients need.
enum RowFact {
  kShift,   // the log-sum-exp; for plain scores in powers of 2
  kMean,    // of dy.v under the weights, less dlse
  kExcess,  // log2 of the sum of e^(score - shift), where has_lost_its_sum(); never for plain scores
};

template <bool kPlain>
constexpr int kRowFacts = kPlain ? 2 : 3;

struct GradWork : AttentionGradParams {
  TileMask tile_mask;
  int tile_queries;  // of that mask, and of query_schedule
  float* facts;      // [kRowFacts, rows], each laid out as the log-sum-exp
  int64_t rows;
  Schedule query_schedule;
  AttentionParams by_key;
  Schedule key_schedule;
};

// Unless the scores are plain, this also starts the kernel for kExcess. by_key gets `key_heads` heads.
GradWork prepare_grad(const AttentionGradParams& p, bool plain, int tile_queries, int tile_keys,
                      int key_heads, Context& context);

// After all facts have been written.
void launch_bias_grad(const GradWork& work, Context& context);

// With kPlain, `score` is the unscaled q.k.
template <bool kPlain>
__device__ __forceinline__ float weight_of(const AttentionParams& p, float score, float shift, float excess) {
  return fast_exp2(kPlain ? fmaf(score, p.scale * kLog2E, -shift) : fmaf(score - shift, kLog2E, -excess));
}

}  // namespace ortops::cuda
