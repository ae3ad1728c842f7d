// The epilogues of Hopper's tiles for an aligned 16-bit y. The sums stay in their threads. In wide tiles, TMA
// writes y while the next tile's MMAs run.
#pragma once

#include "core/cuda/sm90_tiles.cuh"
#include "ops/activation/for_16_bits.cuh"
#include "ops/quant_linear/epilogue.cuh"

namespace ortops::cuda::quant_linear::sm90 {

inline bool suits_panels(const QuantLinearParams& p) {
  return p.dtype != DType::kFloat32 && !p.zero_point && p.y_cols % 8 == 0 &&
         aligned_to_16(p.weight_scale, p.bias, p.residual, p.y);
}

// Two biases of y's dtype.
__device__ __forceinline__ float2 pair_of(uint32_t bits, DType dtype) {
  const Floats pair = dtype == DType::kFloat16 ? to_floats(Pack<__half, 2>{{bits}})
                                               : to_floats(Pack<__nv_bfloat16, 2>{{bits}});
  return {pair[0], pair[1]};
}

// As Strip, without a gate or a residual, for a narrow tile that is its block's only one. Its time is that of
// its instructions, each fetched for one use, so a thread reads its own scales and biases.
template <int kCols>
class PlainStrip {
 public:
  __device__ __forceinline__ PlainStrip(const TiledGemm& p, int first_row, int first_col)
      : p(p), first_row_(first_row), first_col_(first_col) {
    unrolled<2>([&](int lower) {
      row_scales_[lower] = p.given_scale(min(first_row + fragment_row(lower), int(p.m) - 1));
    });
    unrolled<kCols / 8>([&](int eight) {
      const unsigned pair = min(first_col + 8 * eight + fragment_col(), int(p.n) - 2) / 2u;
      scales_[eight] = __ldcg(reinterpret_cast<const float2*>(p.weight_scale) + pair);
      if (p.bias) biases_[eight] = __ldcg(static_cast<const uint32_t*>(p.bias) + pair);
    });
  }

  template <typename Sum>
  __device__ __forceinline__ void write(Fragment<kCols, Sum>& sums, Panel<__half, 16>& staging) {
    unrolled<2>([&](int lower) { row_scales_[lower] = p.factor_from(row_scales_[lower]); });
    Fragment<kCols> values;
    values.for_all([&](float& value, int lower, int eight, int odd) {
      const float2 scale = scales_[eight], bias = pair_of(biases_[eight], p.dtype);
      value = value_of_sum(sums.at(lower, eight, odd)) * row_scales_[lower] * (odd ? scale.y : scale.x) +
              (odd ? bias.y : bias.x);
    });
    with_16_bit_activation(p.activation, [&](auto function) {
      values.for_all([&](float& value, int, int, int) { value = function(value); });
    });
    const auto put = [&]<typename T>(T* y) {
      store_fragment(values, reinterpret_cast<Panel<T, 16>&>(staging), y + first_row_ * p.n + first_col_, p.n,
                     int(p.m) - first_row_, int(p.n) - first_col_);
    };
    p.dtype == DType::kFloat16 ? put(static_cast<__half*>(p.y)) : put(static_cast<__nv_bfloat16*>(p.y));
  }

 private:
  const TiledGemm& p;
  int first_row_, first_col_;
  float row_scales_[2];
  float2 scales_[kCols / 8];
  uint32_t biases_[kCols / 8] = {};
};

// As Strip. A round takes a panel's columns of each half.
template <int kHalf>
class PanelStrip {
  static constexpr int kRounds = kHalf / kPanelCols;
  using Values = Fragment<kPanelCols>;

 public:
  using Staging = Panel<__half, 16>[2];

  // Only starts loads. Past the edges they take any valid place, as TMA leaves those results out.
  __device__ __forceinline__ PanelStrip(const TiledGemm& p, int first_row, int, Halves halves)
      : p(p), first_row_(first_row), halves_(halves) {
    unrolled<2>([&](int lower) {
      row_scales_[lower] = p.given_scale(min(first_row + fragment_row(lower), int(p.m) - 1));
    });
    unrolled<2 * kRounds>([&](int i) {
      const int col = min(start_of(i % 2, i / 2) + 2 * int(threadIdx.x % 32), int(p.n) - 2);
      scales_[i / 2][i % 2] = __ldcg(reinterpret_cast<const float2*>(p.weight_scale + col));
      if (p.bias) biases_[i / 2][i % 2] = __ldcg(static_cast<const uint32_t*>(p.bias) + col / 2);
    });
  }

  template <typename Sum>
  __device__ __forceinline__ void write(Fragment<2 * kHalf, Sum>& sums, Staging& staging,
                                        const TensorMap& y_map) {
    unrolled<2>([&](int lower) { row_scales_[lower] = p.factor_from(row_scales_[lower]); });
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      uint4 residual[2][4];
      if (p.residual) for_results([&](int half) { read_residual(residual[half], start_of(half, round)); });
      Values values[2];
      unrolled<2>([&](int half) { scale(sums, half, values[half]); });
      with_16_bit_activation(p.activation, [&](auto function) {
        for_results([&](int half) {
          values[half].for_all([&](float& value, int, int, int) { value = function(value); });
        });
      });
      if (p.gated)
        values[0].for_all(
            [&](float& gate, int lower, int eight, int odd) { gate *= values[1].at(lower, eight, odd); });

      if (is_first_lane()) cute::tma_store_wait<0>();
      __syncwarp();
      for_results([&](int half) {
        p.dtype == DType::kFloat16 ? put<__half>(values[half], residual[half], staging[half])
                                   : put<__nv_bfloat16>(values[half], residual[half], staging[half]);
      });
      in_order([] { cute::tma_store_fence(); });
      __syncwarp();
      if (is_first_lane()) {
        for_results([&](int half) {
          cute::SM90_TMA_STORE_2D::copy(&y_map, &staging[half], start_of(half, round), first_row_);
        });
        cute::tma_store_arrive();
      }
      move_up<kPanelCols>(sums);
      unrolled<2 * kRounds - 2>([&](int i) {
        scales_[i / 2][i % 2] = scales_[i / 2 + 1][i % 2], biases_[i / 2][i % 2] = biases_[i / 2 + 1][i % 2];
      });
    }
  }

  // Before the block ends, as the TMA stores read its shared memory.
  static __device__ __forceinline__ void finish() {
    if (is_first_lane()) cute::tma_store_wait<0>();
  }

 private:
  __device__ __forceinline__ int start_of(int half, int round) const {
    return (half ? halves_.second : halves_.first) + round * kPanelCols;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_results(Visit visit) const {
    visit(0);
    if (!p.gated) visit(1);
  }

  // A lane has a pack of every fourth row.
  __device__ __forceinline__ void read_residual(uint4 (&packs)[4], int first_col) const {
    const int lane = threadIdx.x % 32, col = min(first_col + lane % 8 * 8, int(p.y_cols) - 8);
    unrolled<4>([&](int i) {
      const int row = min(first_row_ + 4 * i + lane / 8, int(p.m) - 1);
      packs[i] = __ldcg(static_cast<const uint4*>(p.residual) + (int64_t{row} * int(p.y_cols) + col) / 8);
    });
  }

  // Each lane has read one pair of columns, and passes it to the lanes that have those sums.
  template <typename Sum>
  __device__ __forceinline__ void scale(Fragment<2 * kHalf, Sum>& sums, int half, Values& values) const {
    const auto passed = [](float2 pair, int eight, int odd) {
      return __shfl_sync(~0u, odd ? pair.y : pair.x, 4 * eight + threadIdx.x % 4);
    };
    const float2 bias = pair_of(biases_[0][half], p.dtype);
    unrolled<2 * Values::kEights>([&](int i) {
      const int eight = i / 2, odd = i % 2;
      const float factor = passed(scales_[0][half], eight, odd), addend = passed(bias, eight, odd);
      unrolled<2>([&](int lower) {
        const float sum = value_of_sum(sums.at(lower, half * kHalf / 8 + eight, odd));
        values.at(lower, eight, odd) = sum * row_scales_[lower] * factor + addend;
      });
    });
  }

  // The residual comes to the sums' layout through the panel.
  template <typename T>
  __device__ __forceinline__ void put(Values& values, const uint4 (&residual)[4],
                                      Panel<__half, 16>& staging) const {
    auto& panel = reinterpret_cast<Panel<T, 16>&>(staging);
    if (p.residual) {
      unrolled<4>([&](int i) { panel.at(4 * i + threadIdx.x % 32 / 8, threadIdx.x % 8) = residual[i]; });
      __syncwarp();
      unrolled<4>([&](int index) {
        const Floats addends = to_floats(panel.read_square(0, index));
        unrolled<8>([&](int i) { values.at(i / 2 % 2, 2 * index + i / 4, i % 2) += addends[i]; });
      });
      __syncwarp();
    }
    unrolled<4>([&](int index) { panel.write_square(index, square_of<T>(values, index)); });
  }

  const TiledGemm& p;
  int first_row_;
  Halves halves_;
  float row_scales_[2];
  float2 scales_[kRounds][2];
  uint32_t biases_[kRounds][2] = {};
};

}  // namespace ortops::cuda::quant_linear::sm90
