// Up to eight rows of x in shared memory, [panels, rows, 64]. Every block normalises them for itself.
#pragma once

#include "ops/matmul/sm90_few_rows_work.cuh"

namespace ortops::cuda::few_rows {

constexpr int kNormPacks = 3;  // that a thread keeps in registers

// Of the warps that have one row.
inline int team_size(int rows) { return kWarps / rows; }

inline bool norm_fits(int rows, int64_t k) { return k <= 8 * kNormPacks * 32 * team_size(rows); }

// All kWarps warps call each function. Only read() needs the earlier kernel's results.
template <typename T>
class HeldInput {
 public:
  __device__ HeldInput(const Work& p, uint32_t memory) : p(p) {
    const unsigned team = p.team, row = threadIdx.x / (32 * team), pack = threadIdx.x % (32 * team);
    const auto place_of = [&](unsigned index) {
      return memory + p.x_offset + pack_offset(index / 8 * p.rows + row, index % 8, row);
    };
    const bool has_row = row < p.rows;
    col_step = pinned(8 * 32 * team), first_col = pinned(has_row ? 8 * pack : p.k);
    from = pinned(static_cast<const T*>(p.x) + (has_row ? row * p.k + first_col : 0));
    to = pinned(place_of(pack)), to_step = pinned(4 * team * p.rows * kLineBytes);
    const uint32_t sums = memory + p.signals_offset + offsetof(Signals, sums);
    my_sum = pinned(sums + threadIdx.x / 32 * 4), all_sums = pinned(sums);
    my_team = pinned(((1u << team) - 1) << row * team);
    // The last step may reach past k.
    for (int index = p.k / 8 + pack; has_row && index < 8 * p.steps * p.step_panels; index += 32 * team)
      shared_at<uint4>(place_of(index)) = {};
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
    p.norm_weight ? normalise() : copy();
    sync_warps<1>(kWarps);
  }

 private:
  __device__ __forceinline__ int col_of(int i) const { return first_col + i * col_step; }
  __device__ __forceinline__ bool has(int i) const { return col_of(i) < p.k; }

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

  template <int kReduction, typename Term>
  __device__ __forceinline__ float row_mean(const Floats<8> (&x)[kNormPacks], Term term) const {
    float parts[4] = {};
    for_elements([&](int i, int j) { parts[j % 4] += term(x[i][j]); });
    float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    unrolled<5>([&](int bit) { sum += __shfl_xor_sync(~0u, sum, 1 << bit); });
    constexpr int kOffset = kReduction * sizeof(Signals::sums[0]);
    if (is_first_lane()) shared_at<float>(my_sum + kOffset) = sum;
    sync_warps<1>(kWarps);
    const float4 low = shared_at<float4>(all_sums + kOffset),
                 high = shared_at<float4>(all_sums + kOffset + 16);
    const float sums[kWarps] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    unrolled<4>([&](int i) {
      parts[i] = (my_team >> i & 1 ? sums[i] : 0) + (my_team >> (i + 4) & 1 ? sums[i + 4] : 0);
    });
    return ((parts[0] + parts[1]) + (parts[2] + parts[3])) * inverse_k;
  }

  __device__ __forceinline__ void normalise() const {
    Floats<8> x[kNormPacks];
    unrolled<kNormPacks>([&](int i) { x[i] = to_floats(read_pack(from + i * col_step, has(i))); });
    if (p.subtract_mean) {
      const float mean = row_mean<0>(x, [](float value) { return value; });
      for_elements([&](int i, int j) { x[i][j] -= has(i) ? mean : 0; });
    }
    const float inverse_std = rsqrtf(row_mean<1>(x, [](float value) { return value * value; }) + p.eps);
    for_elements([&](int i, int j) { x[i][j] *= weights[i][j] * inverse_std; });
    if (p.norm_bias) unrolled<kNormPacks>([&](int i) { add_parameter(x[i], p.norm_bias, i); });
    unrolled<kNormPacks>([&](int i) {
      if (has(i)) shared_at<Pack<T, 8>>(to + i * to_step) = to_pack<T>(x[i]);
    });
  }

  const Work& p;
  const float inverse_k = 1.0f / p.k;
  const T* from;
  int first_col, col_step;
  uint32_t to, to_step, my_sum, all_sums, my_team;  // the last has a bit for each warp
  Floats<8> weights[kNormPacks];
};

}  // namespace ortops::cuda::few_rows
