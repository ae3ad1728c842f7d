// A pack: N adjacent elements moved as one vectorised access, and their conversions to and from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace ortops::cuda {

template <int N>
struct Floats {
  float values[N];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ Floats& operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other[i];
    return *this;
  }

  __device__ Floats& operator*=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= other[i];
    return *this;
  }
};

// Kept as whole words, so that two 16-bit values share a register. N is 1, or fills whole 32-bit words.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  using Word =
      std::conditional_t<sizeof(T) * N >= 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
  static constexpr int kWords = sizeof(T) * N / sizeof(Word);
  Word words[kWords];
};

// The elements in a 16-byte access.
template <typename T>
constexpr int kFullPack = 16 / sizeof(T);

// Only for memory that the kernel does not write.
template <int N, typename T>
__device__ Pack<T, N> load(const T* from) {
  Pack<T, N> pack;
  if constexpr (sizeof(pack) >= 16) {
#pragma unroll
    for (int i = 0; i < pack.kWords; i += 4) {
      const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(from) + i / 4);
      pack.words[i] = loaded.x, pack.words[i + 1] = loaded.y, pack.words[i + 2] = loaded.z,
      pack.words[i + 3] = loaded.w;
    }
  } else {
    pack = *reinterpret_cast<const Pack<T, N>*>(from);
  }
  return pack;
}

// For memory that it may write.
template <int N, typename T>
__device__ Pack<T, N> load_mutable(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

// The N elements after the first `count`, which is below kFullPack. Registers cannot be indexed, so the words
// move down by each bit of the distance in turn.
template <int N, typename T>
__device__ Pack<T, N> without_first(Pack<T, N + kFullPack<T>> wide, int count) {
  const int bytes = count * sizeof(T);
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < pack.kWords + 2; ++i) wide.words[i] = bytes & 8 ? wide.words[i + 2] : wide.words[i];
#pragma unroll
  for (int i = 0; i < pack.kWords + 1; ++i) wide.words[i] = bytes & 4 ? wide.words[i + 1] : wide.words[i];
#pragma unroll
  for (int i = 0; i < pack.kWords; ++i)
    pack.words[i] = __funnelshift_r(wide.words[i], wide.words[i + 1], bytes % 4 * 8);
  return pack;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

template <typename T, int N>
__device__ void store(T* to, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <typename T, int N>
__device__ Floats<N> to_floats(const Pack<T, N>& pack) {
  Floats<N> floats;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint32_t word = pack.words[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, float>) {
      floats[i] = __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, __half>) {
      const __half2 pair = reinterpret_cast<const __half2&>(word);
      floats[i] = i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      floats[i] = __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    }
  }
  return floats;
}

// Rounds to nearest even. The 8-bit types saturate; NaN becomes 0 in int8.
template <typename T, int N>
__device__ Pack<T, N> to_pack(const Floats<N>& floats) {
  const auto at = [&](int i) { return i < N ? floats[i] : 0.0f; };
  Pack<T, N> pack;
#pragma unroll
  for (int w = 0; w < pack.kWords; ++w) {
    const int i = w * 4 / sizeof(T);
    uint32_t word;
    if constexpr (std::is_same_v<T, float>) {
      word = __float_as_uint(at(i));
    } else if constexpr (std::is_same_v<T, __half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(at(i + 1)), "f"(at(i)));
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(at(i + 1)), "f"(at(i)));
    } else if constexpr (std::is_same_v<T, int8_t>) {
      // Each instruction shifts its last operand up by 16 bits, and puts two bytes below it.
      asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, "
          "high; }"
          : "=r"(word)
          : "r"(__float2int_rn(at(i))), "r"(__float2int_rn(at(i + 1))), "r"(__float2int_rn(at(i + 2))),
            "r"(__float2int_rn(at(i + 3))));
    } else {
      static_assert(std::is_same_v<T, __nv_fp8_e4m3>);
      const uint32_t low = __nv_cvt_float2_to_fp8x2({at(i), at(i + 1)}, __NV_SATFINITE, __NV_E4M3);
      const uint32_t high = __nv_cvt_float2_to_fp8x2({at(i + 2), at(i + 3)}, __NV_SATFINITE, __NV_E4M3);
      word = low | high << 16;
    }
    pack.words[w] = word;
  }
  return pack;
}

// Unlike fmaxf and fminf, these keep a NaN.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace ortops::cuda
