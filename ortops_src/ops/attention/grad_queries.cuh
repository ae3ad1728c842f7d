// The generic kernel for dq. A block keeps tiles of q and dy, and passes over the keys as the forward kernel
// does.
#pragma once

#include "ops/attention/grad_facts.cuh"
#include "ops/attention/sm80_mma.cuh"

namespace ortops::cuda {

template <typename Tile, bool kPlain>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    attention_query_grad_kernel(const __grid_constant__ GradWork p) {
  using T = typename Tile::T;
  using Scores = typename WarpMma<Tile>::Scores;
  constexpr int kKeys = Tile::kCols, kSlices = Tile::kSlices;
  extern __shared__ uint4 tiles[];
  T* const q_tile = reinterpret_cast<T*>(tiles);
  T* const dy_tile = q_tile + Tile::kRows * Tile::kPitch;
  const auto k_tile = [&](int stage) { return dy_tile + (Tile::kRows + 2 * stage * kKeys) * Tile::kPitch; };
  const auto v_tile = [&](int stage) { return k_tile(stage) + kKeys * Tile::kPitch; };

  __shared__ QueryTile tile;
  __shared__ TileKeys keys;
  __shared__ const T *k_head, *v_head;
  const auto start_rows = [&](const QueryTile& mine) {
    start_query_copy<Tile>(q_tile, p.q, p, mine);
    start_query_copy<Tile>(dy_tile, p.dy, p, mine);
  };
  if (!take_queries<Tile::kRows>(p, p.query_schedule, p.tile_mask, start_rows, tile, keys, k_head, v_head))
    return;
  const Sequence& sequence = tile.sequence;
  const int warp_row = threadIdx.x / 32 * Tile::kWarpRows;
  const auto query_of = [&](int slice) { return tile.first + warp_row + 16 * slice; };
  T* const my_q = q_tile + warp_row * Tile::kPitch;

  KeyWalk<kKeys> walk(keys);
  const auto fetch = [&](int key, int stage) {
    if (key >= keys.some.end) return;
    const Bits seen = walk.seen_in(key);  // the others may hold NaN, which a weight of 0 would not remove
    start_copy<Tile>(k_tile(stage), k_head + key * p.k.token_stride, p.k.token_stride, p.head_size, seen);
    start_copy<Tile>(v_tile(stage), v_head + key * p.v.token_stride, p.v.token_stride, p.head_size, seen);
  };
  int key = walk.first();
  fetch(key, 0);
  RowFacts facts[kSlices];
  unrolled<kSlices>([&](int i) { facts[i] = find_facts<T, Tile::kDim, kPlain>(p, tile, query_of(i)); });

  Fragment<Tile::kDim> dq[kSlices] = {};
  for (int stage = 0; key < keys.some.end; stage ^= Tile::kStages - 1) {
    const Bits seen = walk.seen_in(key);
    const int next = walk.after(key);
    finish_copies();
    if (Tile::kStages == 2) fetch(next, 1 - stage);
    Scores scores = {}, slopes;  // the softcap's derivatives
    WarpMma<Tile>::add_scores(my_q, k_tile(stage), scores);
    if constexpr (!kPlain) {
      unrolled<kSlices>([&](int i) {
        scale_scores(p, scores[i]);
        slopes[i] = scores[i];
        if (p.softcap) slopes[i].for_all([&](float& value, int, int, int) { value = cap_slope(p, value); });
        add_biases<T>(p, tile, query_of(i), key, scores[i]);
      });
    }
    if (!keys.all_count(key, seen))
      unrolled<kSlices>([&](int i) { apply_masks(p, sequence, keys, query_of(i), key, seen, scores[i]); });

    Scores gradients = {};
    GradientMma<Tile>::add_scores(dy_tile + warp_row * Tile::kPitch, v_tile(stage), gradients);
    unrolled<kSlices>([&](int i) {
      if (!kPlain && p.seed) apply_dropout(p, tile, query_of(i), key, gradients[i]);
      gradients[i].for_all([&](float& gradient, int half, int eight, int odd) {
        const float weight = weight_of<kPlain>(p, scores[i].at(half, eight, odd), facts[i](half, kShift),
                                               facts[i](half, kExcess));
        gradient = weight * ((kPlain ? gradient : gradient * p.keep_scale) - facts[i](half, kMean));
      });
      if (!kPlain && p.softcap)
        gradients[i].for_all([&](float& gradient, int half, int eight, int odd) {
          gradient *= slopes[i].at(half, eight, odd);
        });
    });
    GradientMma<Tile>::add_values(gradients, k_tile(stage), dq);
    if (Tile::kStages == 1) __syncthreads(), fetch(next, 0);
    key = next;
  }

  finish_copies();
  store_result<Tile>(head_at<T>(p.dq, p, sequence, sequence.first_query + query_of(0), tile.head),
                     p.dq.token_stride, p.head_size, my_q, sequence.queries - query_of(0), dq,
                     tile.faulty ? NAN : p.scale);
}

}  // namespace ortops::cuda
