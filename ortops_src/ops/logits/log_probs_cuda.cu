// A block for each row. Each thread knows the best of its own tokens, and only a winner's are read again.
#include "core/cuda/launch.cuh"
#include "ops/eagle/rules.h"
#include "ops/logits/logits.h"
#include "ops/logits/whole_row.cuh"

namespace ortops {
namespace {

using namespace cuda;
using namespace whole_row;

template <typename T>
__global__ void __launch_bounds__(kThreads) token_log_probs_kernel(const LogProbsParams p) {
  __shared__ uint64_t ranks[kWarps];
  __shared__ float sums[kWarps];
  const int64_t row = blockIdx.x;
  const T* logits = static_cast<const T*>(p.logits) + row * p.vocabulary;
  const auto rank_of = [&](int token) { return token_rank(score_order(float(logits[token])), token); };
  const auto higher = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
  take_turn();

  uint64_t own = 0;  // of the thread's best token that is not listed yet
#pragma unroll 8
  for (int token = threadIdx.x; token < p.vocabulary; token += kThreads) own = higher(own, rank_of(token));
  const float largest = float(logits[token_of(over_block(ranks, own, higher))]);
  float sum = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < p.vocabulary; token += kThreads)
    sum += exp_nonpositive(float(logits[token]) - largest);
  const float log_sum = logf(over_block(sums, sum, [](float a, float b) { return a + b; }));
  const auto logprob = [&](int token) {
    return token >= 0 && token < p.vocabulary ? (float(logits[token]) - largest) - log_sum : NAN;
  };
  if (threadIdx.x == 0) p.logprobs[row] = logprob(p.tokens[row]);

  for (int place = 0; place < p.top; ++place) {
    const uint64_t best = over_block(ranks, own, higher);
    const int winner = token_of(best), owner = winner % kThreads;
    if (threadIdx.x == 0)
      p.top_ids[row * p.top + place] = winner, p.top_logprobs[row * p.top + place] = logprob(winner);
    uint64_t next = 0;
    for (int token = owner + threadIdx.x * kThreads; token < p.vocabulary; token += kThreads * kThreads) {
      if (const uint64_t rank = rank_of(token); rank < best) next = higher(next, rank);
    }
    next = over_block(ranks, next, higher);
    if (threadIdx.x == owner) own = next;
  }
}

}  // namespace

void token_log_probs_cuda(const LogProbsParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    launch(token_log_probs_kernel<T>, p.rows, kThreads, stream_of(context), p, 0, Start::kEarly);
  });
}

}  // namespace ortops
