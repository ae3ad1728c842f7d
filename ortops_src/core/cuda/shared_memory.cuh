// Shared memory by its 32-bit addresses. A kernel that is short enough for single instructions to count works
// these out before its turn, where the compiler would form a pointer's address again at each use.
#pragma once

#include "core/cuda/pack.cuh"

namespace ortops::cuda {

// The value, which the compiler must then compute here, and keep.
template <typename T>
__device__ __forceinline__ T pinned(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

template <typename T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), alignof(T)));
}

}  // namespace ortops::cuda
