// Decode (few tokens): how the KV cache's slots are split among blocks (split-KV), and who adds the splits
// up. The limits are measured on an H100 and an H200.
#pragma once

#include <bit>

#include "ops/cached_attention/decode_kernel.cuh"

namespace ortops::cuda {

// A cluster stays in one part of the GPU, and those of more than two blocks fall short of its bandwidth.
// So long caches in a small batch take a kernel that merges their splits. `cluster` is 1 without clusters,
// and the grid must then have no more than `resident` blocks. A block alone waits for its loads, so clusters
// of up to four may put `blocks_each` on a multiprocessor.
inline void choose_splits(DecodeWork& work, int64_t unsplit_blocks, int64_t slots, int64_t rounds,
                          int cluster, int64_t resident, int blocks_each) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const auto splits_for = [&](int64_t blocks, int64_t most) -> unsigned {
    const int64_t room = std::clamp<int64_t>(blocks / unsplit_blocks, 1, most);
    return std::min(std::bit_floor<uint64_t>(room), std::bit_ceil<uint64_t>(rounds));
  };
  const unsigned when_long = splits_for(std::min<int64_t>(2 * multiprocessors, resident), kMostSplits);
  const bool is_short = slots <= kShortSlots;
  const unsigned crowded = is_short ? splits_for(blocks_each * multiprocessors, std::min(cluster, 4)) : 1;
  const unsigned when_short =
      std::max(splits_for(multiprocessors, cluster > 1 ? cluster : kMostSplits), crowded);
  work.short_shift = std::countr_zero(when_short), work.long_shift = std::countr_zero(when_long);
  const unsigned count = work.splits.count = is_short ? when_short : when_long;
  work.merge = count == 1               ? Merge::kNone
               : cluster == 1           ? Merge::kInGrid
               : is_short || count == 2 ? Merge::kInCluster
                                        : Merge::kByKernel;
}

// Small caches come to L2 whole, before the kernel's turn. Larger ones would only displace what is there, so
// their lines leave first. The largest dense ones stream fastest if that holds for a part of their lines,
// not all or none.
inline void choose_use_of_l2(DecodeWork& work, int64_t blocks, int element_bytes) {
  const int64_t bytes = int64_t{work.batch} * work.keys * work.k.token_stride * element_bytes;
  if (bytes <= 4 << 20 && !work.balance.shares && !work.is_cross)
    work.prefetch_bytes = ceil_div(bytes, blocks * 128) * 128;
  work.evicted_first = work.prefetch_bytes ? 0 : bytes <= 128 << 20 || work.paging.table ? 1 : 0.25f;
  if (!uses_sm90_kernels()) work.prefetch_bytes = 0;  // only a kernel that starts early gains from it
}

// 8-bit caches have the special kernels only for 16-bit heads of the common sizes.
template <typename Tile>
auto decode_kernel_for(const CachedAttentionParams& p) {
  if constexpr (!Tile::kHasCodes || (Tile::kDim <= 128 && sizeof(typename Tile::T) == 2)) {
    const bool needs_distances = p.alibi_slopes || p.distance_bias || (p.window && p.window < p.tree);
    if (!p.softcap && !needs_distances) {
      return p.ancestors ? decode_attention_kernel<Tile, Scores::kOfTree>
                         : decode_attention_kernel<Tile, Scores::kOfChain>;
    }
  }
  return decode_attention_kernel<Tile, Scores::kOfAny>;
}

// place() comes just before the kernel, and gives what it has placed of the heads, if anything.
template <typename Tile, typename Place>
void launch_decode(const CachedAttentionParams& p, int most_tokens, Context& context, Place place) {
  using T = typename Tile::T;
  static_assert(Tile::shared_bytes(2, 0) <= kPortableSharedBytes);
  const auto kernel = decode_kernel_for<Tile>(p);
  DecodeWork work{p, most_tokens, p.heads / p.kv_heads};
  const int64_t group_rows = int64_t{most_tokens} * work.group;
  work.row_tiles = ceil_div(group_rows, Tile::kRows);
  const int64_t unsplit_blocks = int64_t{p.batch} * p.kv_heads * work.row_tiles;
  const int64_t slots = p.window ? std::min(p.keys, p.window + most_tokens + p.tree) : p.keys;
  const int64_t rounds = std::max<int64_t>(ceil_div(slots, Tile::kRound), 1);

  const int received = Tile::received_shares(std::min<int64_t>(Tile::kRows, group_rows));
  const int half_of_memory = std::min(
      device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 2 - 1024, shared_memory_of_block());
  const int most_stages =
      Tile::shared_bytes(Tile::kMostStages, received) <= half_of_memory ? Tile::kMostStages : 2;
  const int cluster = largest_cluster(kernel, Tile::kThreads, Tile::shared_bytes(most_stages, received));
  prefer_shared_memory_to_l1(kernel);
  const int64_t at_once =
      cluster > 1 ? INT_MAX : resident_blocks(kernel, Tile::kThreads, Tile::shared_bytes(most_stages, 0));
  constexpr int kBlocksEach = sizeof(typename Tile::Stored) != 2 ? 1
                              : Tile::kDim <= 64                 ? 3
                              : Tile::kDim <= 128                ? 2
                                                                 : 1;
  choose_splits(work, unsplit_blocks, p.row_starts ? std::min<int64_t>(slots, kShortSlots) : slots, rounds,
                cluster, at_once, kBlocksEach);
  Splits& splits = work.splits;
  if (p.row_starts) {
    work.long_shift = work.short_shift;
    if (p.balances) {
      splits.count = 1, work.short_shift = work.long_shift = 0, work.merge = Merge::kNone;
      work.balance = balance_shares(p, most_tokens, p.kv_heads * work.row_tiles, context);
    }
  }
  const int64_t blocks =
      work.balance.shares ? unsplit_blocks / p.batch * work.balance.count : unsplit_blocks * splits.count;
  // Fewer stages leave room for more blocks, which hide each other's starts and ends.
  const int64_t resident = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) /
                           (Tile::shared_bytes(most_stages, 0) + 1024) *
                           device_attribute(cudaDevAttrMultiProcessorCount);
  const bool has_waves = !work.balance.shares && 2 * blocks > (Tile::kHasCodes ? 1 : 3) * resident;
  work.stages = std::min<int64_t>(has_waves ? 2 : most_stages, ceil_div(rounds, splits.count));
  choose_use_of_l2(work, blocks, sizeof(typename Tile::Stored));

  const int64_t rows = int64_t{p.tokens} * p.heads, packs = p.head_size / 4;
  const bool in_cluster = work.merge == Merge::kInCluster, in_grid = work.merge == Merge::kInGrid;
  if (const int64_t shares = in_grid ? blocks * Tile::kRows
                             : work.merge == Merge::kByKernel
                                 ? rows * splits.count
                                 : int64_t{work.balance.count} * most_tokens * p.heads) {
    splits.values = static_cast<float4*>(context.scratch(shares * (packs * sizeof(float4) + sizeof(float2))));
    splits.levels_and_sums = reinterpret_cast<float2*>(splits.values + shares * packs);
  }
  work.placed = place();
  launch(kernel, blocks, Tile::kThreads, stream_of(context), work,
         Tile::shared_bytes(work.stages, in_cluster ? received : 0),
         in_grid ? Start::kTogether : Start::kEarly, in_cluster ? splits.count : 1);
  if (work.merge == Merge::kByKernel) launch_merge<T>(splits, p.y.data, rows, packs, stream_of(context));
  if (work.balance.shares) launch_merge_shares<T>(p, most_tokens, work.balance, splits, stream_of(context));
}

}  // namespace ortops::cuda
