// Starts the generic backward pass: a kernel for dq and one for dk and dv, with a tiling for each. That takes
// seven GEMMs for a pair of tiles, but no block waits for another.
#pragma once

#include "ops/attention/grad_keys.cuh"
#include "ops/attention/grad_queries.cuh"

namespace ortops::cuda {

template <typename ByQuery, typename ByKey, bool kPlain>
void launch_grad(const AttentionGradParams& p, Context& context) {
  static_assert(ByQuery::kRows % ByKey::kCols == 0, "both read one packed mask");
  const GradWork work = prepare_grad(p, kPlain, ByQuery::kRows, ByKey::kRows, p.kv_heads, context);
  const cudaStream_t stream = stream_of(context);
  if (const int64_t blocks = work.query_schedule.blocks())
    launch(attention_query_grad_kernel<ByQuery, kPlain>, blocks, ByQuery::kThreads, stream, work,
           ByQuery::shared_bytes(2));
  if (const int64_t blocks = work.key_schedule.blocks() * kColumnParts<ByKey>)
    launch(attention_key_grad_kernel<ByKey, kPlain>, blocks, ByKey::kThreads, stream, work,
           ByKey::shared_bytes(2));
  launch_bias_grad(work, context);
}

}  // namespace ortops::cuda
