// Up to eight rows of x in shared memory, panel by panel. Every block normalises and quantises them for
// itself.
#pragma once

#include "ops/matmul/sm90_few_rows_work.cuh"

namespace ortops::cuda::few_rows {

constexpr int kNormPacks = 3;  // that a thread keeps in registers

// Of the warps that have one row.
inline int team_size(int rows) { return kWarps / rows; }

// All kWarps warps call each function. Only read() needs the earlier kernel's results.
template <typename T, typename Q>
class HeldInput {
  static constexpr bool kHasCodes = sizeof(Q) == 1;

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
    const uint32_t sums = memory + p.signals_offset + offsetof(Signals, sums);
    my_sum = pinned(sums + threadIdx.x / 32 * 4), all_sums = pinned(sums);
    my_team = pinned(((1u << team) - 1) << row * team);
    if constexpr (kHasCodes)
      my_scale = pinned(pack == 0 ? memory + p.signals_offset + offsetof(Signals, row_scales) + 4 * row : 0u);
    // The last step may reach past k.
    for (int index = p.x_pairs / 8 + pack; has_row && index < 8 * p.steps * p.step_panels << halved;
         index += 32 * team)
      halved ? void(shared_at<uint2>(place_of(index)) = {}) : void(shared_at<uint4>(place_of(index)) = {});
  }

  __device__ __forceinline__ void read_norm_weight() {
    if (!p.norm_weight) return;
    unrolled<kNormPacks>([&](int i) {
      unrolled<8>([&](int j) { weights[i][j] = p.zero_centered; });
      add_parameter(weights[i], p.norm_weight, i);
      if (p.norm_bias && has(i))
        prefetch_to_l2(static_cast<const T*>(p.norm_bias) + col_of(i) * (1 + p.norm_is_fp32));
    });
  }

  __device__ __forceinline__ void read() const {
    p.norm_weight || quantises() ? prepare() : copy();
    sync_warps<1>(kWarps);
  }

 private:
  __device__ __forceinline__ bool quantises() const { return kHasCodes && p.quantises; }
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

  __device__ __forceinline__ void add_parameter(Floats<8>& to, const void* data, int i) const {
    if (!p.norm_is_fp32)
      return void(to += to_floats(read_pack(static_cast<const T*>(data) + col_of(i), has(i))));
    unrolled<2>([&](int half) {
      const Floats four =
          to_floats(read_pack(static_cast<const float*>(data) + col_of(i) + 4 * half, has(i)));
      unrolled<4>([&](int j) { to[4 * half + j] += four[j]; });
    });
  }

  __device__ __forceinline__ void copy() const {
#pragma unroll 1
    for (int i = 0; has(i); ++i) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + i * to_step),
                   "l"(from + i * col_step)
                   : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Combines term(element) over a row. 0 must be neutral.
  template <int kReduction, typename Term, typename Combine>
  __device__ __forceinline__ float over_row(const Floats<8> (&x)[kNormPacks], Term term,
                                            Combine combine) const {
    float parts[4] = {};
    const auto of_parts = [&] { return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])); };
    for_elements([&](int i, int j) { parts[j % 4] = combine(parts[j % 4], term(x[i][j])); });
    float mine = of_parts();
    unrolled<5>([&](int bit) { mine = combine(mine, __shfl_xor_sync(~0u, mine, 1 << bit)); });
    constexpr int kOffset = kReduction * sizeof(Signals::sums[0]);
    if (is_first_lane()) shared_at<float>(my_sum + kOffset) = mine;
    sync_warps<1>(kWarps);
    const float4 low = shared_at<float4>(all_sums + kOffset),
                 high = shared_at<float4>(all_sums + kOffset + 16);
    const float sums[kWarps] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    unrolled<4>([&](int i) {
      parts[i] = combine(my_team >> i & 1 ? sums[i] : 0, my_team >> (i + 4) & 1 ? sums[i + 4] : 0);
    });
    return of_parts();
  }

  template <int kReduction, typename Term>
  __device__ __forceinline__ float row_mean(const Floats<8> (&x)[kNormPacks], Term term) const {
    return over_row<kReduction>(x, term, [](float a, float b) { return a + b; }) * inverse_k;
  }

  __device__ __forceinline__ void normalise(Floats<8> (&x)[kNormPacks]) const {
    if (p.subtract_mean) {
      const float mean = row_mean<0>(x, [](float value) { return value; });
      for_elements([&](int i, int j) { x[i][j] -= has(i) ? mean : 0; });
    }
    const float inverse_std = rsqrtf(row_mean<1>(x, [](float value) { return value * value; }) + p.eps);
    for_elements([&](int i, int j) { x[i][j] *= weights[i][j] * inverse_std; });
    if (p.norm_bias) unrolled<kNormPacks>([&](int i) { add_parameter(x[i], p.norm_bias, i); });
  }

  // What takes the row to the codes' range.
  __device__ __forceinline__ float dynamic_multiplier(const Floats<8> (&x)[kNormPacks]) const {
    const float q_max = largest_code(std::is_same_v<Q, int8_t> ? DType::kInt8 : DType::kFloat8E4M3);
    const auto larger = [](float a, float b) { return max_or_nan(a, b); };
    const float largest =
        larger(over_row<2>(x, [](float value) { return fabsf(value); }, larger), kSmallestRowMax);
    if (my_scale) shared_at<float>(my_scale) = __fdividef(largest, q_max);
    return __fdividef(q_max, largest);
  }

  __device__ __forceinline__ void prepare() const {
    Floats<8> x[kNormPacks];
    unrolled<kNormPacks>([&](int i) { x[i] = to_floats(read_pack(from + i * col_step, has(i))); });
    const float given = kHasCodes && p.static_scale ? __ldcg(p.static_scale) : 0;
    if (!kHasCodes || p.normalises) {
      normalise(x);
    } else if (p.norm_weight) {
      unrolled<kNormPacks>([&](int i) { x[i] *= weights[i]; });
    }
    if constexpr (kHasCodes) {
      const float multiplier = p.static_scale ? given : dynamic_multiplier(x);
      for_elements([&](int i, int j) { x[i][j] *= multiplier; });
    }
    unrolled<kNormPacks>([&](int i) {
      if (has(i)) shared_at<Pack<Q, 8>>(to + i * to_step) = to_pack<Q>(x[i]);
    });
  }

  const Work& p;
  const float inverse_k = 1.0f / p.x_pairs;
  const T* from;
  int first_col, col_step;
  uint32_t to, to_step, my_sum, all_sums, my_team;  // the last has a bit for each warp
  uint32_t my_scale;                                // 0 for all but a row's first thread
  Floats<8> weights[kNormPacks];
};

}  // namespace ortops::cuda::few_rows
