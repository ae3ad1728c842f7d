// From the warps' sums to y: their total, the bias, the activation and the residual.
#pragma once

#include "ops/matmul/sm90_few_rows_work.cuh"

namespace ortops::cuda::few_rows {

// For each group, a thread has one row of the first half against two rows of x, and then one of the second.
template <int kGroups>
using Sums = Floats<4>[kGroups];

// The warps that are first along k write y.
template <typename T, int kGroups>
class Output {
  static constexpr int kShareBytes = kGroups * 32 * sizeof(float4);  // of a warp

 public:
  __device__ Output(const Work& p, uint32_t memory, int row_warp, int k_warp) : p(p), is_writer(k_warp == 0) {
    const int lane = threadIdx.x % 32, row = 8 * row_warp + lane / 4;
    col = pinned(is_writer && row < p.half_rows ? blockIdx.x * p.pass_cols + row : p.y_cols);
    rows_left = pinned(p.rows - fragment_col()), first_row_offset = pinned(fragment_col() * p.y_cols);
    const int share = row_warp * (p.k_warps - 1) + max(k_warp - 1, 0);
    my_share = pinned(memory + p.shares_offset + share * kShareBytes + lane * sizeof(float4));
    unrolled<2>([&](int half) {
      if (p.bias && has_sum(half)) prefetch_to_l2(bias_at(half));
    });
  }

  // At a pass's start, so that its end need not wait for them.
  __device__ __forceinline__ void read_addends() {
    if (!is_writer) return;
    if (p.bias) unrolled<2>([&](int half) { read_if(has_sum(half), bias[half], bias_at(half)); });
    if (!p.residual) return;
    for_results([&](bool exists, int group, int i, unsigned offset) {
      read_if(exists, residual[group][i], static_cast<const T*>(p.residual) + offset);
    });
  }

  // All of the warps that multiply call this at a pass's end.
  __device__ __forceinline__ void write(Sums<kGroups>& sums, bool is_last) {
    const int warps = p.row_warps * p.k_warps;
    if (!is_writer)
      unrolled<kGroups>([&](int group) {
        shared_at<float4>(share_at(0, group)) = {sums[group][0], sums[group][1], sums[group][2],
                                                 sums[group][3]};
      });
    sync_warps<2>(warps);
    if (is_writer) add_shares(sums);
    if (!is_last) sync_warps<2>(warps);
    if (!is_writer) return;

    unrolled<4 * kGroups>([&](int i) { sums[i / 4][i % 4] += to_float(bias[i % 4 / 2]); });
    if (p.activation != Activation::kNone) apply_activation(sums);
    for_results([&](bool exists, int group, int i, unsigned offset) {
      const auto value = to_pack<T>(Floats<1>{{sums[group][i] + to_float(residual[group][i])}});
      asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on st.global.u16 [%0], %1; }" ::"l"(
                       static_cast<T*>(p.y) + offset),
                   "h"(value.words[0]), "r"(uint32_t{exists}));
    });
    col += gridDim.x * p.pass_cols;
  }

 private:
  static __device__ __forceinline__ void read_if(bool exists, uint16_t& bits, const T* from) {
    asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on ld.global.cg.u16 %0, [%1]; }"
                 : "+h"(bits)
                 : "l"(from), "r"(uint32_t{exists}));
  }
  static __device__ __forceinline__ float to_float(uint16_t bits) {
    return float(reinterpret_cast<T&>(bits));
  }

  __device__ __forceinline__ int col_of(int half) const {
    return col + half * p.half_rows;
  }  // without a gate
  __device__ __forceinline__ bool has_sum(int half) const {
    return (p.gated ? col : col_of(half)) < p.y_cols;
  }
  __device__ __forceinline__ const T* bias_at(int half) const {
    return static_cast<const T*>(p.bias) + (p.gated ? col + half * p.y_cols : col_of(half));
  }
  __device__ __forceinline__ uint32_t share_at(int other, int group) const {
    return my_share + other * kShareBytes + group * 32 * sizeof(float4);
  }

  // Always in the same order.
  __device__ __forceinline__ void add_shares(Sums<kGroups>& sums) const {
#pragma unroll(kGroups == 1 ? kWarps - 1 : 1)
    for (int other = 0; other < (kGroups == 1 ? kWarps : p.k_warps) - 1; ++other) {
      unrolled<kGroups>([&](int group) {
        Floats<4> more{};
        asm volatile("{ .reg .pred on; setp.lt.s32 on, %5, %6; @on ld.shared.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                     : "+f"(more[0]), "+f"(more[1]), "+f"(more[2]), "+f"(more[3])
                     : "r"(share_at(other, group)), "r"(other + 1), "r"(p.k_warps)
                     : "memory");
        sums[group] += more;
      });
    }
  }

  __device__ __forceinline__ void apply_activation(Sums<kGroups>& sums) const {
    with_activation(p.activation, [&](auto function) {
      unrolled<2 * kGroups>([&](int i) {
        float &first = sums[i / 2][i % 2], &second = sums[i / 2][2 + i % 2];
        first = function(first) * (p.gated ? second : 1);
        second = function(second);
      });
    });
  }

  // Calls visit(whether y has it, group, index among the group's sums, offset in y).
  template <typename Visit>
  __device__ __forceinline__ void for_results(Visit visit) const {
    unrolled<4 * kGroups>([&](int i) {
      const int half = i % 4 / 2, row = i / 4 * 8 + i % 2;
      visit((row < rows_left) & (col_of(half) < p.y_cols) & !(half && p.gated), i / 4, i % 4,
            first_row_offset + row * p.y_cols + col_of(half));
    });
  }

  const Work& p;
  const bool is_writer;
  int col;  // of the first half's sums; past y's for a thread that has none
  int rows_left, first_row_offset;
  uint32_t my_share;  // a writer's is the first that it adds
  uint16_t bias[2] = {}, residual[kGroups][4] = {};
};

}  // namespace ortops::cuda::few_rows
