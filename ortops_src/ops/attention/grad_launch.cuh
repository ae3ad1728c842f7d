// Starts the backward pass's two kernels, with a tiling for each.
#pragma once

#include "ops/attention/grad_keys.cuh"
#include "ops/attention/grad_queries.cuh"

namespace ortops::cuda {

template <typename ByQuery, typename ByKey, bool kPlain>
void launch_grad(const AttentionGradParams& p, Context& context) {
  static_assert(ByQuery::kRows % ByKey::kCols == 0, "both read one packed mask");
  constexpr int kBytes = sizeof(typename ByQuery::T);
  const int64_t rows = (p.query_starts.data ? 1 : int64_t{p.batch}) * p.heads * p.queries;
  const AttentionParams by_key = mirrored(p);
  const GradWork work{p,
                      prepare_mask(p, ByQuery::kRows, context),
                      ByQuery::kRows,
                      static_cast<float*>(context.scratch(kRowFacts<kPlain> * rows * sizeof(float))),
                      rows,
                      Schedule(p, ByQuery::kRows, kBytes, context),
                      by_key,
                      Schedule(by_key, ByKey::kRows, kBytes, context, Schedule::Longest::kFirst)};
  const cudaStream_t stream = stream_of(context);
  if (const int64_t blocks = work.query_schedule.blocks())
    launch(attention_query_grad_kernel<ByQuery, kPlain>, blocks, ByQuery::kThreads, stream, work,
           ByQuery::shared_bytes(2));
  if (const int64_t blocks = work.key_schedule.blocks() * kColumnParts<ByKey>)
    launch(attention_key_grad_kernel<ByKey, kPlain>, blocks, ByKey::kThreads, stream, work,
           ByKey::shared_bytes(2));
}

}  // namespace ortops::cuda
