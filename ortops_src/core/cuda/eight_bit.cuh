// mma.sync on int8 and fp8. Counted in bytes, its operands are laid out as those of 16 bits are.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace ortops::cuda {

// The accumulator of an MMA on T. The integer is signed; CuTe's instructions take it as unsigned.
template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, int8_t>, uint32_t, float>;

__device__ __forceinline__ float value_of_sum(uint32_t sum) { return static_cast<int32_t>(sum); }
__device__ __forceinline__ float value_of_sum(float sum) { return sum; }

// sums [16, 8] += a [16, 32] x b [8, 32]^T, in int8
__device__ __forceinline__ void mma_8bit(uint32_t (&sums)[4], const uint32_t* a, const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same in fp8. Its tensor cores keep fewer bits than fp32, so the running sums stay out of them.
__device__ __forceinline__ void mma_8bit(float (&sums)[4], const uint32_t* a, const uint32_t* b) {
#if __CUDA_ARCH__ >= 890
  float part[4];
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%10, %10, %10, %10};"
      : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(0.0f));
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += part[i];
#else
  __trap();  // require_fp8 refuses the launch
#endif
}

template <typename Params>
void require_fp8(void (*kernel)(Params)) {
  require_fp8_gpu();
  require_fp8_code(attributes_of(kernel));
}

}  // namespace ortops::cuda
