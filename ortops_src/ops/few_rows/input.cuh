// Up to eight rows of x in shared memory, panel by panel. Every block normalises and quantises them for
// itself.
#pragma once

#include "ops/few_rows/work.cuh"
#include "ops/quantize/quantisation.h"

namespace ortops::cuda::few_rows {

// All kWarps warps call each function. Only start_reading() needs the earlier kernel's results, and the
// starts wait for no load.
template <typename T, typename Q>
class HeldInput {
  static constexpr bool kIs8Bit = sizeof(Q) == 1;

 public:
  __device__ HeldInput(const Work& p, uint32_t memory) : p(p) {
    const unsigned team = p.team, row = threadIdx.x / (32 * team), pack = threadIdx.x % (32 * team);
    const unsigned halved = quantises();  // a pack of x then takes half a pack here
    const auto place_of = [&](unsigned index) {
      const unsigned whole = index >> halved;
      return memory + p.x_offset + pack_offset(whole / 8 * p.rows + row, whole % 8, row) +
             8 * (index & halved);
    };
    const bool has_row = row < p.rows;
    col_step = pinned(8 * 32 * team), first_col = pinned(has_row ? 8 * pack : p.x_pairs);
    from = pinned(static_cast<const T*>(p.x) + (has_row ? row * p.x_pairs + first_col : 0));
    to = pinned(place_of(pack)), to_step = pinned(4 * team * p.rows * kLineBytes >> halved);
    const uint32_t sums = memory + p.statistics_offset + offsetof(RowStatistics, sums);
    my_sum = pinned(sums + threadIdx.x / 32 * 4), all_sums = pinned(sums);
    my_team = pinned(((1u << team) - 1) << row * team);
    if constexpr (kIs8Bit)
      my_scale = pinned(
          pack == 0 ? memory + p.statistics_offset + offsetof(RowStatistics, row_scales) + 4 * row : 0u);
    // The last step may reach past k.
    for (int index = p.x_pairs / 8 + pack;
         has_row && index < 8 * p.steps * p.step_panels * p.x_panels << halved; index += 32 * team)
      halved ? void(shared_at<uint2>(place_of(index)) = {}) : void(shared_at<uint4>(place_of(index)) = {});
  }

  __device__ __forceinline__ void start_norm_weight() {
    if (!p.norm_weight) return;
    unrolled<kNormPacks>([&](int i) {
      weights[i] = read_parameter(p.norm_weight, i);
      if (p.norm_bias && has(i))
        prefetch_to_l2(static_cast<const T*>(p.norm_bias) + col_of(i) * (1 + p.norm_is_fp32));
    });
  }

  __device__ __forceinline__ void finish_norm_weight() {
    if (!p.norm_weight) return;
    unrolled<kNormPacks>([&](int i) { weights[i] = values_of(weights[i]); });
    for_elements([&](int i, int j) { weights[i][j] += p.zero_centered; });
  }

  __device__ __forceinline__ void start_reading() {
    if (prepares()) {
      unrolled<kNormPacks>([&](int i) { given_x[i] = read_pack(from + i * col_step, has(i)); });
      return;
    }
#pragma unroll 1
    for (int i = 0; has(i); ++i) start_pack(to + i * to_step, from + i * col_step, true, true);
    commit_copies();
  }

  // The thread has committed `later_copies` groups since the start, and at most kMost.
  template <int kMost = 0>
  __device__ __forceinline__ void finish_reading(int later_copies = 0) const {
    prepares() ? prepare() : wait_for_copies<kMost, 0>(later_copies);
    sync_warps(kInputBarrier, kWarps);
  }

 private:
  __device__ __forceinline__ bool quantises() const { return kIs8Bit && p.quantises; }
  __device__ __forceinline__ bool prepares() const { return p.norm_weight || quantises(); }
  __device__ __forceinline__ int col_of(int i) const { return first_col + i * col_step; }
  __device__ __forceinline__ bool has(int i) const { return col_of(i) < p.x_pairs; }

  template <typename Visit>
  static __device__ __forceinline__ void for_elements(Visit visit) {
    unrolled<kNormPacks>([&](int i) { unrolled<8>([&](int j) { visit(i, j); }); });
  }

  // Past L1, which may hold what an earlier kernel has since replaced.
  template <typename W>
  static __device__ __forceinline__ Pack<W, kFullPack<W>> read_pack(const W* pack, bool exists) {
    const uint4 words = exists ? __ldcg(reinterpret_cast<const uint4*>(pack)) : uint4{};
    return {{words.x, words.y, words.z, words.w}};
  }

  // Eight of the norm's weight or bias, as they are stored: in 16 bits, they fill the first four.
  __device__ __forceinline__ Floats<8> read_parameter(const void* data, int i) const {
    const float* words = static_cast<const float*>(data) + (col_of(i) >> !p.norm_is_fp32);
    Floats<8> stored;
    unrolled<2>([&](int half) {
      const Floats four = to_floats(read_pack(words + 4 * half, has(i) && half <= p.norm_is_fp32));
      unrolled<4>([&](int j) { stored[4 * half + j] = four[j]; });
    });
    return stored;
  }

  __device__ __forceinline__ Floats<8> values_of(Floats<8> stored) const {
    Pack<T, 8> pack;
    unrolled<4>([&](int j) { pack.words[j] = __float_as_uint(stored[j]); });
    if (!p.norm_is_fp32) stored = to_floats(pack);
    return stored;
  }

  // After a barrier, over the warps of this thread's row. 0 must be neutral.
  template <int kReduction, typename Combine>
  __device__ __forceinline__ float of_team(Combine combine) const {
    constexpr int kOffset = kReduction * sizeof(RowStatistics::sums[0]);
    const float4 low = shared_at<float4>(all_sums + kOffset),
                 high = shared_at<float4>(all_sums + kOffset + 16);
    const float sums[kWarps] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    float parts[4];
    unrolled<4>([&](int i) {
      parts[i] = combine(my_team >> i & 1 ? sums[i] : 0, my_team >> (i + 4) & 1 ? sums[i + 4] : 0);
    });
    return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
  }

  template <int kReduction>
  __device__ __forceinline__ void publish(float of_warp) const {
    if (is_first_lane()) shared_at<float>(my_sum + kReduction * sizeof(RowStatistics::sums[0])) = of_warp;
  }

  static __device__ __forceinline__ float sum_of_warp(const float (&parts)[4]) {
    float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    unrolled<5>([&](int bit) { sum += __shfl_xor_sync(~0u, sum, 1 << bit); });
    return sum;
  }

  template <int kReduction>
  __device__ __forceinline__ float mean_of_team() const {
    return of_team<kReduction>([](float a, float b) { return a + b; }) * inverse_k;
  }

  template <int kReduction, typename Term>
  __device__ __forceinline__ float row_mean(const Floats<8> (&x)[kNormPacks], Term term) const {
    float parts[4] = {};
    for_elements([&](int i, int j) { parts[j % 4] += term(x[i][j]); });
    publish<kReduction>(sum_of_warp(parts));
    sync_warps(kInputBarrier, kWarps);
    return mean_of_team<kReduction>();
  }

  __device__ __forceinline__ void normalise(Floats<8> (&x)[kNormPacks]) const {
    if (p.subtract_mean) {
      const float mean = row_mean<0>(x, [](float value) { return value; });
      for_elements([&](int i, int j) { x[i][j] -= has(i) ? mean : 0; });
    }
    const float inverse_std = rsqrtf(row_mean<1>(x, [](float value) { return value * value; }) + p.eps);
    for_elements([&](int i, int j) { x[i][j] *= weights[i][j] * inverse_std; });
    if (p.norm_bias) unrolled<kNormPacks>([&](int i) { x[i] += values_of(read_parameter(p.norm_bias, i)); });
  }

  // Gives the multiplier that quantises x. A plain RMSNorm needs no pass of its own: the squares are summed
  // beside the largest of x * weight, and its factor joins the result.
  __device__ __forceinline__ float prepare_quantisation(Floats<8> (&x)[kNormPacks]) const {
    const float given = p.static_scale ? __ldcg(p.static_scale) : 0;
    const bool is_plain = !p.subtract_mean && !p.norm_bias;
    if (!is_plain) normalise(x);
    const auto larger = [](float a, float b) { return max_or_nan(a, b); };
    float squares[4] = {}, most[2] = {};
    unrolled<kNormPacks>([&](int i) {
      if (!has(i)) return;
      unrolled<8>([&](int j) { squares[j % 4] += x[i][j] * x[i][j]; });
      if (is_plain && p.norm_weight) x[i] *= weights[i];
      unrolled<8>([&](int j) { most[j % 2] = larger(most[j % 2], fabsf(x[i][j])); });
    });
    // Such floats order as their bits do.
    publish<2>(__uint_as_float(__reduce_max_sync(~0u, __float_as_uint(larger(most[0], most[1])))));
    const bool divides = is_plain && p.normalises;
    if (divides) publish<1>(sum_of_warp(squares));
    sync_warps(kInputBarrier, kWarps);

    const float inverse_std = divides ? rsqrtf(mean_of_team<1>() + p.eps) : 1;
    const float largest = larger(of_team<2>(larger) * inverse_std, kSmallestRowMax);
    const float q_max = largest_quantised(std::is_same_v<Q, int8_t> ? DType::kInt8 : DType::kFloat8E4M3);
    if (my_scale) shared_at<float>(my_scale) = __fdividef(largest, q_max);
    return (p.static_scale ? given : __fdividef(q_max, largest)) * inverse_std;
  }

  __device__ __forceinline__ void prepare() const {
    Floats<8> x[kNormPacks];
    unrolled<kNormPacks>([&](int i) { x[i] = to_floats(given_x[i]); });
    float multiplier = 1;
    if constexpr (kIs8Bit) {
      multiplier = prepare_quantisation(x);
    } else {
      normalise(x);
    }
    unrolled<kNormPacks>([&](int i) {
      if (!has(i)) return;
      if constexpr (kIs8Bit) unrolled<8>([&](int j) { x[i][j] *= multiplier; });
      shared_at<Pack<Q, 8>>(to + i * to_step) = to_pack<Q>(x[i]);
    });
  }

  const Work& p;
  const float inverse_k = 1.0f / p.x_pairs;
  const T* from;
  int first_col, col_step;
  uint32_t to, to_step, my_sum, all_sums, my_team;  // the last has a bit for each warp
  uint32_t my_scale;                                // 0 for all but a row's first thread
  Floats<8> weights[kNormPacks];
  Pack<T, 8> given_x[kNormPacks];
};

}  // namespace ortops::cuda::few_rows
