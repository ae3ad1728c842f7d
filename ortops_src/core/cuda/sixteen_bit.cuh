// mma.sync on fp16 and bf16.
#pragma once

#include "core/cuda/pack.cuh"

namespace ortops::cuda {

// sums [16, 8] += a [16, 16] x b [8, 16]^T
template <typename T>
__device__ __forceinline__ void mma_16bit(float (&sums)[4], const uint32_t* a, const uint32_t* b) {
#define ORTOPS_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    ORTOPS_MMA("f16");
  } else {
    ORTOPS_MMA("bf16");
  }
#undef ORTOPS_MMA
}

}  // namespace ortops::cuda
