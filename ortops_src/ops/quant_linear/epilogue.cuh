// From a warp's sums to y, for the kernels that work in tiles.
//
// A tile has two halves of the weight's rows: adjacent ones, or the gate's and the up rows. The sums pass
// through shared memory, so that a lane has adjacent columns, and one loop serves the whole tile.
#pragma once

#include "core/cuda/eight_bit.cuh"
#include "core/cuda/fragment.cuh"
#include "ops/quant_linear/quant_linear.h"

namespace ortops::cuda::quant_linear {

// The weight's row at which each half starts.
struct Halves {
  int first, second;
};

struct TiledGemm : QuantLinearParams {
  bool is_packed;   // all that the epilogue touches comes in aligned fours
  unsigned across;  // tiles

  TiledGemm(const QuantLinearParams& p, int half_cols)
      : QuantLinearParams(p),
        is_packed(y_cols % 4 == 0 && aligned_to_16(weight_scale, zero_point, bias, residual, y)),
        across(ceil_div(n, 2 * half_cols)) {}

  __device__ Halves halves_of(int tile, int half_cols) const {
    const int first = (gated ? 1 : 2) * half_cols * tile;
    return {first, first + (gated ? static_cast<int>(y_cols) : half_cols)};
  }

  // In two steps, so that a thread need not wait for the load. Loads go past L1, which may hold what an
  // earlier kernel has since replaced.
  __device__ __forceinline__ float given_scale(int64_t row) const {
    return row_scale || static_scale ? __ldcg(row_scale ? row_scale + row : static_scale) : 1;
  }
  __device__ __forceinline__ float factor_from(float given) const {
    return static_scale ? reciprocal(given) : given;
  }

  // What the epilogue reads for a warp's 16 rows, and kHalf columns of each half.
  template <int kHalf>
  __device__ __forceinline__ void prefetch(int64_t first_row, Halves halves) const {
    const int index = threadIdx.x % 32 / 2, first = threadIdx.x % 2 ? halves.second : halves.first;
    const auto fetch = [&](const void* data, int64_t at) {
      prefetch_to_l2(static_cast<const char*>(data) + at * (dtype == DType::kFloat32 ? 4 : 2));
    };
    if (const int col = first + 32 * index; 32 * index < kHalf && col < n) {
      prefetch_to_l2(weight_scale + col);
      if (bias) fetch(bias, col);
    }
    if (!residual || first_row + index >= m) return;
    unrolled<ceil_div(kHalf, 64)>([&](int i) {
      if (first + 64 * i < y_cols) fetch(residual, (first_row + index) * y_cols + first + 64 * i);
    });
  }
};

// Registers cannot be indexed, so a loop over a half's columns moves the next kStep to its front.
template <int kStep, int kCols, typename Sum>
__device__ __forceinline__ void move_up(Fragment<kCols, Sum>& sums) {
  sums.for_all([&](Sum& sum, int lower, int eight, int odd) {
    if (8 * eight % (kCols / 2) + kStep < kCols / 2) sum = sums.at(lower, eight + kStep / 8, odd);
  });
}

// Up to four adjacent elements. Those past `count` read as the first of `data`: without branches, loads
// overlap.
template <typename T, bool kPacked>
struct Four {
  static __device__ Four<float, kPacked> in_fp32() { return {}; }

  static __device__ __forceinline__ Floats<4> read(const void* data, int64_t at, int count) {
    const T* from = static_cast<const T*>(data);
    if constexpr (kPacked) {
      using Words = std::conditional_t<sizeof(T) == 4, uint4, uint2>;
      const Words words = __ldcg(reinterpret_cast<const Words*>(from + (count > 0 ? at : 0)));
      return to_floats(reinterpret_cast<const Pack<T, 4>&>(words));
    } else {
      Floats<4> values;
      unrolled<4>([&](int i) { values[i] = static_cast<float>(__ldcg(from + (i < count ? at + i : 0))); });
      return values;
    }
  }

  static __device__ __forceinline__ void write(void* data, int64_t at, int count, const Floats<4>& values) {
    T* to = static_cast<T*>(data) + at;
    if constexpr (kPacked) {
      if (count > 0) store(to, to_pack<T>(values));
    } else {
      unrolled<4>([&](int i) {
        if (i < count) store(to + i, to_pack<T>(Floats<1>{{values[i]}}));
      });
    }
  }
};

// Calls body(the Four for this dtype).
template <typename Body>
__device__ __forceinline__ void with_four(DType dtype, bool is_packed, Body body) {
  const auto of = [&]<typename T>() { is_packed ? body(Four<T, true>{}) : body(Four<T, false>{}); };
  dtype == DType::kFloat16    ? of.template operator()<__half>()
  : dtype == DType::kBFloat16 ? of.template operator()<__nv_bfloat16>()
                              : of.template operator()<float>();
}

// A warp's 16 rows by kHalf columns of each half. Made before the MMAs, it has its loads done by their end.
template <int kHalf>
class Strip {
  // A chunk is eight rows by kWidth columns of each half. A lane takes four of both, in each of its passes.
  static constexpr int kWidth = kHalf < 64 ? kHalf : 64, kLanes = kWidth / 4;
  static constexpr int kRowStep = 32 / kLanes, kPasses = 8 / kRowStep, kBlocks = kHalf / kWidth;

 public:
  using Staging = float[8][2 * kWidth + 8];  // the padding spreads rows over the banks

  __device__ __forceinline__ Strip(const TiledGemm& p, int64_t first_row, int64_t rows, Halves halves)
      : p(p), first_row_(first_row), rows_(min(rows - first_row, int64_t{16})) {
    unrolled<2>([&](int lower) {
      row_scales_[lower] = p.given_scale(min(first_row + fragment_row(lower), p.m - 1));
    });
    const int offset = threadIdx.x % kLanes * 4;
    columns[0].first = halves.first + offset, columns[1].first = halves.second + offset;
    read_columns();
  }

  template <typename Sum>
  __device__ __forceinline__ void write(Fragment<2 * kHalf, Sum>& sums, Staging& staging) {
    unrolled<2>([&](int lower) { row_scales_[lower] = p.factor_from(row_scales_[lower]); });
#pragma unroll 1
    for (int block = 0;;) {
#pragma unroll 1
      for (int lower = 0; lower < 2 && 8 * lower < rows_; ++lower) {
        __syncwarp();
        lower ? stage(sums, 1, staging) : stage(sums, 0, staging);
        __syncwarp();
        write_chunk(staging, 8 * lower);
      }
      if (++block == kBlocks) break;
      move_up<kWidth>(sums);
      unrolled<2>([&](int half) { columns[half].first += kWidth; });
      read_columns();
    }
  }

 private:
  // A lane's four of one half.
  struct Columns {
    int first;
    Floats<4> scale, bias;
  };

  template <typename Access>
  __device__ __forceinline__ Floats<4> read(Access, const void* per_column, int half) const {
    return Access::read(per_column, columns[half].first, int(p.n) - columns[half].first);
  }

  __device__ __forceinline__ void read_columns() {
    with_four(p.dtype, p.is_packed, [&](auto access) {
      unrolled<2>([&](int half) { columns[half].scale = read(access.in_fp32(), p.weight_scale, half); });
      if (p.bias) unrolled<2>([&](int half) { columns[half].bias = read(access, p.bias, half); });
    });
  }

  template <typename Sum>
  __device__ __forceinline__ void stage(Fragment<2 * kHalf, Sum>& sums, int lower, Staging& staging) const {
    unrolled<2 * kWidth / 8>([&](int i) {
      const int half = 8 * i / kWidth, eight = (half * kHalf + 8 * i % kWidth) / 8;
      const auto scaled = [&](int odd) {
        return value_of_sum(sums.at(lower, eight, odd)) * row_scales_[lower];
      };
      *reinterpret_cast<float2*>(&staging[fragment_row(0)][8 * i + fragment_col()]) = {scaled(0), scaled(1)};
    });
  }

  __device__ __forceinline__ void write_chunk(const Staging& staging, int top) const {
    const int lane = threadIdx.x % 32, my_row = top + lane / kLanes;
    Floats<4> values[2][kPasses];
    const auto for_fours = [&](auto visit) {
      unrolled<2 * kPasses>([&](int i) { visit(values[i % 2][i / 2], i % 2, i / 2 * kRowStep); });
    };
    for_fours([&](Floats<4>& four, int half, int down) {
      const auto& row = staging[lane / kLanes + down];
      four = to_floats(*reinterpret_cast<const Pack<float, 4>*>(row + half * kWidth + lane % kLanes * 4));
    });
    if (p.zero_point) {
      const Four<float, false> access;
      const Floats<4> zero_points[2] = {read(access, p.zero_point, 0), read(access, p.zero_point, 1)};
      for_fours([&](Floats<4>& four, int half, int down) {
        const float sum = __ldcg(p.row_sum + min(first_row_ + my_row + down, p.m - 1));
        unrolled<4>([&](int i) { four[i] -= zero_points[half][i] * sum; });
      });
    }
    for_fours([&](Floats<4>& four, int half, int) {
      unrolled<4>([&](int i) { four[i] = four[i] * columns[half].scale[i] + columns[half].bias[i]; });
    });
    with_activation(p.activation, [&](auto function) {
      const auto apply = [&](int half) {
        unrolled<4 * kPasses>(
            [&](int i) { values[half][i / 4][i % 4] = function(values[half][i / 4][i % 4]); });
      };
      apply(0);
      p.gated ? unrolled<kPasses>([&](int pass) { values[0][pass] *= values[1][pass]; }) : apply(1);
    });

    // With a gate, the second half lies past y's columns.
    const int64_t row_start = (first_row_ + my_row) * p.y_cols;
    const auto for_results = [&](auto visit) {
      for_fours([&](Floats<4>& four, int half, int down) {
        const int col = columns[half].first,
                  count = my_row + down < rows_ ? static_cast<int>(p.y_cols) - col : 0;
        visit(four, row_start + down * p.y_cols + col, count);
      });
    };
    with_four(p.dtype, p.is_packed, [&](auto access) {
      if (p.residual)
        for_results(
            [&](Floats<4>& four, int64_t at, int count) { four += access.read(p.residual, at, count); });
      for_results([&](Floats<4>& four, int64_t at, int count) { access.write(p.y, at, count, four); });
    });
  }

  const TiledGemm& p;
  int64_t first_row_;
  int rows_;  // that y has; perhaps negative
  Columns columns[2] = {};
  float row_scales_[2];
};

}  // namespace ortops::cuda::quant_linear
