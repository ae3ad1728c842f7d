// The kernel for dk and dv. A block keeps tiles of k and v, and passes over the queries of each head that
// uses them. Its scores are transposed, so that they are the first operand of the next GEMMs as they
// stand.
#pragma once

#include "ops/attention/grad_by_key.cuh"
#include "ops/attention/sm80_mma.cuh"

namespace ortops::cuda {

// dk and dv of a wide head do not fit the registers, so blocks share its columns.
template <typename Tile>
constexpr int kColumnParts = Tile::kDim > 128 ? 2 : 1;

template <typename Tile, bool kPlain>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    attention_key_grad_kernel(const __grid_constant__ GradWork p) {
  using T = typename Tile::T;
  constexpr int kQueries = Tile::kCols, kSlices = Tile::kSlices, kWidth = Tile::kDim / kColumnParts<Tile>;
  extern __shared__ uint4 tiles[];
  T* const k_tile = reinterpret_cast<T*>(tiles);
  T* const v_tile = k_tile + Tile::kRows * Tile::kPitch;
  const auto q_tile = [&](int stage) { return v_tile + (Tile::kRows + 2 * stage * kQueries) * Tile::kPitch; };
  const auto dy_tile = [&](int stage) { return q_tile(stage) + kQueries * Tile::kPitch; };
  __shared__ alignas(8) float facts[Tile::kStages][kRowFacts<kPlain> * kQueries];

  // What the loop needs of these it reads from shared memory, as the fragments leave no registers.
  __shared__ QueryTile tile;  // of p.by_key, so its queries are the keys
  __shared__ Sequence sequence;
  __shared__ const T *q_head, *dy_head;
  __shared__ const float* facts_of_head;
  {
    const QueryTile mine = p.key_schedule.tile_of<Tile::kRows>(p.by_key, blockIdx.x / kColumnParts<Tile>);
    const Sequence& keys = mine.sequence;
    if (mine.first >= keys.queries) return;
    start_query_copy<Tile>(k_tile, p.k, p, mine);
    start_query_copy<Tile>(v_tile, p.v, p, mine);
    if (threadIdx.x == 0) tile = mine, sequence = mine.faulty ? Sequence{} : sequence_at(p, keys.index);
    __syncthreads();
  }
  const int warp_row = threadIdx.x / 32 * Tile::kWarpRows,
            first_col = blockIdx.x % kColumnParts<Tile> * kWidth;
  T *const my_k = k_tile + warp_row * Tile::kPitch, *const my_v = v_tile + warp_row * Tile::kPitch;

  Fragment<kWidth> dk[kSlices] = {}, dv[kSlices] = {};
  const int group = p.heads / p.kv_heads;
  for (int head = tile.head * group; head < (tile.head + 1) * group; ++head) {
    if (threadIdx.x == 0) {
      q_head = head_at<T>(p.q, p, sequence, sequence.first_query, head);
      dy_head = head_at<T>(p.dy, p, sequence, sequence.first_query, head);
      facts_of_head = p.facts + row_index(p, sequence, head);
    }
    __syncthreads();
    QueryWalk<Tile::kRows, kQueries> walk(p, sequence, head, tile.first);
    const auto fetch = [&](int query, int stage) {
      if (query >= walk.some.end) return;
      const Bits present = Bits<kQueries>::below(sequence.queries - query);
      start_copy<Tile>(q_tile(stage), q_head + query * p.q.token_stride, p.q.token_stride, p.head_size,
                       present);
      start_copy<Tile>(dy_tile(stage), dy_head + query * p.dy.token_stride, p.dy.token_stride, p.head_size,
                       present);
#pragma unroll
      for (int i = threadIdx.x; i < kRowFacts<kPlain> * kQueries; i += Tile::kThreads) {
        const float* from =
            facts_of_head + i / kQueries * p.rows + min(query + i % kQueries, sequence.queries - 1);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(facts[stage]) + 4 * i),
                     "l"(from));
      }
    };

    int query = walk.first();
    fetch(query, 0);
    for (int stage = 0; query < walk.some.end; stage ^= Tile::kStages - 1) {
      const int next = walk.after(query);
      finish_copies();
      if (Tile::kStages == 2) fetch(next, 1 - stage);
      typename WarpMma<Tile>::Scores weights = {}, gradients = {};
      WarpMma<Tile>::add_scores(my_k, q_tile(stage), weights);
      GradientMma<Tile>::add_scores(my_v, dy_tile(stage), gradients);

      const ColumnFacts fact{facts[stage], kQueries};
      const auto place_of = [&](int i) {
        return ByKey<kQueries>{p, sequence, head, tile.first + warp_row + 16 * i, query};
      };
      unrolled<kSlices>([&](int i) {
        if constexpr (kPlain) {
          weights[i].for_all([&](float& weight, int half, int eight, int odd) {
            float& gradient = gradients[i].at(half, eight, odd);
            weight = weight_of<true>(p, weight, fact(kShift, eight, odd), 0);
            gradient = weight * (gradient - fact(kMean, eight, odd));
          });
        } else {
          typename ByKey<kQueries>::Dropped dropped;
          if (p.seed) dropped = {place_of(i), PhiloxKeys(__ldg(p.seed))};
          scale_scores(p, weights[i]);
          gradients[i].for_all([&](float& gradient, int half, int eight, int odd) {
            gradient = (dropped.at(half, eight, odd) ? 0 : gradient * p.keep_scale) - fact(kMean, eight, odd);
          });
          if (p.softcap) {
            gradients[i].for_all([&](float& gradient, int half, int eight, int odd) {
              gradient *= cap_slope(p, weights[i].at(half, eight, odd));
            });
          }
          place_of(i).template add_bias<T>(weights[i]);
          place_of(i).add_alibi(weights[i]);
          weights[i].for_all([&](float& weight, int half, int eight, int odd) {
            weight = weight_of<false>(p, weight, fact(kShift, eight, odd), fact(kExcess, eight, odd));
            gradients[i].at(half, eight, odd) *= weight;
            if (dropped.at(half, eight, odd)) weight = 0;
          });
        }
      });
      if (!walk.all_count(query))
        unrolled<kSlices>([&](int i) { place_of(i).apply_masks(weights[i], gradients[i]); });

      GradientMma<Tile>::add_values(weights, dy_tile(stage) + first_col, dv);
      GradientMma<Tile>::add_values(gradients, q_tile(stage) + first_col, dk);
      if (Tile::kStages == 1) __syncthreads(), fetch(next, 0);
      query = next;
    }
    finish_copies();
  }

  finish_copies();
  const auto write = [&](const Tokens& to, T* rows, Fragment<kWidth>(&sums)[kSlices], float factor) {
    const int first = tile.first + warp_row;
    store_result<Tile>(
        head_at<T>(to, p, tile.sequence, tile.sequence.first_query + first, tile.head) + first_col,
        to.token_stride, p.head_size - first_col, rows, tile.sequence.queries - first, sums,
        tile.faulty ? NAN : factor);
  };
  write(p.dk, my_k, dk, p.scale);
  write(p.dv, my_v, dv, p.keep_scale);
}

}  // namespace ortops::cuda
