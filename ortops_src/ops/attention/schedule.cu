#include <algorithm>

#include "ops/attention/schedule.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 256;

struct Prepared {
  unsigned tickets;
  bool faulty;
};

struct Preparation : AttentionParams {
  Prepared* result;
};

__global__ void __launch_bounds__(kThreads) prepare_schedule_kernel(const Preparation p) {
  take_turn();
  bool faulty = false;
  for (int index = threadIdx.x; p.query_starts.data && index <= p.batch; index += kThreads)
    faulty |= packing_fault(p, index) != nullptr;
  faulty = __syncthreads_or(faulty);
  if (threadIdx.x == 0) *p.result = {0, faulty};
}

}  // namespace

Schedule::Schedule(const AttentionParams& p, int tile_queries, int element_bytes, Context& context,
                   Longest longest, bool with_tickets)
    : longest_(longest) {
  const bool packed = p.query_starts.data;
  const int64_t heads = packed ? p.heads : int64_t{p.batch} * p.heads;
  tiles_ = packed ? p.queries / tile_queries + p.batch + 1 : ceil_div(p.queries, tile_queries);
  blocks_ = heads * tiles_;
  heads_ = heads;
  if (p.causal) group_heads(heads_in_l2(int64_t{2} * p.keys * p.head_size * element_bytes));

  if (with_tickets || (packed && p.batch >= 32)) {
    const Preparation work{p, static_cast<Prepared*>(context.scratch(sizeof(Prepared)))};
    launch(prepare_schedule_kernel, 1, kThreads, stream_of(context), work, 0, Start::kEarly);
    faulty_ = &work.result->faulty;
    if (with_tickets) tickets_ = &work.result->tickets;
  }
}

int64_t heads_in_l2(int64_t head_bytes) {
  return std::max<int64_t>(device_attribute(cudaDevAttrL2CacheSize) / 3 / std::max<int64_t>(head_bytes, 1),
                           1);
}

}  // namespace ortops::cuda
