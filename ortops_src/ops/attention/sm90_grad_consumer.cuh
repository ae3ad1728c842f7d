// The Hopper backward kernel's consumer warps. A step has five GEMMs: k x q^T and v x dy^T give the weights
// and their gradients, with a row for each key; those times dy and q add to dv and dk; and the gradients of
// both warpgroups, through shared memory, times k give a part of dq.
//
// The warpgroups take the tensor cores in turn, twice for each slab. One does its arithmetic during the
// other's turn: the weights before v x dy^T and dv, and their gradients before dk, dq and the next k x q^T.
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
  using Scores = GradScores<T, kCols, Tile::kOptions>;
  using Squares = typename Scores::Squares;
  // After those of the turns. The last has one for each warpgroup.
  enum NamedBarrier { kMeeting = 2, kScoresWritten };

 public:
  __device__ GradConsumer(const GradPipeline& p, GradShared<Tile>& shared, int warp)
      : p(p), shared(shared), warp(warp), group(warp / 4) {}

  __device__ __forceinline__ void run() {
    if (p.seed) {
      if (threadIdx.x == 0) shared.dropout_keys = PhiloxKeys(*p.seed);
      wait_at(kMeeting);
    }
    for (;; ++tasks) {
      shared.keys.wait_for_data(tasks);
      const Task& task = shared.task(tasks);
      if (!task.steps) break;
      take_keys(task);
      dk = dv = {};
      if constexpr (kWide) {
        for (const unsigned end = steps + task.steps; steps != end; ++steps) run_wide_step(task);
      } else {
        run_steps(task);
      }
      shared.keys.release(tasks);
      if (!Tile::kHoldsKeys) shared.values.release(tasks);
      finish(task);
    }
    if (group == 0) turns.wait();
  }

 private:
  static __device__ __forceinline__ void wait_at(int barrier) {
    in_order([&] { cutlass::arch::NamedBarrier::sync(Tile::kConsumers, barrier); });
  }

  template <typename Start>
  __device__ __forceinline__ void in_turn(Start start) {
    turns.wait();
    start();
    turns.pass();
  }

  // The warp's keys, in 16s.
  __device__ __forceinline__ int slice() const { return kWide ? warp % 4 : warp; }
  __device__ __forceinline__ auto& k() const { return shared.k[tasks % Tile::kKeyStages]; }
  __device__ __forceinline__ auto& q(unsigned step) const { return shared.q[step % Tile::kQueryStages]; }
  __device__ __forceinline__ auto& dy(unsigned step) const { return shared.dy[step % Tile::kDyStages]; }

  // For the scores of a step's queries from `first` on.
  __device__ __forceinline__ ByKey<kCols> place_of(const Task& task, unsigned index, int first) const {
    const GradStep& step = shared.step(index);
    return {p, task.sequence, step.head, task.tile.first + 16 * slice(), step.query + first};
  }
  __device__ __forceinline__ ColumnFacts facts_of(int first) const {
    return {&shared.facts[steps % Tile::kQueryStages][0][first], Tile::kQueries};
  }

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
    wait_at(kMeeting);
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

  __device__ __forceinline__ void take_queries(unsigned index) {
    shared.queries.wait_for_data(index);
    const GradStep& step = shared.step(index);
    if (!(step.flags & GradStep::kOverruns)) return;
    shared.upstream.wait_for_data(index);
    clear_rows(q(index), dy(index), [&](int row) { return row < step.rows; });
  }

  __device__ __forceinline__ void run_steps(const Task& task) {
    Scores scores(shared.dropout_keys);
    Fragment<kCols> weights;
    const auto start_weights = [&](unsigned index, int slab) {
      start_scores(k(), my_k, q(index), 64 * slab, weights);
    };
    // Only the narrowest heads leave registers to hold the bias during a turn.
    const auto start_bias_early = [&](unsigned index, int slab) {
      if (Tile::kHoldsKeys) scores.start_bias(place_of(task, index, 64 * slab));
    };
    take_queries(steps);
    start_bias_early(steps, 0);
    in_turn([&] { start_weights(steps, 0); });
    wait_for_wgmma<0>();

    for (const unsigned last = steps + task.steps - 1; steps != last + 1; ++steps) {
      const int flags = shared.step(steps).flags;
      unrolled<Tile::kSlabs>([&](int slab) {
        Squares rounded, gradients;
        Fragment<kCols> products;
        pin(weights);
        if (!Tile::kHoldsKeys) scores.start_bias(place_of(task, steps, 0));
        Scores::start_products(p, facts_of(64 * slab), products);
        scores.weigh(place_of(task, steps, 64 * slab), facts_of(64 * slab), flags & GradStep::kMasked,
                     weights, rounded);
        pin(weights);
        if (slab == 0) shared.upstream.wait_for_data(steps);
        in_turn([&] {
          pin(products);
          start_scores(shared.v, my_v, dy(steps), 64 * slab, products, true);
          start_sum(rounded, dy(steps), slab, dv);
        });

        wait_for_wgmma<1>();
        pin(products);
        scores.differentiate(p, facts_of(64 * slab), weights, products);
        pin(products);
        if (slab == 0) wait_for_scores_buffer();
        wait_for_wgmma<0>();  // first, so that the gradients can have the rounded weights' registers
        pin(products);
        Scores::round(products, gradients);
        write_scores(slab, gradients);
        if (slab + 1 < Tile::kSlabs) {
          start_bias_early(steps, slab + 1);
          in_turn([&] { start_sum(gradients, q(steps), slab, dk), start_weights(steps, slab + 1); });
          return wait_for_wgmma<0>();
        }

        publish_shared_stores();
        in_order([&] { cutlass::arch::NamedBarrier::arrive(Tile::kConsumers, kScoresWritten + group); });
        shared.upstream.release(steps);
        // After the last step the next weights are dropped, which spares a copy of the turn.
        const unsigned next = steps + (steps != last);
        if (steps != last) take_queries(next);
        start_bias_early(next, 0);
        Fragment<kPanelCols> dq;
        in_turn([&] {
          start_sum(gradients, q(steps), slab, dk);
          wait_at(kScoresWritten + 1 - group);
          start_dq(0, dq);
          start_weights(next, 0);
        });
        wait_for_wgmma<1>();
        hand_over(task, 0, dq);
        wait_for_wgmma<0>();
        shared.queries.release(steps);
      });
      pin(dk), pin(dv);
    }
  }

  // Both warpgroups need all of the weights here, so they run side by side.
  __device__ __forceinline__ void run_wide_step(const Task& task) {
    const int first = kCols * group;
    Scores scores(shared.dropout_keys);
    Fragment<kCols> weights, products;
    Squares rounded;
    take_queries(steps);
    Scores::start_products(p, facts_of(first), products);
    pin(products);
    start_scores(k(), my_k, q(steps), first, weights);
    shared.upstream.wait_for_data(steps);
    start_scores(shared.v, my_v, dy(steps), first, products, true);
    scores.start_bias(place_of(task, steps, first));
    wait_for_wgmma<1>();
    pin(weights);
    scores.weigh(place_of(task, steps, first), facts_of(first), shared.step(steps).flags & GradStep::kMasked,
                 weights, rounded);
    wait_for_scores_buffer();
    write_scores(1, rounded);
    wait_for_wgmma<0>();
    pin(products);
    scores.differentiate(p, facts_of(first), weights, products);
    Scores::round(products, rounded);
    write_scores(0, rounded);
    publish_shared_stores();
    wait_at(kMeeting);

    Fragment<kPanelCols> dq;
    start_wide_sum(shared.scores[0], q(steps), dk);
    start_wide_sum(shared.scores[1], dy(steps), dv);
    wait_for_wgmma<1>();
    shared.queries.release(steps);
    start_dq(0, dq);
    wait_for_wgmma<1>();
    shared.upstream.release(steps);
    wait_for_wgmma<0>();
    hand_over(task, 0, dq);
    start_dq(1, dq);
    wait_for_wgmma<0>();
    hand_over(task, 1, dq);
    pin(dk), pin(dv);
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
                                               Fragment<kCols>& scores, bool adds = false) {
    const Operand a = Operand(by_key).down(kWide ? 0 : 64 * group), b = Operand(by_query).down(first);
    begin_wgmma();
    unrolled<Tile::kDim / 16>([&](int i) {
      const Operand part = b.moved(i / 4 * sizeof(*by_query) + i % 4 * 32);
      if constexpr (Tile::kHoldsKeys) {
        Wgmma<T, kCols>::times_transposed(held[i], part, scores, adds || i > 0);
      } else {
        Wgmma<T, kCols>::times_transposed(a.moved(i / 4 * sizeof(*by_key) + i % 4 * 32), part, scores,
                                          adds || i > 0);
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
  __device__ __forceinline__ void hand_over(const Task& task, int own_unit, Fragment<kPanelCols>& dq) {
    const GradStep& step = shared.step(steps);
    const unsigned unit = steps * Tile::kUnits + own_unit;
    const int warp_row = warp % 4 * 16, flags = step.flags;
    SumChunk& chunk = shared.chunks[unit % 2][group];
    pin(dq);
    shared.sums.wait_for_data(unit);
    if (flags & GradStep::kEndsSum) {
      Fragment<kPanelCols> total;
      unrolled<kPanelCols / 4>([&](int i) {
        const float2 earlier = flags & GradStep::kStartsSum ? float2{} : chunk.at(warp_row, i % 2, i / 2);
        total.at(i % 2, i / 2, 0) = (earlier.x + dq.at(i % 2, i / 2, 0)) * p.scale;
        total.at(i % 2, i / 2, 1) = (earlier.y + dq.at(i % 2, i / 2, 1)) * p.scale;
      });
      const int row = Tile::chunk_row(group) + warp_row,
                col = Tile::chunk_panel(own_unit, group) * kPanelCols;
      store_fragment(
          total, reinterpret_cast<Panel<T, 16>&>(chunk.pairs[warp_row]),
          head_at<T>(p.dq, p, task.sequence, task.sequence.first_query + step.query + row, step.head) + col,
          p.dq.token_stride, step.rows - row, p.head_size - col);
    } else {
      unrolled<kPanelCols / 4>([&](int i) {
        chunk.at(warp_row, i % 2, i / 2) = {dq.at(i % 2, i / 2, 0), dq.at(i % 2, i / 2, 1)};
      });
    }
    publish_shared_stores();
    shared.sums.release(unit);
  }

  __device__ __forceinline__ void finish(const Task& task) {
    const Sequence& keys = task.tile.sequence;
    const int row = task.tile.first + 16 * slice(), col = kWide ? kWidth * group : 0;
    Panel<T, 16>& staging = shared.scores[0].slice(warp);
    const int token = keys.first_query + row, rows = keys.queries - row, cols = p.head_size - col;
    const auto write = [&](const Tokens& to, const Tokens& parts, Fragment<kWidth>& sums, float factor) {
      sums.for_all([&](float& sum, int, int, int) { sum *= factor; });
      if (p.parts == 1)
        return store_fragment(sums, staging, head_at<T>(to, p, keys, token, task.tile.head) + col,
                              to.token_stride, rows, cols);
      unrolled<2>([&](int half) {
        float* const mine =
            head_at<float>(parts, p, keys, token + fragment_row(half), task.tile.head) + col + fragment_col();
        unrolled<sums.kEights>([&](int i) {
          if (fragment_row(half) < rows && 8 * i < cols)
            *reinterpret_cast<float2*>(mine + 8 * i) = {sums.at(half, i, 0), sums.at(half, i, 1)};
        });
      });
    };
    wait_for_scores_buffer();
    write(p.dk, p.dk_parts, dk, p.scale);
    write(p.dv, p.dv_parts, dv, p.keep_scale);
    kWide ? wait_at(kMeeting) : __syncwarp();  // before scores overwrite the staging
  }

  const GradPipeline& p;
  GradShared<Tile>& shared;
  const int warp, group;
  const Turns<2, kWarpgroupThreads> turns;
  unsigned tasks = 0, steps = 0;  // so far
  Square<T> my_k[4], my_v[4];     // with kHoldsKeys
  Fragment<kWidth> dk, dv;
};

}  // namespace ortops::cuda::sm90
