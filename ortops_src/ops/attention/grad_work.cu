// Prepares the backward pass, and adds up the weights of the rows whose log-sum-exp has lost its sum.
#include "ops/attention/grad_facts.cuh"
#include "ops/attention/grad_tile_pair.cuh"

namespace ortops::cuda {
namespace {

struct ExcessWork : GradWork {
  Schedule schedule;
};

// Nearly every block only writes zeros.
template <typename T, typename Pair = TilePair<T>>
__global__ void __launch_bounds__(Pair::Tile::kThreads) attention_excess_kernel(const ExcessWork p) {
  take_turn();
  const QueryTile tile = p.schedule.tile_of<Pair::kQueries>(p, blockIdx.x);
  if (tile.first >= tile.sequence.queries) return;
  const Pair pair(p, tile);
  const auto is_present = [&](int half) { return pair.query() + fragment_row(half) < tile.sequence.queries; };
  const auto row_of = [&](int half) {
    return row_index(p, tile.sequence, tile.head) + pair.query() + fragment_row(half);
  };
  float lse[2], sums[2] = {};
  unrolled<2>([&](int half) { lse[half] = is_present(half) ? p.lse[row_of(half)] : 0; });

  if (__syncthreads_or(has_lost_its_sum(lse[0]) || has_lost_its_sum(lse[1]))) {
    for (int key = pair.keys().begin / Pair::kKeys * Pair::kKeys; key < pair.keys().end; key += Pair::kKeys) {
      typename Pair::Scores scores = {};
      pair.multiply(key, scores);
      scale_scores(p, scores[0]);
      add_biases<T>(p, tile, pair.query(), key, scores[0]);
      pair.hide(key, scores[0]);
      scores[0].for_all(
          [&](float score, int half, int, int) { sums[half] += weight_of<false>(p, score, lse[half], 0); });
    }
  }
  unrolled<2>([&](int half) {
    const float sum = sum_fragment_row(sums[half]);
    if (is_present(half) && fragment_col() == 0)
      p.facts[kExcess * p.rows + row_of(half)] = has_lost_its_sum(lse[half]) ? log2f(sum) : 0;
  });
}

}  // namespace

GradWork prepare_grad(const AttentionGradParams& p, bool plain, int tile_queries, int tile_keys,
                      int key_heads, Context& context) {
  const int bytes = float_bytes(p.dtype), facts = plain ? kRowFacts<true> : kRowFacts<false>;
  const int64_t rows = stored_batch(p) * p.heads * p.queries;
  AttentionParams by_key = mirrored(p);
  by_key.heads = key_heads;
  const GradWork work{p,
                      prepare_mask(p, tile_queries, context),
                      tile_queries,
                      static_cast<float*>(context.scratch(facts * rows * sizeof(float))),
                      rows,
                      Schedule(p, tile_queries, bytes, context),
                      by_key,
                      Schedule(by_key, tile_keys, bytes, context, Schedule::Longest::kFirst)};
  if (plain || !rows) return work;
  dispatch_float(p.dtype, [&]<typename T>() {
    using Tile = typename TilePair<T>::Tile;
    const ExcessWork excess{work, Schedule(p, Tile::kRows, bytes, context)};
    launch(attention_excess_kernel<T>, excess.schedule.blocks(), Tile::kThreads, stream_of(context), excess,
           Tile::shared_bytes(2) / 2, Start::kEarly);
  });
  return work;
}

}  // namespace ortops::cuda
