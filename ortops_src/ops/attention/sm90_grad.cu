// The backward pass on Hopper. A first kernel prepares each tile of queries. The second is persistent and
// warp-specialised: each multiprocessor has one block, which takes tiles of keys until none is left.
#include "ops/attention/dispatch.cuh"
#include "ops/attention/grad_facts.cuh"
#include "ops/attention/sm90.h"
#include "ops/attention/sm90_grad_adder.cuh"
#include "ops/attention/sm90_grad_consumer.cuh"
#include "ops/attention/sm90_grad_parts.cuh"
#include "ops/attention/sm90_grad_producer.cuh"
#include "ops/attention/sm90_launch.cuh"

namespace ortops::cuda {
namespace sm90 {

// Finds the facts and the span of keys. A warp takes 16 queries.
template <typename Tile>
__global__ void __launch_bounds__(2 * Tile::kQueries)
    attention_spans_kernel(const __grid_constant__ GradPipeline p) {
  using T = typename Tile::T;
  take_turn();
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.tickets = 0;
  // Backwards, so that L2 is left with what the next kernel reads first.
  const QueryTile tile = p.query_schedule.tile_of<Tile::kQueries>(p, gridDim.x - 1 - blockIdx.x);
  if (tile.first >= tile.sequence.queries) return;
  constexpr int kFacts = kRowFacts<Tile::kPlain>;
  const int index = p.query_schedule.index_of<Tile::kQueries>(p, tile.sequence, tile.head, tile.first);
  const int warp_row = threadIdx.x / 32 * 16;
  const RowFacts facts = find_facts<T, Tile::kDim, Tile::kPlain>(p, tile, tile.first + warp_row);
  float* const to = p.tile_facts + int64_t{index} * kFacts * Tile::kQueries + warp_row;
  unrolled<2 * kFacts>([&](int i) {
    const float fact = facts.values[i % 2][i / 2];
    if (fragment_col() == 0) to[i / 2 * Tile::kQueries + fragment_row(i % 2)] = i / 2 == kMean ? -fact : fact;
  });
  if (threadIdx.x >= 32) return;

  const TileKeys keys = TileKeys::of(p, p.tile_mask, tile, Tile::kQueries);
  KeyWalk<Tile::kKeys> walk(keys);
  const int first = walk.first();
  KeySpan span{};
  if (first < keys.some.end) {
    int last = keys.any ? first : keys.some.end - 1;
    for (int key = last; keys.any && key < keys.some.end; key = walk.after(key)) last = key;
    span = {first / Tile::kKeys, last / Tile::kKeys + 1};
  } else {
    fill_rows<Tile::kDim, T>(p.dq, p, tile, Tile::kQueries, threadIdx.x, 32);
  }
  if (threadIdx.x == 0) p.spans[index] = span;
  if (threadIdx.x < Tile::kUnits) p.turns[int64_t{index} * Tile::kUnits + threadIdx.x] = 0;
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    attention_grad_sm90_kernel(const __grid_constant__ GradPipeline p) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<GradShared<Tile>*>(memory);
  const int warp = warp_index(), producer = Tile::kConsumers / 32;
  if (threadIdx.x == 0) {
    for (const TensorMap* map : {&p.q_map, &p.k_map, &p.v_map, &p.dy_map}) cute::prefetch_tma_descriptor(map);
    shared.keys.init(Tile::kConsumers), shared.values.init(Tile::kConsumers);
    shared.queries.init(Tile::kConsumers), shared.sums.init(Tile::kConsumers);
    shared.upstream.init(Tile::kConsumers), shared.records.init(Tile::kUnits);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  allow_early_start();

  if (warp >= producer) {
    cutlass::arch::warpgroup_reg_dealloc<504 - 2 * Tile::kRegisters>();
    wait_for_earlier_kernel();
    if (warp == producer) GradProducer<Tile>(p, shared).run();
    if (warp >= producer + 2 && is_first_lane()) add_up_dq(p, shared, warp % 2);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kRegisters>();
    wait_for_earlier_kernel();
    GradConsumer<Tile>(p, shared, warp).run();
  }
}

// With as many as L2 holds, a tile of keys starts about two steps after the one before it, and seldom waits
// for its sums. Causal tiles are shorter, and end evenly only in large groups. Chosen by timing on an H200.
static int64_t key_heads_at_once(const GradWork& p, int64_t queries, int64_t head_bytes) {
  int64_t least = heads_in_l2(head_bytes * (p.heads / p.by_key.heads));
  if (p.causal) least = std::max<int64_t>(least * std::clamp<int64_t>(queries / 512, 1, 4), 16);
  const int64_t all = stored_batch(p) * p.by_key.heads;
  return ceil_div(all, std::max<int64_t>(all / least, 1));  // so that the last group is no smaller
}

template <typename Tile>
void launch_grad(const AttentionGradParams& p, Context& context) {
  static_assert(sizeof(GradShared<Tile>) <= 227 << 10);
  const int parts = parts_of_group(p, Tile::kKeys);
  GradPipeline work{prepare_grad(p, Tile::kPlain, Tile::kQueries, Tile::kKeys, p.kv_heads * parts, context)};
  work.parts = parts;
  if (parts > 1) work.dk_parts = room_for_parts(work, context), work.dv_parts = room_for_parts(work, context);
  const int64_t queries = p.query_starts.data ? p.queries / std::max(p.batch, 1) : p.queries;
  const int64_t head_bytes = queries * Tile::kDim * 8;  // of q, dy and the sums
  work.key_schedule.group_heads(key_heads_at_once(work, queries, head_bytes));
  work.query_schedule.group_heads(heads_in_l2(head_bytes));
  const int64_t spans = work.query_schedule.blocks(), blocks = persistent_blocks(work.key_schedule);
  work.spans = static_cast<KeySpan*>(
      context.scratch(spans * (sizeof(KeySpan) + Tile::kUnits * sizeof(int)) + sizeof(unsigned)));
  work.turns = reinterpret_cast<int*>(work.spans + spans);
  work.tickets = reinterpret_cast<unsigned*>(work.turns + spans * Tile::kUnits);
  work.tile_facts = static_cast<float*>(context.scratch(spans * sizeof(GradShared<Tile>::facts[0])));
  if (p.keys > Tile::kKeys)
    work.dq_sums = static_cast<float*>(
        context.scratch(ceil_div(p.head_size, kPanelCols) * work.rows * kPanelCols * sizeof(float)));
  work.q_map = token_map(p, p.q, p.queries, p.heads, Tile::kQueries);
  work.dy_map = token_map(p, p.dy, p.queries, p.heads, Tile::kQueries);
  work.k_map = token_map(p, p.k, p.keys, p.kv_heads, Tile::kKeys);
  work.v_map = token_map(p, p.v, p.keys, p.kv_heads, Tile::kKeys);

  const cudaStream_t stream = stream_of(context);
  launch(attention_spans_kernel<Tile>, spans, 2 * Tile::kQueries, stream, work, 0, Start::kEarly);
  launch(attention_grad_sm90_kernel<Tile>, blocks, Tile::kThreads, stream, work, sizeof(GradShared<Tile>),
         Start::kEarly);
  if (parts > 1)
    launch(add_key_parts_kernel<typename Tile::T>, ceil_div(key_packs(p), kPartThreads), kPartThreads, stream,
           work, 0, Start::kEarly);
  launch_bias_grad(work, context);
}

template <typename T, int kDim>
void choose_scores(const AttentionGradParams& p, Context& context) {
  using enum GradOptions;
  if (has_plain_scores_before_dropout(p)) return launch_grad<GradTiling<T, kPlain, kDim>>(p, context);
  if constexpr (kDim <= 128) {
    if (BiasPairs<T, 64>::suits(p) && !p.softcap && !p.alibi_slopes)
      return launch_grad<GradTiling<T, kBiasPairs, kDim>>(p, context);
  }
  launch_grad<GradTiling<T, kAny, kDim>>(p, context);
}

}  // namespace sm90

void attention_grad_sm90(const AttentionGradParams& p, Context& context) {
  dispatch_head_size<64, 128, kMaxHeadSize>(p.head_size, [&]<int kDim>() {
    p.dtype == DType::kFloat16 ? sm90::choose_scores<__half, kDim>(p, context)
                               : sm90::choose_scores<__nv_bfloat16, kDim>(p, context);
  });
}

}  // namespace ortops::cuda
