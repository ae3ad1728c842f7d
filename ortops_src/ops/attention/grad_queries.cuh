// The kernel for dq and dbias. A block keeps tiles of q and dy, and passes over the keys as the forward
// kernel does.
#pragma once

#include "ops/attention/grad_work.cuh"

namespace ortops::cuda {

// The RowFacts of a thread's two rows of a fragment.
struct RowFacts {
  float values[2][3];
  __device__ __forceinline__ float& operator()(int half, RowFact fact) { return values[half][fact]; }
};

__device__ __forceinline__ float sum_fragment_row(float part) {
  part += __shfl_xor_sync(~0u, part, 1);
  return part + __shfl_xor_sync(~0u, part, 2);
}

// Rows past the sequence's end get weights of 0.
template <typename Tile, bool kPlain>
__device__ __forceinline__ RowFacts read_facts(const GradWork& p, const QueryTile& tile, int query) {
  using T = typename Tile::T;
  constexpr int kWidth = kFullPack<T>;
  RowFacts facts{};
  unrolled<2>([&](int half) {
    const int mine = min(query + fragment_row(half), tile.sequence.queries - 1),
              first = threadIdx.x % 4 * kWidth;
    const int64_t row = row_index(p, tile.sequence, tile.head) + mine;
    const T* y = head_at<T>(p.y, p, tile.sequence, tile.sequence.first_query + mine, tile.head);
    const T* dy = head_at<T>(p.dy, p, tile.sequence, tile.sequence.first_query + mine, tile.head);
    float mean = 0;
    unrolled<Tile::kDim / (4 * kWidth)>([&](int step) {
      const int col = first + 4 * kWidth * step;
      if (col >= p.head_size) return;
      const Floats a = to_floats(load<kWidth>(y + col)), b = to_floats(load<kWidth>(dy + col));
      unrolled<kWidth>([&](int i) { mean += a[i] * b[i]; });
    });
    mean = sum_fragment_row(mean) - (p.dlse ? __ldg(p.dlse + row) : 0);
    const float lse = __ldg(p.lse + row);
    const bool has_weights = query + fragment_row(half) == mine && lse != -INFINITY;
    facts(half, kShift) = has_weights ? lse * (kPlain ? kLog2E : 1) : INFINITY;
    facts(half, kMean) = has_weights ? mean : 0;
  });
  return facts;
}

// Several blocks may add to one value, so the order of the sum is not fixed.
template <int kKeys>
__device__ __forceinline__ void add_bias_gradient(const GradWork& p, const QueryTile& tile, int query,
                                                  int key, Fragment<kKeys>& gradients) {
  const auto add = [&](float* row, int eight, int odd, float value) {
    if (value)
      atomicAdd(row + min(key + fragment_col() + 8 * eight + odd, p.bias.keys - 1), p.bias_scale * value);
  };
  if (!p.bias.query_stride) {  // the warp's 16 rows first
    float* row = p.dbias + p.bias.offset(tile.sequence.index, tile.head, 0);
    return gradients.for_row(0, [&](float sum, int eight, int odd) {
      sum += gradients.at(1, eight, odd);
      unrolled<3>([&](int step) { sum += __shfl_xor_sync(~0u, sum, 4 << step); });
      if (fragment_row(0) == 0) add(row, eight, odd, sum);
    });
  }
  unrolled<2>([&](int half) {
    const int mine = min(query + fragment_row(half), tile.sequence.queries - 1);
    float* row = p.dbias + p.bias.offset(tile.sequence.index, tile.head, mine);
#if __CUDA_ARCH__ >= 900
    if (p.bias.keys % 2 == 0 && key + kKeys <= p.bias.keys) {
      return unrolled<kKeys / 8>([&](int eight) {
        const float2 pair{p.bias_scale * gradients.at(half, eight, 0),
                          p.bias_scale * gradients.at(half, eight, 1)};
        if (pair.x || pair.y)
          atomicAdd(reinterpret_cast<float2*>(row + key + fragment_col() + 8 * eight), pair);
      });
    }
#endif
    gradients.for_row(half, [&](float value, int eight, int odd) { add(row, eight, odd, value); });
  });
}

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

  // Calls body(key, stage, scores, slopes) for each tile of keys. The slopes are the softcap's derivatives.
  const auto for_each_tile = [&](auto before_first, auto body) {
    KeyWalk<kKeys> walk(keys);
    const auto fetch = [&](int key, int stage) {
      if (key >= keys.some.end) return;
      const Bits seen = walk.seen_in(key);  // the others may hold NaN, which a weight of 0 would not remove
      start_copy<Tile>(k_tile(stage), k_head + key * p.k.token_stride, p.k.token_stride, p.head_size, seen);
      start_copy<Tile>(v_tile(stage), v_head + key * p.v.token_stride, p.v.token_stride, p.head_size, seen);
    };
    int key = walk.first();
    fetch(key, 0);
    before_first();
    for (int stage = 0; key < keys.some.end; stage ^= Tile::kStages - 1) {
      const Bits seen = walk.seen_in(key);
      const int next = walk.after(key);
      finish_copies();
      if (Tile::kStages == 2) fetch(next, 1 - stage);
      Scores scores = {}, slopes;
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
      body(key, stage, scores, slopes);
      if (Tile::kStages == 1) __syncthreads(), fetch(next, 0);
      key = next;
    }
    finish_copies();
  };

  RowFacts facts[kSlices];
  const auto find_facts = [&] {
    unrolled<kSlices>([&](int i) { facts[i] = read_facts<Tile, kPlain>(p, tile, query_of(i)); });
  };
  const auto for_each_row = [&](auto visit) {
    unrolled<2 * kSlices>([&](int row) { visit(row / 2, row % 2); });
  };
  if constexpr (!kPlain) {
    find_facts();
    const auto is_lost = [&](int i, int half) {
      return facts[i](half, kShift) != INFINITY && has_lost_its_sum(facts[i](half, kShift));
    };
    bool any_lost = false;
    for_each_row([&](int i, int half) { any_lost |= is_lost(i, half); });
    if (__syncthreads_or(any_lost)) {
      for_each_tile([] {},
                    [&](int, int, Scores& scores, Scores&) {
                      for_each_row([&](int i, int half) {
                        scores[i].for_row(half, [&](float score, int, int) {
                          facts[i](half, kExcess) += weight_of<false>(p, score, facts[i](half, kShift), 0);
                        });
                      });
                    });
      for_each_row([&](int i, int half) {
        const float sum = sum_fragment_row(facts[i](half, kExcess));
        facts[i](half, kExcess) = is_lost(i, half) ? log2f(sum) : 0;
      });
    }
  }
  const auto publish_facts = [&] {
    if (kPlain) find_facts();  // while the first tile arrives
    for_each_row([&](int i, int half) {
      const int mine = query_of(i) + fragment_row(half);
      if (fragment_col() || mine >= sequence.queries) return;
      float* to = p.facts + row_index(p, sequence, tile.head) + mine;
      unrolled<kRowFacts<kPlain>>([&](int fact) { to[fact * p.rows] = facts[i].values[half][fact]; });
    });
  };

  Fragment<Tile::kDim> dq[kSlices] = {};
  for_each_tile(publish_facts, [&](int key, int stage, Scores& scores, Scores& slopes) {
    Scores gradients = {};
    WarpMma<Tile>::add_scores(dy_tile + warp_row * Tile::kPitch, v_tile(stage), gradients);
    unrolled<kSlices>([&](int i) {
      if (!kPlain && p.seed) apply_dropout(p, tile, query_of(i), key, gradients[i]);
      gradients[i].for_all([&](float& gradient, int half, int eight, int odd) {
        const float weight = weight_of<kPlain>(p, scores[i].at(half, eight, odd), facts[i](half, kShift),
                                               facts[i](half, kExcess));
        gradient = weight * ((kPlain ? gradient : gradient * p.keep_scale) - facts[i](half, kMean));
      });
      if (!kPlain && p.dbias) add_bias_gradient(p, tile, query_of(i), key, gradients[i]);
      if (!kPlain && p.softcap)
        gradients[i].for_all([&](float& gradient, int half, int eight, int odd) {
          gradient *= slopes[i].at(half, eight, odd);
        });
    });
    WarpMma<Tile>::add_values(gradients, k_tile(stage), dq);
  });
  store_result<Tile>(head_at<T>(p.dq, p, sequence, sequence.first_query + query_of(0), tile.head),
                     p.dq.token_stride, p.head_size, my_q, sequence.queries - query_of(0), dq,
                     tile.faulty ? NAN : p.scale);
}

}  // namespace ortops::cuda
