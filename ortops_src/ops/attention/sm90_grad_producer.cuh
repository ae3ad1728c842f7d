// The Hopper backward kernel's producer warp. It takes tiles of keys, walks over their queries, and starts
// the TMA loads.
//
// A tile of keys waits for the one before it at each sum of dq. That cannot deadlock, as a tile with an
// earlier ticket is in a block that runs. It seldom waits, as all walk from the last query down, and so stay
// in step.
#pragma once

#include "ops/attention/sm90_grad_work.cuh"

namespace ortops::cuda::sm90 {

template <typename Tile>
class GradProducer {
  using T = typename Tile::T;
  using Task = GradTask<Tile::kKeys>;
  static constexpr int kKeys = Tile::kKeys, kQueries = Tile::kQueries;

 public:
  __device__ GradProducer(const GradPipeline& p, GradShared<Tile>& shared) : p(p), shared(shared) {}

  __device__ __forceinline__ void run() {
    while (true) {
      unsigned ticket;
      if (is_first_lane()) ticket = atomicAdd(p.tickets, 1);
      ticket = __shfl_sync(~0u, ticket, 0);
      if (ticket >= unsigned(p.key_schedule.blocks())) break;
      const QueryTile tile = p.key_schedule.template tile_of<kKeys>(p.by_key, ticket);
      if (tile.first >= tile.sequence.queries) continue;
      // The record stands in for registers, of which this warp has few.
      Task& task = shared.task(tasks);
      if (is_first_lane())
        task = {tile, tile.faulty ? Sequence{} : sequence_at(p, tile.sequence.index), tile.head / p.parts};
      __syncwarp();
      produce(task);
      __syncwarp();
    }

    if (!is_first_lane()) return;
    shared.task(tasks).steps = 0;
    shared.keys.wait_for_room(tasks);
    shared.keys.full_of(tasks).arrive();
    if (steps) shared.queries.wait_for_release(steps - 1);
    for (unsigned index = steps; index < steps + 2; ++index) {  // one for each adder
      shared.records.wait_for_room(index);
      shared.step(index).flags = GradStep::kStop;
      shared.records.full_of(index).arrive();
    }
  }

 private:
  __device__ __forceinline__ int group() const { return p.heads / p.by_key.heads; }
  __device__ __forceinline__ int batch_of(const Task& task) const {
    return p.query_starts.data ? 0 : task.sequence.index;
  }

  __device__ __forceinline__ void produce(Task& task) {
    const QueryWalk<kKeys, kQueries> walk(p, task.sequence, 0, task.tile.first);
    const int key_tile = task.tile.first / kKeys, lane = threadIdx.x % 32;
    // The heads of a group take turns, so that the tiles of keys stay in step.
    const int top = walk.some.end + kQueries - 1 & -kQueries,
              pairs = (top - walk.some.begin) / kQueries * group();
    const auto query_of = [&](int pair) { return top - kQueries - pair / group() * kQueries; };
    const auto head_of = [&](int pair) { return task.tile.head * group() + pair % group(); };
    const auto index_of = [&](int pair) {
      return p.query_schedule.template index_of<kQueries>(p, task.sequence, head_of(pair), query_of(pair));
    };
    const auto span_of = [&](int pair) { return pair < pairs ? p.spans[index_of(pair)] : KeySpan{}; };
    const auto visits = [&](KeySpan span) {
      return __ballot_sync(~0u, span.begin <= key_tile && key_tile < span.end);
    };

    int count = 0;
    for (int first = 0; first < pairs; first += 32) count += __popc(visits(span_of(first + lane)));
    if (!count) return p.parts == 1 ? fill<T>(task, p.dk, p.dv) : fill<float>(task, p.dk_parts, p.dv_parts);
    const Bits seen = keys_seen(task, walk.some);
    const bool masks_all = !seen.all() || p.tile_mask.any.head_stride;
    if (is_first_lane()) {
      task.seen = seen, task.steps = count;
      if (!Tile::kHoldsKeys && tasks) prefetch_keys(task);
    }
    __syncwarp();

    // Each lane prepares a step, as one after the other would take longer than the consumers do.
    for (int first = 0; first < pairs; first += 32) {
      const KeySpan span = span_of(first + lane);
      const int query = query_of(first + lane), head = head_of(first + lane);
      const int rows = min(task.sequence.queries - query, kQueries);
      const int flags = GradStep::kMasked * (masks_all || !walk.all_count(query)) |
                        GradStep::kOverruns * (p.query_starts.data && rows < kQueries) |
                        GradStep::kStartsSum * (span.begin == key_tile) |
                        GradStep::kEndsSum * (span.end == key_tile + 1);
      const GradStep step{row_index(p, task.sequence, head) + query,
                          flags,
                          head,
                          query,
                          rows,
                          key_tile,
                          index_of(first + lane)};
      for (uint32_t left = visits(span); left; left &= left - 1, ++steps, count = 0) {
        if (lane == __ffs(left) - 1) {
          start_step(task, step);
          if (count) start_keys(task);  // after the first step, whose buffers are free sooner
        }
        __syncwarp();
      }
    }
    ++tasks;
  }

  template <typename Element>
  __device__ __forceinline__ void fill(const Task& task, const Tokens& dk, const Tokens& dv) const {
    fill_rows<Tile::kDim, Element>(dk, p, task.tile, kKeys, threadIdx.x % 32, 32);
    fill_rows<Tile::kDim, Element>(dv, p, task.tile, kKeys, threadIdx.x % 32, 32);
  }

  // The keys that any of these queries sees, in any head. The others may hold NaN.
  __device__ __forceinline__ Bits<kKeys> keys_seen(const Task& task, QueryRange queries) const {
    const Sequence& sequence = task.sequence;
    const Broadcast& any = p.tile_mask.any;
    const int begin = sequence.keys_of(p, 0).begin, end = sequence.keys_of(p, sequence.queries - 1).end;
    Bits<kKeys> seen;
    unrolled<seen.kWords>([&](int word) {
      const int key = task.tile.first + 32 * word + threadIdx.x % 32;
      seen.words[word] = __ballot_sync(~0u, begin <= key && key < end);
    });
    if (!any.data) return seen;

    Bits<kKeys> unseen = seen;
    const int heads = any.head_stride ? group() : 1;
    const int tiles = any.query_stride ? ceil_div(queries.end - queries.begin, kQueries) : 1;
    for (int i = tiles * heads - 1; i >= 0; --i) {
      const uint8_t* row = static_cast<const uint8_t*>(any.data) +
                           any.offset(sequence.index, task.tile.head * group() + i % heads,
                                      queries.begin / kQueries + i / heads);
      uint32_t left = 0;
      unrolled<seen.kWords>([&](int word) {
        const int key = min(task.tile.first + 32 * word + int(threadIdx.x % 32), any.keys - 1);
        left |= unseen.words[word] &= ~__ballot_sync(~0u, __ldg(row + key));
      });
      if (!left) break;
    }
    unrolled<seen.kWords>([&](int word) { seen.words[word] &= ~unseen.words[word]; });
    return seen;
  }

  __device__ __forceinline__ void prefetch_keys(const Task& task) const {
    const int token = task.sequence.first_key + task.tile.first;
    unrolled<Tile::kPanels>([&](int i) {
      for (const TensorMap* map : {&p.k_map, &p.v_map})
        prefetch_box(*map, i * kPanelCols, token, task.kv_head, batch_of(task));
    });
  }

  template <int kRows>
  __device__ __forceinline__ void start_tile(const Task& task, const TensorMap& map, Barrier& arrival,
                                             Panel<T, kRows> (&to)[Tile::kPanels], int token,
                                             int head) const {
    unrolled<Tile::kPanels>(
        [&](int i) { start_box(map, arrival, &to[i], i * kPanelCols, token, head, batch_of(task)); });
  }

  __device__ __forceinline__ void start_keys(const Task& task) {
    const int token = task.sequence.first_key + task.tile.first;
    shared.keys.wait_for_room(tasks);
    shared.keys.full_of(tasks).arrive_and_expect(sizeof(shared.k[0]));
    start_tile(task, p.k_map, shared.keys.full_of(tasks), shared.k[tasks % Tile::kKeyStages], token,
               task.kv_head);
    shared.values.wait_for_room(tasks);
    shared.values.full_of(tasks).arrive_and_expect(sizeof(shared.v));
    start_tile(task, p.v_map, shared.values.full_of(tasks), shared.v, token, task.kv_head);
  }

  __device__ __forceinline__ void start_step(const Task& task, const GradStep& step) {
    const unsigned stage = steps % Tile::kQueryStages;
    const int token = task.sequence.first_query + step.query;
    auto& facts = shared.facts[stage];
    Barrier& arrival = shared.queries.full_of(steps);
    shared.records.wait_for_room(steps);
    shared.queries.wait_for_room(steps);
    shared.step(steps) = step;
    arrival.arrive_and_expect(sizeof(shared.q[0]) + sizeof(facts));
    start_tile(task, p.q_map, arrival, shared.q[stage], token, step.head);
    start_bytes(p.tile_facts + int64_t{step.span} * (sizeof(facts) / sizeof(float)), arrival, facts,
                sizeof(facts));
    shared.records.full_of(steps).arrive();

    shared.upstream.wait_for_room(steps);
    shared.upstream.full_of(steps).arrive_and_expect(sizeof(shared.dy[0]));
    start_tile(task, p.dy_map, shared.upstream.full_of(steps), shared.dy[steps % Tile::kDyStages], token,
               step.head);
  }

  const GradPipeline& p;
  GradShared<Tile>& shared;
  unsigned tasks = 0, steps = 0;  // so far
};

}  // namespace ortops::cuda::sm90
