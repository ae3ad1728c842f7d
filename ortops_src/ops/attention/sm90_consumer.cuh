// The Hopper kernel's consumer warps. A warpgroup starts this step's q x k^T and the last step's weights x v,
// and forms this step's weights while they run. The steps go on across tasks, so the tensor cores never
// drain.
#pragma once

#include "ops/attention/scores.cuh"
#include "ops/attention/sm90_work.cuh"

namespace ortops::cuda::sm90 {

template <typename Tile>
class Consumer {
  using T = typename Tile::T;
  using Step = sm90::Step<Tile::kKeys>;
  using Softmax = OnlineSoftmax<Tile::kScores == Scores::kPlain || Tile::kScores == Scores::kAlibi>;
  static constexpr int kKeys = Tile::kKeys;
  // The wait for v hides behind the softmax, if the ring is deep enough to have it by then.
  static constexpr bool kEarlyValues = Tile::kStages > 2;

 public:
  __device__ Consumer(const Work& p, Shared<Tile>& shared, int warp) : p(p), shared(shared), warp(warp) {}

  __device__ __forceinline__ void run() {
    unsigned index = 0, task = ~0u;
    bool adds = false;  // the weights in hand are not their task's first
    for (int flags = wait_for_step(0), next; !(flags & Step::kStop); flags = next, ++index) {
      const bool starts = flags & Step::kFirst;
      if (starts) shared.queries.wait_for_data(++task);
      start_scores(task, index);
      if (!kEarlyValues && index) shared.values.wait_for_data(index - 1);
      start_values(index - 1, adds);  // at step 0 its result is dropped, which spares a copy of the loop

      wait_for_wgmma<1>();
      pin(scores);
      const int key = shared.step(index).key;
      apply_options(shared.task(task), index, flags);
      shared.keys.release(index);
      if (flags & Step::kLast) shared.queries.release(task);
      Softmax finished = softmax;
      if (starts) softmax = {};
      float factors[2] = {1, 1};
      const bool rose = raise_levels(starts, factors);
      weigh_in_turn();
      if (Tile::kScores == Scores::kAny && p.seed)
        apply_dropout(p, shared.task(task).tile, first_query(shared.task(task)), key, scores);
      pin(scores);
      // This loop also keeps ptxas from moving the wait for the wgmma up, to before the softmax.
      next = wait_for_step(index + 1);
      if (kEarlyValues) shared.values.wait_for_data(index);

      wait_for_wgmma<0>();
      pin(result);
      if (index) shared.values.release_operand(index - 1);
      unrolled<kKeys / 16>([&](int i) { weights[i] = square_of<T>(scores, i); });
      if (starts | rose) {
        if (!starts) {
          result.for_all([&](float& value, int half, int, int) { value *= factors[half]; });
        } else if (index) {
          finish(shared.task(task - 1), finished);
        }
      }
      adds = !starts;
    }

    if (warp < 4) turns.wait();
    if (!index) return;
    shared.values.wait_for_data(index - 1);
    start_values(index - 1, adds);
    wait_for_wgmma<0>();
    pin(result);
    finish(shared.task(task), softmax);
  }

 private:
  __device__ __forceinline__ int first_query(const Task& task) const { return task.tile.first + 16 * warp; }

  __device__ __forceinline__ int wait_for_step(unsigned index) {
    shared.keys.wait_for_data(index);
    return shared.step(index).flags;
  }

  __device__ __forceinline__ void start_scores(unsigned task, unsigned index) {
    const auto& q = shared.q[task % Tile::kQueryStages];
    const auto& k = shared.stages[index % Tile::kStages].k;
    const Operand my_q = Operand(q).down(warp / 4 * 64), all_k(k);
    begin_wgmma();
    unrolled<Tile::kDim / 16>([&](int i) {
      Wgmma<T, kKeys>::times_transposed(my_q.moved(i / 4 * sizeof(q[0]) + i % 4 * 32),
                                        all_k.moved(i / 4 * sizeof(k[0]) + i % 4 * 32), scores, i > 0);
    });
    commit_wgmma();
  }

  __device__ __forceinline__ void start_values(unsigned index, bool adds) {
    const Operand v(shared.v[index % Tile::kStages]);
    pin(result);
    begin_wgmma();
    unrolled<kKeys / 16>(
        [&](int i) { Wgmma<T, Tile::kDim>::times(weights[i], v.down(16 * i), result, adds || i > 0); });
    commit_wgmma();
  }

  __device__ __forceinline__ void apply_options(const Task& task, unsigned index, int flags) {
    const Step& step = shared.step(index);
    const int query = first_query(task);
    if constexpr (Tile::kScores == Scores::kTiledBias) add_tiled_bias(index);
    if constexpr (Tile::kScores == Scores::kAny) {
      scale_scores(p, scores);
      add_biases<T>(p, task.tile, query, step.key, scores);
    }
    if (flags & (Step::kHidesKeys | Step::kMasked)) {
      if (flags & Step::kHidesKeys) {
        hide_keys(step.seen, scores);
      } else if (p.tile_mask.rows.data) {
        apply_masks<true>(p, task.tile.sequence, task.keys, query, step.key, step.seen, scores);
      } else {
        apply_masks<false>(p, task.tile.sequence, task.keys, query, step.key, step.seen, scores);
      }
    }
    // After the masks, so that its instructions mix with those for the maximum.
    if constexpr (Tile::kScores == Scores::kAlibi) add_alibi(task.tile, task.slope, query, step.key, scores);
  }

  __device__ __forceinline__ void add_tiled_bias(unsigned index) {
    const auto add = [&](auto combine) {
      unrolled<kKeys / 16>([&](int i) {
        const Floats bias =
            to_floats(shared.stages[index % Tile::kStages].bias[i / 4].read_square(16 * warp, i % 4));
        unrolled<8>([&](int j) { combine(scores.values[2 * i + j / 4][j % 4], bias[j]); });
      });
    };
    if (p.bias_scale == 1) {
      add([&](float& score, float bias) { score = fmaf(score, p.scale, bias); });
    } else {
      add([&](float& score, float bias) { score = fmaf(score, p.scale, bias * p.bias_scale); });
    }
    finish_shared_loads();
  }

  // Whether the result needs the factors. Plain scores seldom raise a level, so a cheaper test comes first.
  __device__ __forceinline__ bool raise_levels(bool starts, float (&factors)[2]) {
    if (Tile::kScores == Scores::kPlain && !starts && !is_low &&
        !__any_sync(~0u, softmax.may_rise(p, scores)))
      return false;
    const bool rose = __any_sync(~0u, softmax.raise(p, scores));
    if (Tile::kScores == Scores::kPlain) is_low = __any_sync(~0u, softmax.is_low());
    factors[0] = softmax.shrink(0), factors[1] = softmax.shrink(1);
    return rose;
  }

  // Two warps share each unit for exp2, and left alone they fall into step: both use it, and then both wait
  // for the wgmma. Taking turns at the first half keeps them apart. ptxas would move arithmetic across the
  // barriers, so what goes into the turn and what comes out of it pass through memory.
  __device__ __forceinline__ void weigh_in_turn() {
    const uint32_t slot = shared_address(&shared.staging[warp]) + threadIdx.x % 32 * sizeof(float2);
    const auto put = [&](float first, float second) {
      asm volatile("st.volatile.shared.v2.f32 [%0], {%1, %2};" ::"r"(slot), "f"(first), "f"(second)
                   : "memory");
    };
    float upper, lower;
    put(softmax.shift(0), softmax.shift(1));
    turns.wait();
    asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(upper), "=f"(lower)
                 : "r"(slot)
                 : "memory");
    const float sum = softmax.weigh(p, 0, upper, scores);
    put(sum, sum);
    turns.pass();
    softmax.weigh(p, 1, lower, scores);
  }

  __device__ __forceinline__ void finish(const Task& task, Softmax& finished) {
    const int query = first_query(task), rows = task.tile.sequence.queries - query;
    T* const y = static_cast<T*>(task.y) + 16 * warp * p.y.token_stride;
    finished.finish(p, task.tile, query, result);
    store_fragment(result, shared.staging[warp], y, p.y.token_stride, rows, p.head_size);
    __syncwarp();  // the staging panel holds the next turn's slots
  }

  const Work& p;
  Shared<Tile>& shared;
  const int warp;
  const Turns<Tile::kGroups, 32> turns;
  Softmax softmax;
  bool is_low = false;  // for a row of the warp
  Fragment<kKeys> scores = {};
  Square<T> weights[kKeys / 16] = {};
  Fragment<Tile::kDim> result = {};
};

}  // namespace ortops::cuda::sm90
