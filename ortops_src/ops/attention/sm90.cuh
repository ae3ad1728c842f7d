// The Hopper kernel, persistent and warp-specialised. Each multiprocessor has one block, which takes tiles of
// queries until none is left.
#pragma once

#include "ops/attention/sm90_consumer.cuh"
#include "ops/attention/sm90_launch.cuh"
#include "ops/attention/sm90_producer.cuh"

namespace ortops::cuda::sm90 {

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) attention_sm90_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (const TensorMap* map : {&p.q_map, &p.k_map, &p.v_map}) cute::prefetch_tma_descriptor(map);
    shared.queries.init(32 * Tile::kWarps), shared.keys.init(32 * Tile::kWarps);
    shared.values.init(Tile::kWarps + 32);
    for (Barrier& landed : shared.values_landed) landed.init(1);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x == 32) {  // brings the parameters into the cache, while the kernel before this one runs
    uint32_t all = 0;
    unrolled<(sizeof(Work) - 4 * sizeof(TensorMap)) / 64>(
        [&](int i) { all ^= reinterpret_cast<const uint32_t*>(&p)[16 * i]; });
    shared.unread = all;
  }
  __syncthreads();
  allow_early_start();

  if (warp >= Tile::kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    wait_for_earlier_kernel();
    if (warp == Tile::kWarps) Producer<Tile>(p, shared).run();
    if (warp == Tile::kWarps + 1) clear_hidden_values(shared);
    if (warp >= Tile::kWarps + 2) fill_unpacked_rows<Tile>(p);
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    wait_for_earlier_kernel();
    Consumer<Tile>(p, shared, warp).run();
  }
}

template <typename Tile>
void launch_attention(const AttentionParams& p, Context& context) {
  static_assert(sizeof(Shared<Tile>) <= 227 << 10);
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  // Equal tiles are dealt out in turn. Others go to whichever block is free, which takes a small launch more.
  const bool uneven = is_packed(p) || p.causal || p.window || p.key_lengths.data || p.mask.data;
  const int64_t tiles = stored_batch(p) * p.heads * ceil_div(p.queries, Tile::kRows);
  Work work{
      p, prepare_mask(p, Tile::kRows, context),
      Schedule(p, Tile::kRows, 2, context, Schedule::Longest::kLast, uneven && tiles > multiprocessors)};
  work.q_map = token_map(p, p.q, p.queries, p.heads, Tile::kRows);
  work.k_map = token_map(p, p.k, p.keys, p.kv_heads, Tile::kKeys);
  work.v_map = token_map(p, p.v, p.keys, p.kv_heads, Tile::kKeys);
  if (const Broadcast& bias = p.bias; Tile::kScores == Scores::kTiledBias) {
    work.bias_map = tensor_map(bias.data, bias.keys,
                               {{bias.queries, bias.query_stride, Tile::kRows},
                                {bias.head_stride ? p.heads : 1, bias.head_stride},
                                {bias.batch_stride ? p.batch : 1, bias.batch_stride}});
  }
  launch(attention_sm90_kernel<Tile>, persistent_blocks(work.schedule), Tile::kThreads, stream_of(context),
         work, sizeof(Shared<Tile>), Start::kEarly);
}

}  // namespace ortops::cuda::sm90
