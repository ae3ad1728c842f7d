// The Hopper backward kernel's two adders, which add up dq in the order of the tiles of keys. Each is one
// thread, and takes every other unit. A span's first tile stores its part, the next ones add theirs by TMA,
// and the last one loads the sum, from which its consumers write dq. So the sums need no zeros, and no pass
// of their own.
#pragma once

#include "ops/attention/sm90_grad_work.cuh"

namespace ortops::cuda::sm90 {

// Orders TMA's accesses to global memory with this thread's own.
__device__ __forceinline__ void fence_global_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ void wait_for_turn(const int* turn, int mine) {
  int current;
  do {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(current) : "l"(turn) : "memory");
  } while (current != mine);
  fence_global_copies();
}

__device__ __forceinline__ void start_adding(const float* shared, float* global, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

// Once this thread's copies have reached global memory.
__device__ __forceinline__ void pass_turn(int* turn, int next) {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
  fence_global_copies();
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(turn), "r"(next) : "memory");
}

template <typename Tile>
__device__ __forceinline__ void add_up_dq(const GradPipeline& p, GradShared<Tile>& shared, int adder) {
  for (unsigned unit = adder;; unit += 2) {
    const unsigned index = unit / Tile::kUnits;
    shared.records.wait_for_data(index);
    const GradStep step = shared.step(index);
    shared.records.release(index);
    if (step.flags & GradStep::kStop) return;

    const bool starts = step.flags & GradStep::kStartsSum, ends = step.flags & GradStep::kEndsSum;
    int* const turn = p.turns + int64_t{step.span} * Tile::kUnits + unit % Tile::kUnits;
    const auto for_each_chunk = [&](auto copy) {
      unrolled<2>([&](int group) {
        const int row = Tile::chunk_row(group), panel = Tile::chunk_panel(unit, group);
        if (row < step.rows && panel * kPanelCols < p.head_size)
          copy(p.dq_sums + (panel * p.rows + step.row + row) * kPanelCols,
               reinterpret_cast<float*>(&shared.chunks[adder][group]),
               min(step.rows - row, 64) * kPanelCols * int{sizeof(float)});
      });
    };

    Barrier& handed_out = shared.sums.full_of(unit);
    if (ends && !starts) {
      wait_for_turn(turn, step.key_tile);
      for_each_chunk([&](float* global, float* chunk, int bytes) {
        handed_out.expect(bytes);
        start_bytes(global, handed_out, chunk, bytes);
      });
    }
    handed_out.arrive();
    if (!ends && !starts) wait_for_turn(turn, step.key_tile);
    shared.sums.wait_for_release(unit);
    if (ends) continue;
    for_each_chunk([&](float* global, float* chunk, int bytes) {
      starts ? cute::SM90_BULK_COPY_S2G::copy(chunk, global, bytes) : start_adding(chunk, global, bytes);
    });
    pass_turn(turn, step.key_tile + 1);
  }
}

}  // namespace ortops::cuda::sm90
