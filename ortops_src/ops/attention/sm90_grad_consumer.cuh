// The Hopper backward kernel's consumer warps. A step has five GEMMs: k x q^T and v x dy^T give the weights
// and their gradients, with a row for each key; those times dy and q add to dv and dk; and the gradients of
// both warpgroups, through shared memory, times k give a part of dq.
#pragma once

#include "ops/attention/sm90_grad_work.cuh"

namespace ortops::cuda::sm90 {

template <typename Tile>
class GradConsumer {
  using T = typename Tile::T;
  using Task = GradTask<Tile::kKeys>;
  static constexpr bool kWide = Tile::kWide;
  static constexpr int kCols = kWide ? 32 : 64;            // of a warpgroup's scores
  static constexpr int kWidth = kWide ? 128 : Tile::kDim;  // of its dk and dv
  using Place = ByKey<kCols>;
  using Squares = Square<T>[kCols / 16];

 public:
  __device__ GradConsumer(const GradPipeline& p, GradShared<Tile>& shared, int warp)
      : p(p), shared(shared), warp(warp), group(warp / 4) {}

  __device__ __forceinline__ void run() {
    for (;; ++tasks) {
      shared.keys.wait_for_data(tasks);
      const Task& task = shared.task(tasks);
      if (!task.steps) return;
      take_keys(task);
      dk = dv = {};
      for (const unsigned end = steps + task.steps; steps != end; ++steps) run_step(task);
      shared.keys.release(tasks);
      if (!Tile::kHoldsKeys) shared.values.release(tasks);
      finish(task);
    }
  }

 private:
  static __device__ __forceinline__ void meet() {
    in_order([] { cutlass::arch::NamedBarrier::sync(Tile::kConsumers, 0); });
  }

  // The warp's keys, in 16s.
  __device__ __forceinline__ int slice() const { return kWide ? warp % 4 : warp; }
  __device__ __forceinline__ unsigned stage() const { return steps % Tile::kStages; }
  __device__ __forceinline__ auto& k() const { return shared.k[tasks % Tile::kKeyStages]; }

  // Padding and other sequences may hold NaN, which a weight of 0 would not remove.
  template <int kRows, typename Keeps>
  static __device__ __forceinline__ void clear_rows(Panel<T, kRows>* first, Panel<T, kRows>* second,
                                                    Keeps keeps) {
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < kRows; row += Tile::kConsumers / 8) {
      if (keeps(row)) continue;
      unrolled<Tile::kPanels>(
          [&](int i) { first[i].packs[row][threadIdx.x % 8] = second[i].packs[row][threadIdx.x % 8] = {}; });
    }
    publish_shared_stores();
    meet();
  }

  __device__ __forceinline__ void take_keys(const Task& task) {
    shared.values.wait_for_data(tasks);
    if (!task.seen.all())
      clear_rows(k(), shared.v, [&](int row) { return task.seen.words[row / 32] >> row % 32 & 1; });
    if constexpr (Tile::kHoldsKeys) {
      unrolled<4>([&](int i) {
        my_k[i] = k()[0].read_square(16 * warp, i), my_v[i] = shared.v[0].read_square(16 * warp, i);
      });
      finish_shared_loads();
      shared.values.release(tasks);
    }
  }

  __device__ __forceinline__ void run_step(const Task& task) {
    shared.queries.wait_for_data(steps);
    const GradStep& step = shared.step(steps);
    const int flags = step.flags;
    if (flags & GradStep::kOverruns)
      clear_rows(shared.q[stage()], shared.dy[stage()], [&](int row) { return row < step.rows; });

    Squares gradients;
    unrolled<Tile::kSlabs>([&](int slab) {
      if (slab) start_sum(gradients, shared.q[stage()], slab - 1, dk);
      run_slab(task, step, flags & GradStep::kMasked, slab, gradients);
    });
    publish_shared_stores();

    Fragment<kPanelCols> dq;
    if constexpr (kWide) {
      meet();
      start_wide_sum(shared.scores[1], shared.dy[stage()], dv);
      start_wide_sum(shared.scores[0], shared.q[stage()], dk);
      start_dq(0, dq);
      wait_for_wgmma<1>();
      shared.queries.release(steps);
      wait_for_wgmma<0>();
      hand_over(step, flags, 0, dq);
      start_dq(1, dq);
      wait_for_wgmma<0>();
      hand_over(step, flags, 1, dq);
    } else if constexpr (Tile::kV & 1) {
      start_sum(gradients, shared.q[stage()], Tile::kSlabs - 1, dk);
      meet();
      start_dq(0, dq);
      wait_for_wgmma<1>();
      shared.queries.release(steps);
      wait_for_wgmma<0>();
      hand_over(step, flags, 0, dq);
    } else {
      meet();
      start_dq(0, dq);
      start_sum(gradients, shared.q[stage()], Tile::kSlabs - 1, dk);
      wait_for_wgmma<1>();
      hand_over(step, flags, 0, dq);
      wait_for_wgmma<0>();
      shared.queries.release(steps);
    }
    pin(dk), pin(dv);
  }

  // Starts the slab's part of dv, and leaves the scores' gradients in registers and in shared memory.
  __device__ __forceinline__ void run_slab(const Task& task, const GradStep& step, bool masked, int slab,
                                           Squares& rounded) {
    const int first = kWide ? kCols * group : 64 * slab;
    Fragment<kCols> weights, gradients;
    start_scores(k(), my_k, shared.q[stage()], first, weights);
    start_scores(shared.v, my_v, shared.dy[stage()], first, gradients);
    const Place place{p, task.sequence, step.head, task.tile.first + 16 * slice(), step.query + first};
    const ColumnFacts fact{&shared.facts[stage()][0][first], Tile::kQueries};
    const auto pass_on_weights = [&] {
      Squares squares;
      round(weights, squares);
      if constexpr (kWide) {
        wait_for_scores_buffer();
        write_scores(1, squares);
      } else {
        start_sum(squares, shared.dy[stage()], slab, dv);
      }
    };

    if constexpr (Tile::kPlain) {
      wait_for_wgmma<1>();
      pin(weights);
      weights.for_all([&](float& weight, int, int eight, int odd) {
        weight = weight_of<true>(p, weight, fact(kShift, eight, odd), 0);
      });
      if (masked) place.apply_masks(weights);
      constexpr bool kEarly = !(Tile::kV & 2);
      if (kEarly) pass_on_weights();
      pin(weights);
      wait_for_wgmma<kEarly && !kWide>();
      pin(gradients);
      gradients.for_all([&](float& gradient, int half, int eight, int odd) {
        gradient = weights.at(half, eight, odd) * (gradient - fact(kMean, eight, odd));
      });
      if (!kEarly) pass_on_weights();
    } else {
      const typename Place::Dropped dropped(place);
      wait_for_wgmma<0>();
      pin(weights), pin(gradients);
      place.template differentiate<T>(dropped, fact, weights, gradients);
      if (masked) place.apply_masks(weights, gradients);
      pass_on_weights();
    }
    round(gradients, rounded);
    if (!kWide && slab == 0) wait_for_scores_buffer();
    write_scores(slab, rounded);
  }

  static __device__ __forceinline__ void round(Fragment<kCols>& scores, Squares& squares) {
    unrolled<kCols / 16>([&](int i) { squares[i] = square_of<T>(scores, i); });
  }

  // Both warpgroups have read it when they give back the chunks.
  __device__ __forceinline__ void wait_for_scores_buffer() {
    shared.sums.wait_for_release(steps * Tile::kUnits - 1);
  }

  __device__ __forceinline__ void write_scores(int panel, const Squares& squares) {
    unrolled<kCols / 16>([&](int i) {
      shared.scores[panel].slice(slice()).write_square((kWide ? 2 * group : 0) + i, squares[i]);
    });
  }

  // k x q^T, or v x dy^T, for the queries from `first` on.
  __device__ __forceinline__ void start_scores(const Panel<T, Tile::kKeys>* by_key, const Square<T>* held,
                                               const Panel<T, Tile::kQueries>* by_query, int first,
                                               Fragment<kCols>& scores) {
    const Operand a = Operand(by_key).down(kWide ? 0 : 64 * group), b = Operand(by_query).down(first);
    begin_wgmma();
    unrolled<Tile::kDim / 16>([&](int i) {
      const Operand part = b.moved(i / 4 * sizeof(*by_query) + i % 4 * 32);
      if constexpr (Tile::kHoldsKeys) {
        Wgmma<T, kCols>::times_transposed(held[i], part, scores, i > 0);
      } else {
        Wgmma<T, kCols>::times_transposed(a.moved(i / 4 * sizeof(*by_key) + i % 4 * 32), part, scores, i > 0);
      }
    });
    commit_wgmma();
  }

  // weights x dy, or gradients x q.
  __device__ __forceinline__ void start_sum(const Squares& scores, const Panel<T, Tile::kQueries>* by_query,
                                            int slab, Fragment<kWidth>& sums) {
    const Operand b = Operand(by_query).down(64 * slab);
    begin_wgmma();
    unrolled<kCols / 16>([&](int i) { Wgmma<T, kWidth>::times(scores[i], b.down(16 * i), sums, true); });
    commit_wgmma();
  }

  __device__ __forceinline__ void start_wide_sum(const Panel<T, Tile::kKeys>& scores,
                                                 const Panel<T, Tile::kQueries>* by_query,
                                                 Fragment<kWidth>& sums) {
    const Operand a(&scores), b(by_query + 2 * group);
    begin_wgmma();
    unrolled<4>([&](int i) { Wgmma<T, kWidth>::times(a.moved(32 * i), b.down(16 * i), sums, true); });
    commit_wgmma();
  }

  __device__ __forceinline__ void start_dq(int unit, Fragment<kPanelCols>& dq) {
    const Operand a(&shared.scores[Tile::chunk_row(group) / 64]), b(&k()[Tile::chunk_panel(unit, group)]);
    begin_wgmma();
    unrolled<Tile::kKeys / 16>(
        [&](int i) { Wgmma<T, kPanelCols>::transposed_times(a.down(16 * i), b.down(16 * i), dq, i > 0); });
    commit_wgmma();
  }

  // Gives a chunk of dq to its adder, or with the last tile of keys writes the result.
  __device__ __forceinline__ void hand_over(const GradStep& step, int flags, int own_unit,
                                            Fragment<kPanelCols>& dq) {
    const unsigned unit = steps * Tile::kUnits + own_unit;
    const int warp_row = warp % 4 * 16;
    SumChunk& chunk = shared.chunks[unit % 2][group];
    const auto for_each_pair = [&](auto visit) {
      unrolled<kPanelCols / 4>([&](int i) {
        visit(chunk.at(warp_row, i % 2, i / 2), dq.at(i % 2, i / 2, 0), dq.at(i % 2, i / 2, 1));
      });
    };
    pin(dq);
    shared.sums.wait_for_data(unit);
    if (flags & GradStep::kEndsSum) {
      const bool starts = flags & GradStep::kStartsSum;
      Fragment<kPanelCols> total;
      unrolled<kPanelCols / 4>([&](int i) {
        const float2 earlier = starts ? float2{} : chunk.at(warp_row, i % 2, i / 2);
        total.at(i % 2, i / 2, 0) = (earlier.x + dq.at(i % 2, i / 2, 0)) * p.scale;
        total.at(i % 2, i / 2, 1) = (earlier.y + dq.at(i % 2, i / 2, 1)) * p.scale;
      });
      const int row = Tile::chunk_row(group) + warp_row,
                col = Tile::chunk_panel(own_unit, group) * kPanelCols;
      store_fragment(total, reinterpret_cast<Panel<T, 16>&>(chunk.pairs[warp_row]),
                     static_cast<T*>(step.dq) + row * p.dq.token_stride + col, p.dq.token_stride,
                     step.rows - row, p.head_size - col);
    } else {
      for_each_pair([](float2& pair, float first, float second) { pair = {first, second}; });
    }
    publish_shared_stores();
    shared.sums.release(unit);
  }

  __device__ __forceinline__ void finish(const Task& task) {
    const Sequence& keys = task.tile.sequence;
    const int row = task.tile.first + 16 * slice(), col = kWide ? kWidth * group : 0;
    Panel<T, 16>& staging = shared.scores[0].slice(warp);
    const auto write = [&](const Tokens& to, Fragment<kWidth>& sums, float factor) {
      sums.for_all([&](float& sum, int, int, int) { sum *= factor; });
      store_fragment(sums, staging, head_at<T>(to, p, keys, keys.first_query + row, task.tile.head) + col,
                     to.token_stride, keys.queries - row, p.head_size - col);
    };
    wait_for_scores_buffer();
    write(p.dk, dk, p.scale);
    write(p.dv, dv, Tile::kPlain ? 1 : p.keep_scale);
    kWide ? meet() : __syncwarp();  // before scores overwrite the staging
  }

  const GradPipeline& p;
  GradShared<Tile>& shared;
  const int warp, group;
  unsigned tasks = 0, steps = 0;  // so far
  Square<T> my_k[4], my_v[4];     // with kHoldsKeys
  Fragment<kWidth> dk, dv;
};

}  // namespace ortops::cuda::sm90
