// The backward pass is two kernels, and each forms the weights again from the saved log-sum-exp. The first
// holds tiles of queries, for dq and dbias; the second tiles of keys, for dk and dv. One kernel would save
// two of the seven GEMMs, but would have to add up dq atomically, in an order that changes from run to
// run.
#pragma once

#include "ops/attention/scores.cuh"
#include "ops/attention/sm80_mma.cuh"

namespace ortops::cuda {

// What a query's weights and their gradients need. The first kernel leaves these for the second.
enum RowFact {
  kShift,   // the log-sum-exp; for plain scores in powers of 2
  kMean,    // of dy.v under the weights, less dlse
  kExcess,  // log2 of the sum of e^(score - shift), where has_lost_its_sum(); never for plain scores
};

template <bool kPlain>
constexpr int kRowFacts = kPlain ? 2 : 3;

struct GradWork : AttentionGradParams {
  TileMask tile_mask;
  int tile_queries;  // of that mask
  float* facts;      // [kRowFacts, rows], each laid out as the log-sum-exp
  int64_t rows;
  Schedule query_schedule;
  AttentionParams by_key;
  Schedule key_schedule;
};

// With kPlain, `score` is the unscaled q.k.
template <bool kPlain>
__device__ __forceinline__ float weight_of(const AttentionParams& p, float score, float shift, float excess) {
  return fast_exp2(kPlain ? fmaf(score, p.scale * kLog2E, -shift) : fmaf(score - shift, kLog2E, -excess));
}

}  // namespace ortops::cuda
