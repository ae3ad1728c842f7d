// A warp's MMAs on a weight with group scales. x is held.
#pragma once

#include "core/cuda/sixteen_bit.cuh"
#include "ops/few_rows/output.cuh"

namespace ortops::cuda::few_rows {

using weight_only::Format;

// A warp's place in a step's codes and scales. A step has four chunks of 4-bit codes for it, or two of 8.
class CodeCursor {
 public:
  __device__ __forceinline__ CodeCursor(const Work& p, uint32_t memory, int row_warp, int k_warp)
      : p(p), first_panel_(2 * k_warp), row_(8 * row_warp + threadIdx.x % 32 / 4) {
    // ldmatrix takes one row from a lane. A lane that reads bytes has one in each half.
    const bool has_4_bits = weight_only::has_4_bits(p.format);
    const int lane = threadIdx.x % 32,
              row = min(has_4_bits ? 8 * row_warp + lane % 8 : row_, p.half_rows - 1);
    unrolled<4>([&](int i) {
      const int line = (2 * (first_panel_ + i / 2) + (has_4_bits ? lane / 8 % 2 : i % 2)) * p.half_rows + row;
      my_lines_[i / 2][i % 2] = pinned(memory + pack_offset(line, has_4_bits ? lane / 16 : 0, line));
    });
  }

  // Two packs of 4-bit codes, counted over the warp's. The words are by pack, and then by half.
  template <typename T>
  __device__ __forceinline__ Square<T> read_packs(uint32_t stage, int first) const {
    return read_square<T>((my_lines_[first / 8][0] + stage) ^ 16 * (first % 8));
  }

  __device__ __forceinline__ uint32_t line_of_bytes(uint32_t stage, int chunk, int half) const {
    return my_lines_[chunk][half] + stage;
  }

  // Asks for the next step's scales of one half.
  template <Format kFormat, typename Reader>
  __device__ __forceinline__ void start(Reader& reader, int half) const {
    const int col = next_pass_ * p.pass_cols + row_ + (p.gated ? 0 : half * p.half_rows);
    reader.clear();
    reader.template start<kFormat>(
        (next_step_ * p.step_panels + first_panel_) * weight_only::chunks_in_line(kFormat),
        col + (p.gated ? half * p.y_cols : 0), (row_ < p.half_rows) & (col < p.y_cols));
  }

  __device__ __forceinline__ void advance() {
    if (++next_step_ == p.steps) next_step_ = 0, next_pass_ += gridDim.x;
  }

 private:
  const Work& p;
  const int first_panel_, row_;
  int next_pass_ = blockIdx.x, next_step_ = 0;
  uint32_t my_lines_[2][2];
};

// Any codes, which become weights of T before the MMAs.
template <typename T>
class ScaledWeights {
 public:
  __device__ __forceinline__ ScaledWeights(const Work& p) : groups_(p.in_groups) {}

  template <typename Body>
  static __device__ __forceinline__ void dispatch(Format format, Body body) {
    weight_only::dispatch_format(format, body);
  }

  // What the lane gives ldmatrix for the first pack of x, whose panels count from `first`.
  static __device__ __forceinline__ uint32_t x_offset(const Work& p, int first) {
    const int lane = threadIdx.x % 32, row = min(lane % 8, p.rows - 1);
    return pack_offset(first * p.rows + row, lane / 8, row);
  }

  template <Format kFormat>
  __device__ __forceinline__ void start(const CodeCursor& cursor) {
    cursor.start<kFormat>(groups_, groups_.row_of_lane());
  }

  template <Format kFormat>
  __device__ __forceinline__ void take() {
    groups_.template take<kFormat>();
  }

  template <Format kFormat>
  __device__ __forceinline__ void multiply(const CodeCursor& cursor, uint32_t stage, uint32_t x_at,
                                           uint32_t panel_bytes) {
    constexpr bool kHas4Bits = weight_only::has_4_bits(kFormat);
    unrolled<kHas4Bits ? 4 : 2>([&](int chunk) {
      Square<T> packs[2] = {};
      if (kHas4Bits) unrolled<2>([&](int i) { packs[i] = cursor.read_packs<T>(stage, 4 * chunk + 2 * i); });
      const auto codes = [&](int half, int pack) {
        return kHas4Bits ? packs[pack / 2].words[pack % 2 * 2 + half]
                         : cursor.line_of_bytes(stage, chunk, half);
      };
      weight_only::unpack_chunk<T, kFormat>(groups_, chunk, codes, [&](int pack, Square<T>(&weights)[2][1]) {
        const Square<T> x = read_square<T>((x_at ^ pack % 2 * 64) + (2 * chunk + pack / 2) * panel_bytes);
        unrolled<2>([&](int i) { mma_16bit<T>(sums_[i], weights[i][0].words, x.words + 2 * i); });
      });
    });
  }

  // Of the pass, and the next one starts at 0.
  __device__ __forceinline__ void take_sums(float (&sums)[4]) {
    unrolled<4>([&](int i) { sums[i] = sums_[0][i] + sums_[1][i], sums_[0][i] = sums_[1][i] = 0; });
  }

 private:
  weight_only::GroupReader<T, 2, 4> groups_;
  float sums_[2][4] = {};  // two chains, as each MMA waits for the one before it
};

// As ScaledWeights, for int4 in groups of a chunk and up to two rows of x, in half the time. The bare codes
// go into the MMAs, and a group adds scale * (codes . x - zero point * sum of x).
//
// The MMAs' eight columns have the two rows of x for each of the step's four chunks. So one load of x serves
// all of them, and lane c of a quad has chunk c's sums and scales.
template <typename T>
class ScaledSums {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;

 public:
  __device__ __forceinline__ ScaledSums(const Work& p) : groups_{Reader(p.in_groups), Reader(p.in_groups)} {}

  template <typename Body>
  static __device__ __forceinline__ void dispatch(Format, Body body) {
    body.template operator()<Format::kInt4ByChunk>();
  }

  // A pack's eights of columns come in the order 0, 2, 1, 3. For the banks, the chunks 2 and 3 have them in
  // the order 2, 0, 3, 1, and the odd chunks swap adjacent packs.
  static __device__ __forceinline__ uint32_t x_offset(const Work& p, int first) {
    const int lane = threadIdx.x % 32, row = min(lane % 2, p.rows - 1), chunk = lane % 8 / 2;
    const int eight = (lane / 8 % 2 * 2 + lane / 16) ^ (chunk & 2);
    return pack_offset((first + 2 * chunk) * p.rows + row, chunk % 2 * 4 + eight, row);
  }

  template <Format kFormat>
  __device__ __forceinline__ void start(const CodeCursor& cursor) {
    unrolled<2>([&](int half) { cursor.start<kFormat>(groups_[half], half); });
  }

  template <Format kFormat>
  __device__ __forceinline__ void take() {
    unrolled<2>([&](int half) { groups_[half].template take<kFormat>(); });
  }

  template <Format kFormat>
  __device__ __forceinline__ void multiply(const CodeCursor& cursor, uint32_t stage, uint32_t x_at,
                                           uint32_t panel_bytes) {
    constexpr uint32_t kOne = kIsHalf ? 0x3c003c00 : 0x3f803f80, kOnes[4] = {kOne, kOne, kOne, kOne};
    Square<T> x[4], packs;
    float x_sums[4] = {}, mine[4] = {};
    unrolled<4>([&](int pack) { x[pack] = read_square<T>((x_at ^ pack % 2 * 64) + pack / 2 * panel_bytes); });
    unrolled<4>([&](int chunk) {
      float parts[2][4] = {};  // of the even and the odd eights
      unrolled<8>([&](int i) {
        const int pack = i / 2, odd = i % 2;
        if (i % 4 == 0) packs = cursor.read_packs<T>(stage, 4 * chunk + pack);
        uint32_t codes[4];
        unrolled<4>(
            [&](int j) { codes[j] = bare(packs.words[pack % 2 * 2 + j % 2], odd + ((j ^ chunk) & 2)); });
        mma_16bit<T>(parts[odd], codes, x[pack ^ chunk % 2].words + 2 * odd);
        if (pack == chunk) mma_16bit<T>(x_sums, kOnes, x[pack].words + 2 * odd);
      });
      unrolled<4>([&](int i) {
        if (threadIdx.x % 4 == chunk) mine[i] = fmaf(parts[1][i], kIsHalf ? 0x1p-4f : 1, parts[0][i]);
      });
    });
    unrolled<4>([&](int i) {
      const Floats group = to_floats(Pack<T, 2>{{groups_[i / 2][0]}});
      const float offset = kIsHalf ? (group[1] - 1024) * 0x1p-24f : group[1];
      sums_[i] = fmaf(fmaf(-offset, x_sums[i % 2], mine[i]), group[0], sums_[i]);
    });
  }

  __device__ __forceinline__ void take_sums(float (&sums)[4]) {
    unrolled<4>([&](int i) {
      sums[i] = sums_[i] * (kIsHalf ? 0x1p24f : 1), sums_[i] = 0;
      unrolled<2>([&](int bit) { sums[i] += __shfl_xor_sync(~0u, sums[i], 1 << bit); });
    });
  }

 private:
  using Reader = weight_only::GroupReader<T, 1, 4>;

  // A word's pair of codes for one eight of columns. In fp16 they are subnormal, and count 2^-24, or 2^-20 in
  // an odd eight. In bf16 that would underflow, so they have the offset.
  static __device__ __forceinline__ uint32_t bare(uint32_t word, int eight) {
    if (kIsHalf) return word >> 8 * (eight / 2) & 0x000f000f << 4 * (eight % 2);
    return weight_only::masked_onto(word >> 4 * eight, 0x000f000f, weight_only::kOffsetBits<T> * 0x10001);
  }

  Reader groups_[2];
  float sums_[4] = {};
};

// As Multiplier.
template <typename Form>
class UnpackingMultiplier {
  using Method = std::conditional_t<Form::kScaling == Scaling::kOfSums, ScaledSums<typename Form::T>,
                                    ScaledWeights<typename Form::T>>;
  static_assert(Form::kDepth == 2);

 public:
  __device__ UnpackingMultiplier(const Work& p, uint32_t memory, int row_warp, int k_warp)
      : p(p),
        cursor(p, memory, row_warp, k_warp),
        method(p),
        my_x(pinned(memory + p.x_offset + Method::x_offset(p, Form::kDepth * k_warp * p.x_panels))),
        panel_bytes(pinned(p.rows * kLineBytes)) {}

  // Once the weight may be read. Each block also sends a share of all scales to L2, for the others too.
  __device__ __forceinline__ void start() {
    Method::dispatch(p.format, [&]<Format kFormat>() { method.template start<kFormat>(cursor); });
    const QuantizedWeight& weight = p.in_groups;
    const int64_t count = int64_t{weight.groups()} * weight.rows,
                  bytes = count * (weight.has_4_bits() ? 2 : 4);
#pragma unroll 1
    for (int64_t at = (threadIdx.x * gridDim.x + blockIdx.x) * 64; at < bytes;
         at += 32 * kWarps * gridDim.x * 64) {
      prefetch_to_l2(static_cast<const char*>(weight.scale) + at);
      if (weight.zero_point && at < count) prefetch_to_l2(weight.zero_point + at);
    }
  }

  // Waits for the first scales, which then take half of the registers.
  __device__ __forceinline__ void finish_start() {
    Method::dispatch(p.format, [&]<Format kFormat>() { method.template take<kFormat>(); });
  }

  template <typename Ring>
  __device__ __forceinline__ void run(Ring& ring, Output<Form>& output) {
    while (true) {
      Method::dispatch(p.format, [&]<Format kFormat>() {
        uint32_t x_at = my_x;
#pragma unroll 1
        for (int step = 0; step < p.steps; ++step, x_at += p.step_panels * p.x_panels * panel_bytes) {
          cursor.advance();
          method.template start<kFormat>(cursor);  // before the wait, or ptxas would sink the loads
          method.template multiply<kFormat>(cursor, ring.acquire(), x_at, panel_bytes);
          ring.release();
          method.template take<kFormat>();
        }
      });
      Sums<Form> sums;
      method.take_sums(sums[0]);
      output.write(sums, ring.steps_left == 0);
      if (ring.steps_left == 0) break;
      output.read_addends();
    }
  }

 private:
  const Work& p;
  CodeCursor cursor;
  Method method;
  const uint32_t my_x, panel_bytes;
};

}  // namespace ortops::cuda::few_rows
