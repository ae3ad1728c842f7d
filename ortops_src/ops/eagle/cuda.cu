// The first launch needs no tree, and reads the trees beside its chunks.
#include "ops/eagle/best_tokens.cuh"
#include "ops/eagle/tree.cuh"

namespace ortops {
namespace {

using namespace cuda;

struct Work : EagleParams {
  Chunks chunks;
  uint32_t* chunk_orders;  // [rows, chunks]: the score_order of each chunk's maximum
  RequestPlan* plans;      // [batch]
  RowPlan* row_plans;      // [batch, nodes]
};

// The first `batch` blocks read a tree each. In the others, each warp takes a chunk.
template <typename T, bool kDraws>
__global__ void __launch_bounds__(kSurveyThreads) eagle_survey_kernel(const Work p) {
  take_turn();
  if (blockIdx.x < p.batch) {
    return plan_request<kSurveyThreads>(p, blockIdx.x, p.plans + blockIdx.x,
                                        p.row_plans + blockIdx.x * p.nodes);
  }
  const auto [row, chunk] = p.chunks.of_warp(blockIdx.x - p.batch);
  if (chunk >= p.chunks.count) return;
  const ScoreRow<T, kDraws> scores(p.logits, p.vocabulary, p.chunks, row, p.rand_sample);
  float largest = NAN;  // fmaxf takes any number over it
  scores.for_each(chunk, [&](float score, int) { largest = fmaxf(largest, score); });
  const uint32_t order = __reduce_max_sync(~0u, score_order(largest));
  if (threadIdx.x % 32 == 0) p.chunk_orders[int64_t{row} * p.chunks.count + chunk] = order;
}

// Whom a row belongs to, and whether logits has all of a request's rows.
struct Owner {
  int request = -1;
  int first_row;
  RequestPlan plan;

  __device__ bool succeeds(const Work& p) const {
    return request >= 0 && plan.length >= 0 && (plan.rows == 0 || first_row + plan.rows <= p.rows);
  }
};

// The request for which is_wanted(owner) holds, if any.
template <typename Test>
__device__ Owner find_owner(const Work& p, Test is_wanted) {
  using Scan = cub::BlockScan<int, kChooseThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ cub::Uninitialized<Owner> found;
  int total = 0;
  for (int request = threadIdx.x; request - threadIdx.x < p.batch; request += kChooseThreads) {
    Owner owner{request, 0, request < p.batch ? p.plans[request] : RequestPlan{}};
    int more;
    Scan(scan).ExclusiveSum(owner.plan.rows, owner.first_row, more);
    owner.first_row += total, total += more;
    const bool is_it = is_wanted(owner);
    if (is_it) found.Alias() = owner;
    if (__syncthreads_or(is_it)) return found.Alias();
  }
  return {};
}

// Writes all of a request's results but its new tokens.
__device__ void finish_request(const Work& p, int request) {
  const Owner owner = find_owner(p, [&](const Owner& some) { return some.request == request; });
  const bool succeeds = owner.succeeds(p);
  const int slots = p.nodes - 1, kept = succeeds ? owner.plan.kept : 0,
            length = succeeds ? owner.plan.length : -1;
  for (int slot = threadIdx.x; slot < slots; slot += kChooseThreads) {
    if (slot < kept || slot >= length)
      p.new_ids[request * slots + slot] = slot < kept ? p.draft_ids[request * slots + slot] : -1;
  }
  if (threadIdx.x == 0) p.new_lens[request] = length;
}

// A block for each row, and then one for each request.
template <typename T, bool kDraws>
__global__ void __launch_bounds__(kChooseThreads, kDraws ? 1 : 2) eagle_choose_kernel(const Work p) {
  take_turn();
  const int row = blockIdx.x;
  if (row >= p.rows) return finish_request(p, row - p.rows);

  const int chunk = chunk_of_thread();
  const uint32_t order = chunk < p.chunks.count ? p.chunk_orders[int64_t{row} * p.chunks.count + chunk] : 0;
  const Owner owner = find_owner(
      p, [&](const Owner& some) { return some.first_row <= row && row < some.first_row + some.plan.rows; });
  if (!owner.succeeds(p)) return;
  const RowPlan plan = p.row_plans[owner.request * p.nodes + row - owner.first_row];

  const ScoreRow<T, kDraws> scores(p.logits, p.vocabulary, p.chunks, row, p.rand_sample);
  int32_t* tokens = p.new_ids + owner.request * (p.nodes - 1) + owner.plan.kept + plan.slot;
  choose_tokens(scores, scores.rank_of(chunk, order), tokens, plan.count);
}

template <typename T, bool kDraws>
void launch_both(const EagleParams& params, Context& context) {
  Work p{params, Chunks::of<T>(params.vocabulary)};
  const size_t row_plans = size_t(p.batch) * p.nodes, orders = size_t(p.rows) * p.chunks.count;
  p.row_plans = static_cast<RowPlan*>(context.scratch(
      row_plans * sizeof(RowPlan) + p.batch * sizeof(RequestPlan) + orders * sizeof(uint32_t)));
  p.plans = reinterpret_cast<RequestPlan*>(p.row_plans + row_plans);
  p.chunk_orders = reinterpret_cast<uint32_t*>(p.plans + p.batch);

  const cudaStream_t stream = stream_of(context);
  launch(eagle_survey_kernel<T, kDraws>, p.batch + int64_t{p.rows} * p.chunks.blocks(), kSurveyThreads,
         stream, p, tree_shared_bytes(p.nodes), Start::kEarly);
  launch(eagle_choose_kernel<T, kDraws>, int64_t{p.rows} + p.batch, kChooseThreads, stream, p, 0,
         Start::kEarly);
}

}  // namespace

void eagle_draft_cuda(const EagleParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    p.rand_sample ? launch_both<T, true>(p, context) : launch_both<T, false>(p, context);
  });
}

}  // namespace ortops
