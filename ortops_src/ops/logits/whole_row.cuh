// For kernels in which one thread block has a whole row of logits.
#pragma once

#include "core/cuda/launch.cuh"

namespace ortops::whole_row {

constexpr int kWarps = 32, kThreads = 32 * kWarps;

// Gives every thread the combination of all their values. `of_warp` is shared, with a value for each lane.
template <typename Value, typename Combine>
__device__ __forceinline__ Value over_block(Value* of_warp, Value value, Combine combine) {
  const auto over_warp = [&](Value own) {
    for (int offset = 16; offset; offset /= 2) own = combine(own, __shfl_xor_sync(~0u, own, offset));
    return own;
  };
  value = over_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return over_warp(of_warp[threadIdx.x % 32]);
}

}  // namespace ortops::whole_row
