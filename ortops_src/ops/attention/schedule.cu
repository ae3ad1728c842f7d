#include <algorithm>

#include "ops/attention/schedule.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 1024;

struct Verdict : AttentionParams {
  bool* faulty;
};

__global__ void __launch_bounds__(kThreads) check_packing_kernel(const Verdict p) {
  bool faulty = false;
  for (int index = threadIdx.x; index <= p.batch; index += kThreads)
    faulty |= packing_fault(p, index) != nullptr;
  faulty = __syncthreads_or(faulty);
  if (threadIdx.x == 0) *p.faulty = faulty;
}

}  // namespace

Schedule::Schedule(const AttentionParams& p, int tile_queries, int element_bytes, Context& context,
                   Longest longest)
    : longest_(longest) {
  const bool packed = p.query_starts.data;
  const int64_t heads = packed ? p.heads : int64_t{p.batch} * p.heads;
  tiles_ = packed ? p.queries / tile_queries + p.batch + 1 : ceil_div(p.queries, tile_queries);
  blocks_ = heads * tiles_;
  heads_ = heads;
  const int64_t head_bytes = std::max(int64_t{2} * p.keys * p.head_size * element_bytes, int64_t{1});
  const int64_t fit = p.causal ? device_attribute(cudaDevAttrL2CacheSize) / 3 / head_bytes : 1;
  group_heads_ = std::max<int64_t>(std::min(fit, heads), 1);

  if (packed && p.batch >= 32) {
    const Verdict verdict{p, static_cast<bool*>(context.scratch(sizeof(bool)))};
    launch(check_packing_kernel, 1, kThreads, stream_of(context), verdict);
    faulty_ = verdict.faulty;
  }
}

}  // namespace ortops::cuda
