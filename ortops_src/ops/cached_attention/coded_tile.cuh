// A decode warp's tile of an 8-bit KV cache, and its two GEMMs. Codes widen straight into fragments.
#pragma once

#include "core/cuda/widening.cuh"
#include "ops/attention/sm80_mma.cuh"

namespace ortops::cuda {

template <typename T, int kDim>
struct alignas(16) CodedTile {
  static constexpr int kKeys = 16;
  static constexpr int kPitch =
      kDim + 16;  // so that the same column of eight rows falls into different banks
  uint8_t k[kKeys][kPitch], v[kKeys][kPitch];
  Pack<T, 2> scales[kKeys];  // of a key and of its value
};

// cp.async for 4 or 8 bytes. Without `exists` they become zeros, and `from` is not read.
template <int kBytes>
__device__ __forceinline__ void start_small_copy(void* to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, skip; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(uint32_t{exists}), "n"(kBytes));
}

// Rounded once.
template <typename T>
__device__ __forceinline__ uint32_t pair_times(uint32_t pair, uint32_t factors) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  const Pair product = __hmul2_rn(reinterpret_cast<Pair&>(pair), reinterpret_cast<Pair&>(factors));
  return reinterpret_cast<const uint32_t&>(product);
}

// The fp8 codes in a word's even or odd bytes, times a pair of scales. Without an instruction for the
// conversion, a code's bits move to the low end of a wider exponent, and a factor makes up for that one's
// bias.
template <typename T>
__device__ __forceinline__ uint32_t scaled_fp8_pair(uint32_t word, int odd, uint32_t scales) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
#if __CUDA_ARCH__ >= 890
  if constexpr (kIsHalf)
    return pair_times<T>(widened_pair<T, __nv_fp8_e4m3>(__byte_perm(word, 0, 0x3120), odd).words[0], scales);
#endif
  constexpr int kShift = kIsHalf ? 1 : 4;
  constexpr uint32_t kFactors = kIsHalf ? 0x5c005c00 : 0x7b807b80;  // 2^8, or 2^120
  word <<= odd ? 0 : 8;
  const uint32_t low = (word & 0x80008000) | (word >> kShift & 0x7f007f00 >> kShift);
  // An fp16 scale is below 2^8, so it can take the factor, once for all of its codes.
  return kIsHalf ? pair_times<T>(low, pair_times<T>(scales, kFactors))
                 : pair_times<T>(pair_times<T>(low, kFactors), scales);
}

// Four adjacent codes, times their scale.
__device__ __forceinline__ Floats<4> scaled_codes(uint32_t word, float scale, bool are_values) {
  Floats<4> floats;
  unrolled<4>([&](int i) {
    const uint32_t top = word << (24 - 8 * i);
    const float value = __uint_as_float((top & 0x80000000) | (top >> 4 & 0x07f00000)) * 0x1p120f;
    floats[i] = (are_values ? value : float(int(top) >> 24)) * scale;
  });
  return floats;
}

// ldmatrix moves codes in pairs, so a thread gets four adjacent columns of each 16, where an MMA expects two
// and two. The queries' columns and the result's are in that order too.
template <typename Warp, typename T = typename Warp::T>
class CodedMma {
  static constexpr int kDim = Warp::kDim;
  using Tile = CodedTile<T, kDim>;

 public:
  __device__ __forceinline__ CodedMma(const T* q, float*) {
    unrolled<2>([&](int half) {
      unrolled<kDim / 16>([&](int step) {
        const Pack four =
            load_mutable<4>(q + fragment_row(half) * Warp::kPitch + 16 * step + 2 * fragment_col());
        q_[step].words[half] = four.words[0], q_[step].words[2 + half] = four.words[1];
      });
    });
  }

  __device__ __forceinline__ void add_scores(const Tile& tile, Fragment<16> (&scores)[1]) const {
    uint32_t scales[2];
    unrolled<2>([&](int eight) {
      scales[eight] = __byte_perm(tile.scales[fragment_row(eight)].words[0], 0, 0x1010);
    });
    unrolled<kDim / 32>([&](int pair) {
      const Square<T> codes = read_square<T>(own_row(tile.k) + 32 * pair);
      unrolled<4>([&](int i) {
        uint32_t keys[2];
        unrolled<2>([&](int half) {
          keys[half] = pair_times<T>(widened_pair<T, int8_t>(codes.words[i], half).words[0], scales[i % 2]);
        });
        mma_16bit<T>(scores[0].values[i % 2], q_[2 * pair + i / 2].words, keys);
      });
    });
  }

  // Of each 16 columns, the result's first eight are the even ones.
  __device__ __forceinline__ void add_values(Fragment<16> (&weights)[1], const Tile& tile,
                                             Fragment<kDim> (&result)[1]) const {
    const Square<T> a = square_of<T>(weights[0], 0);
    uint32_t scales[2];
    unrolled<2>([&](int eight) {
      const Pack<T, 2>* two = tile.scales + 8 * eight + fragment_col();
      scales[eight] = __byte_perm(two[0].words[0], two[1].words[0], 0x7632);
    });
    unrolled<kDim / 32>([&](int pair) {
      uint32_t codes[4];  // each has two columns of one key, and then those of the next
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes[0]), "=r"(codes[1]), "=r"(codes[2]), "=r"(codes[3])
                   : "r"(own_row(tile.v) + 32 * pair)
                   : "memory");
      unrolled<4>([&](int i) {
        uint32_t values[2];
        unrolled<2>([&](int eight) {
          values[eight] = scaled_fp8_pair<T>(codes[i / 2 * 2 + eight], i % 2, scales[eight]);
        });
        mma_16bit<T>(result[0].values[4 * pair + i], a.words, values);
      });
    });
  }

  // The thread's part of one of its rows.
  static __device__ __forceinline__ void store_row(float* row, Fragment<kDim>& result, int half) {
    unrolled<kDim / 16>([&](int step) {
      const auto at = [&](int col) { return result.at(half, 2 * step + col % 2, col / 2); };
      *reinterpret_cast<float4*>(row + 16 * step + 2 * fragment_col()) = {at(0), at(1), at(2), at(3)};
    });
  }

 private:
  // Its four words are then the first eight keys and the last, for 16 columns and for the next 16.
  static __device__ __forceinline__ uint32_t own_row(const uint8_t (&rows)[Tile::kKeys][Tile::kPitch]) {
    return shared_address(rows[threadIdx.x % 16] + threadIdx.x % 32 / 16 * 16);
  }

  Square<T> q_[kDim / 16];
};

// fp32 widens the keys, and then the values, into `spare` memory of the warp's own.
template <typename Warp>
class CodedMma<Warp, float> {
  static constexpr int kDim = Warp::kDim;
  using Tile = CodedTile<float, kDim>;

 public:
  __device__ __forceinline__ CodedMma(const float* q, float* spare) : q_(q), spare_(spare) {}

  __device__ __forceinline__ void add_scores(const Tile& tile, Fragment<16> (&scores)[1]) const {
    WarpMma<Warp>::add_scores(q_, widen(tile, false), scores);
  }

  __device__ __forceinline__ void add_values(Fragment<16> (&weights)[1], const Tile& tile,
                                             Fragment<kDim> (&result)[1]) const {
    WarpMma<Warp>::add_values(weights, widen(tile, true), result);
  }

  static __device__ __forceinline__ void store_row(float* row, Fragment<kDim>& result, int half) {
    result.for_row(
        half, [&](float value, int eight, int odd) { row[WarpMma<Warp>::result_col(eight) + odd] = value; });
  }

 private:
  __device__ __forceinline__ const float* widen(const Tile& tile, bool values) const {
    __syncwarp();
#pragma unroll 2
    for (unsigned at = threadIdx.x % 32 * 4; at < Tile::kKeys * kDim; at += 32 * 4) {
      const int key = at / kDim, col = at % kDim;
      const uint32_t word = *reinterpret_cast<const uint32_t*>((values ? tile.v : tile.k)[key] + col);
      store(spare_ + key * Warp::kPitch + col,
            to_pack<float>(scaled_codes(word, __uint_as_float(tile.scales[key].words[values]), values)));
    }
    __syncwarp();
    return spare_;
  }

  const float* q_;
  float* spare_;
};

}  // namespace ortops::cuda
