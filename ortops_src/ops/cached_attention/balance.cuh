// Decode for rows of any lengths. One launch before the blocks cuts the rows into shares of about the same
// number of slots, so that a long row keeps as many multiprocessors busy as it needs. One after adds them up.
#pragma once

#include <cub/block/block_scan.cuh>

#include "ops/cached_attention/heads.cuh"
#include "ops/cached_attention/partial.cuh"

namespace ortops::cuda {

struct Share {
  int row, split;
  int count;  // of the row's shares; 0 for one that is not needed
};

struct Balance {
  Share* shares;  // [count]
  int2* of_rows;  // [batch]: a row's first share, and their number
  int count;
};

struct BalanceWork : CachedAttentionParams {
  int most_tokens;  // of a row
  Balance balance;
  Splits splits;  // with [shares, most_tokens, heads] for its first axes
};

constexpr int kBalanceThreads = 256, kLeastShareSlots = 256;

static __global__ void __launch_bounds__(kBalanceThreads) balance_shares_kernel(const BalanceWork p) {
  using Scan = cub::BlockScan<int64_t, kBalanceThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  take_turn();
  const int most_tokens = has_sound_bounds(p) ? p.most_tokens : 0;
  const auto slots_of = [&](int row) -> int64_t {
    if (row >= p.batch) return 0;
    const int length = max(min(p.cache_lengths[row], p.window ? min(p.window, p.keys) : p.keys), 0);
    const int size = span_of(p, row).size;
    return size && size <= most_tokens ? length + size : 0;
  };
  int64_t own = 0, earlier, total;
  for (int row = threadIdx.x; row < p.batch; row += kBalanceThreads) own += slots_of(row);
  Scan(scan).ExclusiveSum(own, earlier, total);
  const int64_t share_slots = max(ceil_div(total, p.balance.count - p.batch), int64_t{kLeastShareSlots});

  int used = 0;
  for (int row = threadIdx.x; row - threadIdx.x < p.batch; row += kBalanceThreads) {
    const int64_t slots = slots_of(row), count = slots ? max(slots / share_slots, int64_t{1}) : 0;
    __syncthreads();
    Scan(scan).ExclusiveSum(count, earlier, total);
    if (row < p.batch) p.balance.of_rows[row] = {int(used + earlier), int(count)};
    for (int split = 0; split < count; ++split)
      p.balance.shares[used + earlier + split] = {row, split, int(count)};
    used += total;
  }
  for (int share = used + threadIdx.x; share < p.balance.count; share += kBalanceThreads)
    p.balance.shares[share] = {};
}

// `blocks_each` work on a share. There are none if their results would take too much memory: the rows then
// have so many tokens that they fill the GPU anyway.
inline Balance balance_shares(const CachedAttentionParams& p, int most_tokens, int64_t blocks_each,
                              Context& context) {
  constexpr int kBlocksAtOnce = 2, kWaves = 2;
  const int64_t count =
      p.batch +
      ceil_div(kWaves * kBlocksAtOnce * device_attribute(cudaDevAttrMultiProcessorCount), blocks_each);
  if (double(count) * most_tokens * p.y.token_stride * sizeof(float) > 256 << 20) return {};
  int2* of_rows = static_cast<int2*>(context.scratch(p.batch * sizeof(int2) + count * sizeof(Share)));
  const BalanceWork work{p, most_tokens, {reinterpret_cast<Share*>(of_rows + p.batch), of_rows, int(count)}};
  prefer_shared_memory_to_l1(balance_shares_kernel);
  launch(balance_shares_kernel, 1, kBalanceThreads, stream_of(context), work, 0, Start::kEarly);
  return work.balance;
}

constexpr int kShareLanes = 4;  // add up four columns

template <typename T>
__global__ void __launch_bounds__(kMergeThreads) merge_shares_kernel(const BalanceWork p) {
  const unsigned packs = p.head_size / 4, heads = p.most_tokens * p.heads, blocks_each = gridDim.x / p.batch;
  const unsigned row = blockIdx.x / blocks_each;
  const unsigned index = (blockIdx.x % blocks_each * kMergeThreads + threadIdx.x) / kShareLanes;
  take_turn();
  const auto [first, count] = p.balance.of_rows[row];
  const Span span = span_of(p, row);
  if (count < 2) return;
  const bool exists = index / packs < span.size * p.heads;
  Partial total;
#pragma unroll 4
  for (int split = threadIdx.x % kShareLanes; exists && split < count; split += kShareLanes) {
    const int64_t share = int64_t{first + split} * heads + index / packs;
    total.add(p.splits.values[share * packs + index % packs], p.splits.levels_and_sums[share]);
  }
  total.add_lanes(kShareLanes);
  if (exists && threadIdx.x % kShareLanes == 0)
    total.finish(static_cast<T*>(p.y.data) + span.start * p.y.token_stride + 4 * index);
}

template <typename T>
void launch_merge_shares(const CachedAttentionParams& p, int most_tokens, const Balance& balance,
                         const Splits& splits, cudaStream_t stream) {
  const int64_t blocks_each = ceil_div(most_tokens * p.y.token_stride / 4 * kShareLanes, kMergeThreads);
  launch(merge_shares_kernel<T>, p.batch * blocks_each, kMergeThreads, stream,
         BalanceWork{p, most_tokens, balance, splits}, 0, Start::kEarly);
}

}  // namespace ortops::cuda
