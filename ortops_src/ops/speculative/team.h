// Those who work on one request: a block's threads on a GPU, and one thread on the CPU.
#pragma once

#include "core/math.h"

namespace ortops::team {

// Calls body(i) for each i below `count`. All calls are done, and visible to the team, on return.
template <typename Body>
ORTOPS_ANY_DEVICE void for_each(int count, Body body) {
#ifdef __CUDA_ARCH__
  for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
  __syncthreads();
#else
  for (int i = 0; i < count; ++i) body(i);
#endif
}

// Raises a value that several calls may write, and gives the earlier one.
ORTOPS_ANY_DEVICE int raise(int& value, int to) {
#ifdef __CUDA_ARCH__
  return atomicMax(&value, to);
#else
  const int earlier = value;
  if (to > value) value = to;
  return earlier;
#endif
}

}  // namespace ortops::team
