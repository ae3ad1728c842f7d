// From codes in shared memory to an MMA's first operand. The weights equal the CPU kernel's, bit for bit.
//
// A line is 128 bytes of a row, and a chunk is 128 of its columns: half a line of 4-bit codes, or a whole
// one of 8. A pack is a quarter of a chunk, and feeds two MMAs.
#pragma once

#include "core/cuda/shared_memory.cuh"
#include "core/cuda/widening.cuh"
#include "ops/weight_only/quantized_weight.h"

namespace ortops::cuda::weight_only {

constexpr int kChunkCols = 128;

// The forms of a kernel's inner loop. kInt4ByPack serves the groups of 32 and of 64.
enum class Format { kInt4ByChunk, kInt4ByPack, kFp4, kInt8, kFp8 };

constexpr __host__ __device__ bool has_4_bits(Format format) { return format < Format::kInt8; }
constexpr __host__ __device__ bool scales_by_pack(Format format) {
  return format == Format::kInt4ByPack || format == Format::kFp4;
}
constexpr __host__ __device__ int chunks_in_line(Format format) { return has_4_bits(format) ? 2 : 1; }

inline Format format_of(const QuantizedWeight& weight) {
  if (weight.kind == Codes::kInt4)
    return 1 << weight.group_shift < kChunkCols ? Format::kInt4ByPack : Format::kInt4ByChunk;
  return weight.kind == Codes::kFp4    ? Format::kFp4
         : weight.kind == Codes::kInt8 ? Format::kInt8
                                       : Format::kFp8;
}

// Calls body.template operator()<format>().
template <typename Body>
__device__ __forceinline__ void dispatch_format(Format format, Body body) {
  if (format == Format::kInt4ByChunk) return body.template operator()<Format::kInt4ByChunk>();
  if (format == Format::kInt4ByPack) return body.template operator()<Format::kInt4ByPack>();
  if (format == Format::kFp4) return body.template operator()<Format::kFp4>();
  if (format == Format::kInt8) return body.template operator()<Format::kInt8>();
  body.template operator()<Format::kFp8>();
}

// Whether the kernels on tensor cores can take the operands.
inline bool can_unpack(const QuantizedWeight& weight, const void* x, DType dtype) {
  return dtype != DType::kFloat32 && weight.cols > 0 && weight.cols % (weight.has_4_bits() ? 8 : 16) == 0 &&
         aligned_to_16(x, weight.codes) && int64_t{weight.groups()} * weight.rows <= INT_MAX;
}

// The bits of a power of two whose last place counts 1: 1024 in fp16, and 128 in bf16.
template <typename T>
constexpr uint32_t kOffsetBits = std::is_same_v<T, __half> ? 0x6400 : 0x4300;

// (bits & mask) | others, as one instruction.
__device__ __forceinline__ uint32_t masked_onto(uint32_t bits, uint32_t mask, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// A group as one word: its scale's bits, and above them the zero point plus the offset.
template <typename T>
__device__ __forceinline__ uint32_t group_of(uint32_t scale, uint32_t zero_point) {
  return scale + (masked_onto(zero_point, kZeroPointMask, kOffsetBits<T>) << 16);
}

// The weights of a pack's word: a pair for each eight of its columns.
template <typename T, Format kFormat>
__device__ __forceinline__ Pack<T, 8> unpacked(uint32_t word, uint32_t group) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  const auto pair_of = [](uint32_t bits) { return reinterpret_cast<const Pair&>(bits); };
  const auto twice = [&](uint32_t bits) { return pair_of(bits * 0x10001); };
  const Pair parts = pair_of(group), scale(parts.x, parts.x), zero(parts.y, parts.y);
  Pack<T, 8> weights;
  unrolled<4>([&](int i) {
    Pair code;
    if constexpr (kFormat == Format::kFp4) {
      // The exponent's two bits become T's lowest, and a power of two then corrects the bias.
      constexpr int kPlace = kIsHalf ? 9 : 6;
      const uint32_t moved = 4 * i < kPlace ? word << (kPlace - 4 * i) : word >> (4 * i - kPlace);
      code = pair_of(masked_onto(moved, 0x70007 << kPlace, word << (12 - 4 * i) & 0x80008000));
      code = __hmul2(code, twice(kIsHalf ? 0x7400 : 0x7e80));
    } else if (kIsHalf && i % 2) {  // saves a shift: (1024 + 16 * code) / 16 + (960 - zero)
      code = pair_of(masked_onto(word >> 4 * (i - 1), 0x00f000f0, kOffsetBits<T> * 0x10001));
      code = __hfma2(code, twice(0x2c00), __hsub2(twice(0x6380), zero));
    } else {
      code = __hsub2(pair_of(masked_onto(word >> 4 * i, 0x000f000f, kOffsetBits<T> * 0x10001)), zero);
    }
    const Pair weight = __hmul2(code, scale);
    weights.words[i] = reinterpret_cast<const uint32_t&>(weight);
  });
  return weights;
}

// A lane's 8-bit codes of a pack. `line` is the swizzled address of the line's first 16 bytes.
template <typename T, Format kFormat>
__device__ __forceinline__ Pack<T, 8> scaled_bytes(uint32_t line, int pack, float scale) {
  using W = std::conditional_t<kFormat == Format::kInt8, int8_t, __nv_fp8_e4m3>;
  Pack<T, 8> weights;
  unrolled<4>([&](int i) {
    const uint32_t codes =
        shared_at<uint16_t>(((line + fragment_col()) ^ 16 * (2 * pack + i / 2)) + i % 2 * 8);
    const Floats pair = to_floats(widened_pair<__half, W>(codes));
    weights.words[i] = to_pack<T>(Floats<2>{{pair[0] * scale, pair[1] * scale}}).words[0];
  });
  return weights;
}

// Past L1. Unlike a load in a branch, this leaves nothing to wait for until the value is used.
template <int kBytes>
__device__ __forceinline__ void read_if(bool exists, const void* from, uint32_t& value) {
  asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on ld.global.cg.u%3 %0, [%1]; }"
               : "+r"(value)
               : "l"(from), "r"(uint32_t{exists}), "n"(8 * kBytes));
}

// The scales and zero points of a thread's kRows rows, over kChunks chunks; of 8-bit codes, over 4 / kRows.
// They come from L2 one turn ahead. The lanes of a quad have the same rows, so each reads a quarter: item 4 *
// i + lane is the row item % kRows in the (item / kRows)-th pack or chunk.
template <typename T, int kRows, int kChunks>
class GroupReader {
  static constexpr int kItems = kChunks * kRows;  // of a lane, at the most

 public:
  __device__ __forceinline__ explicit GroupReader(const QuantizedWeight& weight) : weight(weight) { clear(); }

  // Before other rows, which a NaN in these should not reach.
  __device__ __forceinline__ void clear() {
    unrolled<kItems>([&](int i) { scales_[i] = 0, zeros_[i] = kMiddleZeroPoint; });
  }

  static __device__ __forceinline__ int row_of_lane() { return threadIdx.x % kRows; }

  // `index` is that of the lane's row in the first group. What the weight lacks keeps its last value, or is 0
  // after clear(); it meets only zeros of x.
  template <Format kFormat>
  __device__ __forceinline__ void start(int first_chunk, int64_t index, bool has_row) {
    constexpr int kBytes = has_4_bits(kFormat) ? 2 : 4,
                  kCols = scales_by_pack(kFormat) ? kPackCodes : kChunkCols;
    constexpr int kStep = 4 / kRows * kCols;  // between the lane's items
    const int col = first_chunk * kChunkCols + threadIdx.x % 4 / kRows * kCols;
    const int left = has_row ? weight.cols - col : 0, left_of_zeros = weight.zero_point ? left : 0;
    const int shift = kFormat == Format::kInt4ByChunk ? 7 : kFormat == Format::kFp4 ? 5 : weight.group_shift;
    index += uint64_t{unsigned(col) >> shift} * unsigned(weight.rows);
    const char* scales = static_cast<const char*>(weight.scale) + index * kBytes;
    unrolled<count_of(kFormat)>([&](int i) {
      const unsigned further = (i * kStep >> shift) * weight.rows;
      read_if<kBytes>(i * kStep < left, scales + uint64_t{further} * kBytes, scales_[i]);
      if (kFormat < Format::kFp4)
        read_if<1>(i * kStep < left_of_zeros, weight.zero_point + index + further, zeros_[i]);
    });
  }

  // What the last start() asked for becomes current.
  template <Format kFormat>
  __device__ __forceinline__ void take() {
    unrolled<count_of(kFormat)>([&](int i) {
      groups_[i] = kFormat < Format::kFp4 ? group_of<T>(scales_[i], zeros_[i]) : scales_[i];
    });
  }

  // The lane's own item.
  __device__ __forceinline__ uint32_t operator[](int i) const { return groups_[i]; }

 private:
  static constexpr __host__ __device__ int count_of(Format format) {
    return scales_by_pack(format) ? kItems : has_4_bits(format) ? kItems / 4 : 1;
  }

  const QuantizedWeight& weight;
  uint32_t scales_[kItems], zeros_[kItems], groups_[kItems];
};

// By 16 lanes: starts the scales and zero points of `rows` rows, from the one at `index` in the first group,
// on their way to L2. A lane has 64 bytes.
__device__ __forceinline__ void prefetch_groups(const QuantizedWeight& weight, int64_t index, int rows,
                                                int first_chunk, int chunks) {
  const bool is_zero_point = threadIdx.x & 8;
  const char* data = is_zero_point ? reinterpret_cast<const char*>(weight.zero_point)
                                   : static_cast<const char*>(weight.scale);
  const int bytes = is_zero_point ? 1 : weight.has_4_bits() ? 2 : 4, mine = threadIdx.x % 8 * 64 / bytes;
  if (!data || mine >= rows) return;
  const int last = (min((first_chunk + chunks) * kChunkCols, weight.cols) - 1) >> weight.group_shift;
#pragma unroll 1
  for (int group = first_chunk * kChunkCols >> weight.group_shift; group <= last; ++group)
    prefetch_to_l2(data + (index + group * weight.rows + mine) * bytes);
}

// codes(row, pack) gives the lane's word of 4-bit codes, or the line of 8-bit ones. `groups` last from a
// chunk's first pack to its last. The operands are by 16 columns and then by pair of rows.
template <typename T, Format kFormat, int kRows, int kChunks, typename CodesAt>
__device__ __forceinline__ void unpack_pack(const GroupReader<T, kRows, kChunks>& reader, int chunk, int pack,
                                            CodesAt codes, uint32_t (&groups)[kRows],
                                            Square<T> (&operands)[2][kRows / 2]) {
  unrolled<kRows>([&](int row) {
    const int item = (scales_by_pack(kFormat) ? 4 * chunk + pack : chunk) * kRows + row;
    if (pack == 0 || scales_by_pack(kFormat)) groups[row] = __shfl_sync(~0u, reader[item / 4], item % 4, 4);
    Pack<T, 8> pairs;
    if constexpr (has_4_bits(kFormat)) {
      pairs = unpacked<T, kFormat>(codes(row, pack), groups[row]);
    } else {
      pairs = scaled_bytes<T, kFormat>(codes(row, pack), pack, __uint_as_float(groups[row]));
    }
    unrolled<4>([&](int i) { operands[i / 2][row / 2].words[i % 2 * 2 + row % 2] = pairs.words[i]; });
  });
}

// Calls multiply(pack, operands) for each pack.
template <typename T, Format kFormat, int kRows, int kChunks, typename CodesAt, typename Multiply>
__device__ __forceinline__ void unpack_chunk(const GroupReader<T, kRows, kChunks>& reader, int chunk,
                                             CodesAt codes, Multiply multiply) {
  uint32_t groups[kRows];
  unrolled<4>([&](int pack) {
    Square<T> operands[2][kRows / 2];
    unpack_pack<T, kFormat>(reader, chunk, pack, codes, groups, operands);
    multiply(pack, operands);
  });
}

}  // namespace ortops::cuda::weight_only
