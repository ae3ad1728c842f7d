// The Hopper kernel's producer warps. One takes tiles of queries, walks over their keys, and starts the TMA
// loads. Another clears the values that no query may see.
#pragma once

#include "ops/attention/sm90_work.cuh"

namespace ortops::cuda::sm90 {

template <typename T>
__device__ __forceinline__ T* result_of(const Work& p, const QueryTile& tile) {
  return head_at<T>(p.y, p, tile.sequence, tile.sequence.first_query + tile.first, tile.head);
}

// The results of a tile that sees no key.
template <typename Tile>
__device__ __forceinline__ void fill_results(const Work& p, const QueryTile& tile, int thread, int threads) {
  fill_rows<Tile::kDim, typename Tile::T>(p.y, p, tile, Tile::kRows, thread, threads);
  const int rows = min(tile.sequence.queries - tile.first, Tile::kRows);
  for (int row = thread; p.lse && row < rows; row += threads)
    p.lse[row_index(p, tile.sequence, tile.head) + tile.first + row] =
        tile.faulty ? NAN : sink_of(p, tile.head);
}

// The tokens that Schedule::trimmed leaves out. Two warps of each block take a share.
template <typename Tile>
__device__ __forceinline__ void fill_unpacked_rows(const Work& p) {
  if (!p.query_starts.data) return;
  const bool faulty = p.schedule.is_faulty(p);
  const int first = faulty ? 0 : p.query_starts[p.batch];
  const Sequence rest{0, first, 0, p.queries - first, 0, 0};
  const unsigned tiles = ceil_div(rest.queries, Tile::kRows) * p.heads;
  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x)
    fill_results<Tile>(p, {rest, int(index % p.heads), int(index / p.heads * Tile::kRows), faulty},
                       threadIdx.x % 64, 64);
}

template <typename Tile>
class Producer {
  using T = typename Tile::T;
  using Step = sm90::Step<Tile::kKeys>;

 public:
  __device__ Producer(const Work& p, Shared<Tile>& shared) : p(p), shared(shared) {}

  __device__ __forceinline__ void run() {
    // Or their latency would follow that of the cumulative lengths.
    if (p.key_lengths.data) asm volatile("prefetch.global.L1 [%0];" ::"l"(p.key_lengths.data));
    const Schedule schedule = p.schedule.trimmed<Tile::kRows>(p);
    for (unsigned block = blockIdx.x; block < unsigned(schedule.blocks());) {
      const auto draw = [&] {
        if (p.schedule.tickets() && is_first_lane()) block = atomicAdd(p.schedule.tickets(), 1);
      };
      const QueryTile tile = schedule.tile_of<Tile::kRows, true>(p, block);
      // A late draw balances better, and a short ring cannot wait for it.
      if (Tile::kStages <= 2) draw();
      if (tile.first < tile.sequence.queries) produce(tile);
      if (Tile::kStages > 2) draw();
      block = gridDim.x + __shfl_sync(~0u, block, 0);
    }
    if (!is_first_lane()) return;
    if (steps) start_values(steps - 1);
    shared.keys.wait_for_room(steps);
    shared.step(steps).flags = Step::kStop;
    shared.keys.full_of(steps).arrive();
    shared.values.wait_for_room(steps);
    shared.values_landed[steps % Tile::kStages].arrive();
  }

 private:
  __device__ __forceinline__ void produce(const QueryTile& tile) {
    const TileKeys keys = TileKeys::of(p, p.tile_mask, tile, Tile::kRows);
    KeyWalk<Tile::kKeys> walk(keys);
    int key = walk.first();
    if (key >= keys.some.end) return fill_results<Tile>(p, tile, threadIdx.x % 32, 32);

    const Sequence& sequence = tile.sequence;
    const int batch = is_packed(p) ? 0 : sequence.index, kv_head = tile.head / (p.heads / p.kv_heads);
    if (is_first_lane()) start_queries(tile, keys, batch);
    ++tasks;
    for (int flags = Step::kFirst; key < keys.some.end; flags = 0, ++steps) {
      const Bits seen = walk.seen_in(key).from(keys.some.begin - key);
      const int next = walk.after(key);
      const bool alike = keys.every.begin <= key && min(key + Tile::kKeys, keys.some.end) <= keys.every.end;
      if (!alike || !seen.all()) flags |= alike ? Step::kHidesKeys : Step::kMasked;
      if (next >= keys.some.end) flags |= Step::kLast;
      if (is_first_lane()) {
        start_keys({flags, key, seen, sequence.first_key + stored_key(p, sequence, key), kv_head, batch},
                   tile);
        if (steps) start_values(steps - 1);  // they are used a step after their keys
      }
      __syncwarp();
      key = next;
    }
  }

  __device__ __forceinline__ void start_queries(const QueryTile& tile, const TileKeys& keys, int batch) {
    shared.queries.wait_for_room(tasks);
    Barrier& arrival = shared.queries.full_of(tasks);
    auto& q = shared.q[tasks % Tile::kQueryStages];
    unrolled<Tile::kPanels>([&](int i) {
      start_box(p.q_map, arrival, &q[i], i * kPanelCols, tile.sequence.first_query + tile.first, tile.head,
                batch);
    });
    shared.task(tasks) = {
        tile, keys, result_of<T>(p, tile),
        Tile::kScores == Scores::kAlibi ? __fdividef(p.alibi_slopes[tile.head], p.scale) : 0};
    arrival.arrive_and_expect(sizeof(q));
  }

  __device__ __forceinline__ void start_keys(const Step& step, const QueryTile& tile) {
    shared.keys.wait_for_room(steps);
    Barrier& arrival = shared.keys.full_of(steps);
    auto& stage = shared.stages[steps % Tile::kStages];
    shared.step(steps) = step;
    arrival.arrive_and_expect(sizeof(stage));
    unrolled<Tile::kPanels>([&](int i) {
      start_box(p.k_map, arrival, &stage.k[i], i * kPanelCols, step.token, step.head, step.batch);
    });
    if constexpr (Tile::kScores == Scores::kTiledBias) {
      unrolled<Tile::kKeys / kPanelCols>([&](int i) {
        start_box(p.bias_map, arrival, &stage.bias[i], step.key + i * kPanelCols, tile.first,
                  p.bias.head_stride ? tile.head : 0, p.bias.batch_stride ? tile.sequence.index : 0);
      });
    }
  }

  __device__ __forceinline__ void start_values(unsigned index) {
    shared.values.wait_for_room(index);
    const Step& step = shared.step(index);
    Barrier& arrival = shared.values_landed[index % Tile::kStages];
    auto& v = shared.v[index % Tile::kStages];
    arrival.arrive_and_expect(sizeof(v));
    unrolled<Tile::kPanels>([&](int i) {
      start_box(p.v_map, arrival, &v[i], i * kPanelCols, step.token, step.head, step.batch);
    });
  }

  const Work& p;
  Shared<Tile>& shared;
  unsigned tasks = 0, steps = 0;  // so far
};

// Padding and other sequences may hold NaN, which a weight of 0 would not remove.
template <typename Tile>
__device__ __forceinline__ void clear_hidden_values(Shared<Tile>& shared) {
  const int lane = threadIdx.x % 32;
  for (unsigned index = 0;; ++index) {
    shared.values_landed[index % Tile::kStages].wait(index / Tile::kStages % 2);
    const auto& step = shared.step(index);
    if (step.flags & step.kStop) return;
    if (!step.seen.all()) {
      const Bits seen = step.seen;
      unrolled<seen.kWords>([&](int word) {
        unrolled<8>([&](int i) {
          if (seen.words[word] >> (4 * i + lane / 8) & 1) return;
          for (auto& panel : shared.v[index % Tile::kStages])
            panel.packs[32 * word + 4 * i + lane / 8][lane % 8] = {};
        });
      });
      in_order([] { cutlass::arch::fence_view_async_shared(); });
    }
    __syncwarp();
    if (lane == 0) shared.values.full_of(index).arrive();
    shared.values.release(index);  // for the step's record
  }
}

}  // namespace ortops::cuda::sm90
