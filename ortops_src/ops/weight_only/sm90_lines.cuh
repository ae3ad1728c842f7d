// How both Hopper kernels fill their ring of the weight's lines.
#pragma once

#include "core/cuda/sm90_tiles.cuh"

namespace ortops::cuda::weight_only {

// By one thread, for the rows from first_row(half) on. A weight that is read once should not push x out of
// L2.
template <typename Memory, typename FirstRow>
__device__ __forceinline__ void start_line(const TensorMap& weight_map, Memory& shared, unsigned item,
                                           int line, bool is_read_once, FirstRow first_row) {
  Barrier& arrival = shared.line_ring.full_of(item);
  shared.line_ring.wait_for_room(item);
  arrival.arrive_and_expect(sizeof(shared.lines[0]));
  unrolled<2>([&](int half) {
    start_box(is_read_once ? kEarlyEviction : kNormalEviction, weight_map, arrival,
              &shared.lines[item % Memory::kLines][half], line * kPanelCols, first_row(half));
  });
}

}  // namespace ortops::cuda::weight_only
