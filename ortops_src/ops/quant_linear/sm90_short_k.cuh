// fp8 QuantLinear on Hopper for many rows and a short k, where the epilogue takes as long as the MMAs. A
// block keeps 128 rows of the weight in shared memory, with their scales and biases. Each of its three
// warpgroups streams tiles of x through a ring of its own, and they run out of step, so that epilogues
// overlap MMAs.
#pragma once

#include "core/cuda/sm90_gemm.cuh"
#include "core/row_count.h"
#include "ops/quant_linear/sm90_epilogue.cuh"

namespace ortops::cuda::quant_linear::short_k {

using Q = __nv_fp8_e4m3;
using Block = Roles<3, 24>;
using GroupTurns = Turns<Block::kGroups, kWarpgroupThreads>;
constexpr int kRows = 64, kHalf = kPanelCols, kCols = 2 * kHalf, kStepTerms = 2 * kPanelCols;
constexpr unsigned kMostSteps = 6, kStages = 4;

struct Work {
  TensorMap x_map, weight_map, y_map;
  TiledGemm gemm;
  unsigned steps;
};

// Of two adjacent columns.
struct alignas(16) Factors {
  float2 scale, bias;
};

struct Shared {
  Panel<Q, kHalf> weight[kMostSteps][2];
  Panel<Q, kRows> x[Block::kGroups][kStages];
  Panel<__half, 16> staging[Block::kWarps];
  Factors factors[2][kHalf / 2];
  Ring<kStages> rings[Block::kGroups];
  Barrier weight_landed, weight_used;  // with the factors
};

// A block's tiles: the same rows in each of its columns. Most blocks have one column, which they share evenly
// with others. The spare ones, too few for one more in every column, take the last rows of several each.
struct Share {
  unsigned first_col, col_stride;  // counted in tiles
  unsigned first_row, row_stride;
  unsigned tiles;  // in a column; with several columns a multiple of the warpgroups, which keep their order

  __device__ __forceinline__ explicit Share(const TiledGemm& p) {
    const unsigned down = ceil_div(rows_in_use(p.row_count, p.m), kRows);
    const unsigned sharers = gridDim.x / p.across, spares = gridDim.x % p.across;
    const unsigned even = spares ? down / ((p.across + spares - 1) / spares * sharers + 1) : 0;
    const unsigned last = even - even % Block::kGroups, place = blockIdx.x / p.across;
    const bool is_spare = place == sharers;
    first_col = blockIdx.x % p.across, col_stride = is_spare ? spares : p.across;
    first_row = (is_spare ? down - last : place) * kRows, row_stride = (is_spare ? 1 : sharers) * kRows;
    tiles = is_spare ? last : (down - last + sharers - 1 - place) / sharers;
  }

  // Calls visit(halves, the parity of its barriers).
  template <typename Visit>
  __device__ __forceinline__ void for_columns(const TiledGemm& p, Visit visit) const {
#pragma unroll 1
    for (unsigned col = first_col, parity = 0; col < p.across && tiles; col += col_stride, parity ^= 1)
      visit(p.halves_of(col, kHalf), parity);
  }

  // Calls visit(first row) for a warpgroup's tiles.
  template <typename Visit>
  __device__ __forceinline__ void for_rows(int group, Visit visit) const {
#pragma unroll 1
    for (unsigned tile = group; tile < tiles; tile += Block::kGroups)
      visit(int(first_row + tile * row_stride));
  }
};

// By a whole warp. Past the edge it reads any valid place, as TMA leaves those results out.
__device__ __forceinline__ void load_weights(const Work& work, Shared& shared, const Share& share) {
  const TiledGemm& p = work.gemm;
  share.for_columns(p, [&](Halves halves, unsigned parity) {
    shared.weight_used.wait(parity ^ 1);
    if (is_first_lane()) {
      shared.weight_landed.expect(work.steps * sizeof(shared.weight[0]));
#pragma unroll 1
      for (unsigned i = 0; i < 2 * work.steps; ++i) {
        start_box(work.weight_map, shared.weight_landed, &shared.weight[i / 2][i % 2],
                  int(i / 2 * kPanelCols), i % 2 ? halves.second : halves.first);
      }
    }
    unrolled<2>([&](int half) {
      const int lane = threadIdx.x % 32;
      const unsigned pair = min((half ? halves.second : halves.first) / 2 + lane, int(p.n) / 2 - 1);
      const uint32_t biases = p.bias ? __ldcg(static_cast<const uint32_t*>(p.bias) + pair) : 0;
      shared.factors[half][lane] = {__ldcg(reinterpret_cast<const float2*>(p.weight_scale) + pair),
                                    sm90::pair_of(biases, p.dtype)};
    });
    shared.weight_landed.arrive();
  });
}

// y pushes x out of L2, so the steps that must wait for room in the ring set out from memory at once.
__device__ __forceinline__ void load_x(const Work& work, Shared& shared, const Share& share, int group) {
  auto& ring = shared.rings[group];
  unsigned item = 0;
  share.for_columns(work.gemm, [&](Halves, unsigned) {
    share.for_rows(group, [&](int row) {
#pragma unroll 1
      for (unsigned step = kStages; step < work.steps; ++step)
        prefetch_box(work.x_map, int(step * kPanelCols), row);
#pragma unroll 1
      for (unsigned step = 0; step < work.steps; ++step, ++item) {
        auto& panel = shared.x[group][item % kStages];
        ring.wait_for_room(item);
        ring.full_of(item).arrive_and_expect(sizeof(panel));
        start_box(work.x_map, ring.full_of(item), &panel, int(step * kPanelCols), row);
      }
    });
  });
}

// As in the other tiles, each step's sums join the total outside the tensor cores. The next warpgroup starts
// when this one is halfway.
__device__ __forceinline__ void multiply(Shared& shared, int group, unsigned first, unsigned steps,
                                         const GroupTurns& turns, Fragment<kCols>& sums) {
  auto& ring = shared.rings[group];
  const unsigned middle = (steps - 1) / 2;
  const Operand x(shared.x[group]), weight(shared.weight[0]);
  const auto take_step = [&](unsigned step, Fragment<kCols>& into) {
    const unsigned item = first + step;
    ring.wait_for_data(item);
    start_panel<Q, kCols, 1>(x.down(item % kStages * kRows), weight.down(step * kCols), &into, false);
    wait_for_wgmma<0>();
    pin(into);
    ring.release_operand(item);
    if (step == middle) turns.pass();
  };
  turns.wait();
  take_step(0, sums);
  Fragment<kCols> part;
#pragma unroll 1
  for (unsigned step = 1; step < steps; ++step) {
    take_step(step, part);
    part.for_all([&](float value, int lower, int eight, int odd) { sums.at(lower, eight, odd) += value; });
  }
}

// A warp's 16 rows from `top` on, with PanelStrip's arithmetic. The halves share the activation's code.
__device__ __forceinline__ void write(const Work& work, Shared& shared, int warp, int top, Halves halves,
                                      const float (&row_scales)[2], Fragment<kCols>& sums) {
  using Values = Fragment<kHalf>;
  const TiledGemm& p = work.gemm;
  const auto scale = [&](int half, Values& values) {
    unrolled<Values::kEights>([&](int eight) {
      const Factors factors = shared.factors[half][4 * eight + threadIdx.x % 4];
      unrolled<2>([&](int lower) {
        const float* pair = &sums.at(lower, half * Values::kEights + eight, 0);
        values.at(lower, eight, 0) = pair[0] * row_scales[lower] * factors.scale.x + factors.bias.x;
        values.at(lower, eight, 1) = pair[1] * row_scales[lower] * factors.scale.y + factors.bias.y;
      });
    });
  };
  Values values;
  scale(0, values);
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    with_16_bit_activation(p.activation, [&](auto function) {
      values.for_all([&](float& value, int, int, int) { value = function(value); });
    });
    if (p.gated) {
      Values up;
      scale(1, up);
      values.for_all([&](float& gate, int lower, int eight, int odd) { gate *= up.at(lower, eight, odd); });
    }
    if (is_first_lane()) cute::tma_store_wait<0>();
    __syncwarp();
    const auto put = [&]<typename T>(Panel<T, 16>& panel) {
      unrolled<4>([&](int index) { panel.write_square(index, square_of<T>(values, index)); });
    };
    auto& staging = shared.staging[warp];
    p.dtype == DType::kFloat16 ? put(staging) : put(reinterpret_cast<Panel<__nv_bfloat16, 16>&>(staging));
    in_order([] { cute::tma_store_fence(); });
    __syncwarp();
    if (is_first_lane()) {
      cute::SM90_TMA_STORE_2D::copy(&work.y_map, &staging, is_first ? halves.first : halves.second, top);
      cute::tma_store_arrive();
    }
    if (p.gated || !is_first) return;
    scale(1, values);
  }
}

__device__ __forceinline__ void consume(const Work& work, Shared& shared, int warp) {
  const TiledGemm& p = work.gemm;
  const Share share(p);
  const GroupTurns turns;
  const int group = warp / 4;
  unsigned item = 0;
  share.for_columns(p, [&](Halves halves, unsigned parity) {
    shared.weight_landed.wait(parity);
    share.for_rows(group, [&](int row) {
      const int top = row + warp % 4 * 16;
      float row_scales[2];
      unrolled<2>([&](int lower) {
        row_scales[lower] = p.given_scale(min(top + fragment_row(lower), int(p.m) - 1));
      });
      Fragment<kCols> sums;
      multiply(shared, group, item, work.steps, turns, sums);
      item += work.steps;
      unrolled<2>([&](int lower) { row_scales[lower] = p.factor_from(row_scales[lower]); });
      write(work, shared, warp, top, halves, row_scales, sums);
    });
    shared.weight_used.arrive();
  });
  if (group == share.tiles % Block::kGroups) turns.wait();  // for the last pass
  if (is_first_lane()) cute::tma_store_wait<0>();           // as the stores read shared memory
}

static __global__ void __launch_bounds__(Block::kThreads, 1)
    quant_linear_short_k_sm90_kernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.weight_landed.init(32), shared.weight_used.init(32 * Block::kWarps);
  for (auto& ring : shared.rings) open_ring(ring, 4);
  if (threadIdx.x == 32) {
    for (const TensorMap* map : {&work.weight_map, &work.x_map, &work.y_map})
      cute::prefetch_tma_descriptor(map);
  }
  __syncthreads();
  take_turn();
  Block::run(
      [&] {
        const Share share(work.gemm);
        if (const int group = warp_index() - Block::kWarps; group == Block::kGroups) {
          load_weights(work, shared, share);
        } else if (cute::elect_one_sync()) {
          load_x(work, shared, share, group);
        }
      },
      [&](int warp) { consume(work, shared, warp); });
}

// Gives false, with nothing launched, unless the blocks have enough tiles to repay the wait for their
// weights.
inline bool try_launch(const QuantLinearParams& p, cudaStream_t stream) {
  constexpr int kFewestTiles = 11;
  static_assert(sizeof(Shared) <= 227 << 10);
  if (p.operand_dtype == DType::kInt8 || p.k > kMostSteps * kStepTerms) return false;
  if (p.residual || !sm90::suits_panels(p)) return false;
  const TiledGemm gemm(p, kHalf);
  const int64_t blocks = device_attribute(cudaDevAttrMultiProcessorCount);
  // With fewer than three blocks for each column, too many of the spare ones may be idle.
  if (3 * gemm.across > blocks || ceil_div(p.m, kRows) * gemm.across < kFewestTiles * blocks) return false;
  const Work work{tensor_map(p.x, p.k / 2, {{p.m, p.k / 2, kRows}}),
                  tensor_map(p.weight, p.k / 2, {{p.n, p.k / 2, kHalf}}),
                  tensor_map(p.y, p.y_cols, {{p.m, p.y_cols, 16}}), gemm,
                  static_cast<unsigned>(ceil_div(p.k, kStepTerms))};
  launch(quant_linear_short_k_sm90_kernel, blocks, Block::kThreads, stream, work, sizeof(Shared),
         Start::kEarly);
  return true;
}

}  // namespace ortops::cuda::quant_linear::short_k
