#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "ops/attention/schedule.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 256;

struct Preparation : AttentionParams {
  Prepared* result;
  int tile_queries, most_tiles;
};

__global__ void __launch_bounds__(kThreads) prepare_schedule_kernel(const Preparation p) {
  take_turn();
  bool faulty = false;
  for (int index = threadIdx.x; p.query_starts.data && index <= p.batch; index += kThreads)
    faulty |= packing_fault(p, index) != nullptr;
  faulty = __syncthreads_or(faulty);
  if (threadIdx.x == 0) *p.result = {0, faulty};
}

__global__ void __launch_bounds__(kThreads) list_tiles_kernel(const Preparation p) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  take_turn();
  int64_t count = 0;
  for (int first = 0; first < p.batch; first += kThreads) {
    const int index = first + threadIdx.x;
    const int64_t own = index < p.batch ? ceil_div(p.listed[index].queries, p.tile_queries) : 0;
    int64_t earlier, all;
    Scan(scan).ExclusiveSum(own, earlier, all);
    for (int tile = 0; tile < own && count + earlier + tile < p.most_tiles; ++tile)
      p.result->tiles()[count + earlier + tile] = {index, tile * p.tile_queries};
    count += all;
    __syncthreads();
  }
  if (threadIdx.x == 0) *p.result = {0, false, int(min(count, int64_t{p.most_tiles}))};
}

}  // namespace

Schedule::Schedule(const AttentionParams& p, int tile_queries, int element_bytes, Context& context,
                   Longest longest, bool with_tickets)
    : longest_(longest) {
  const bool packed = is_packed(p);
  const int64_t heads = packed ? p.heads : int64_t{p.batch} * p.heads;
  tiles_ = packed ? p.queries / tile_queries + p.batch + 1 : ceil_div(p.queries, tile_queries);
  blocks_ = heads * tiles_;
  heads_ = heads;
  const int64_t keys = p.listed ? p.queries : p.keys;  // a KV cache's size says nothing of its use
  if (p.causal) group_heads(heads_in_l2(2 * keys * p.head_size * element_bytes));

  if (p.listed) {
    void* memory = context.scratch(sizeof(Prepared) + tiles_ * sizeof(int2));
    const Preparation work{p, static_cast<Prepared*>(memory), tile_queries, int(tiles_)};
    launch(list_tiles_kernel, 1, kThreads, stream_of(context), work, 0, Start::kEarly);
    list_ = work.result, tickets_ = &work.result->tickets;
  } else if (with_tickets || (packed && p.batch >= 32)) {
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
