// QuantLinear on Hopper. One warp starts the TMA loads of x and the weight, 128 of k at a time, and each
// warpgroup multiplies 64 rows of the tile. It uses CUTLASS's instructions but not its GEMM templates, whose
// epilogues cannot gate. TMA multicast of the weight within a cluster gains nothing.
#pragma once

#include "core/cuda/sm90_gemm.cuh"
#include "core/row_count.h"
#include "ops/quant_linear/sm90_epilogue.cuh"

namespace ortops::cuda::quant_linear::sm90 {

template <typename Narrow, int kGroupCount, int kHalfCols, int kStageCount>
struct Tiling : Roles<kGroupCount, kGroupCount == 1 ? 0 : 24> {
  using Q = Narrow;
  static constexpr int kHalf = kHalfCols;
  static constexpr unsigned kStages = kStageCount;
  static constexpr int kRows = 64 * kGroupCount, kCols = 2 * kHalf;
};

constexpr int kStepTerms = 2 * kPanelCols;

struct Work {
  TensorMap x_map, weight_map;  // which count in pairs of 8-bit values
  TensorMap y_map;              // with panels
  TiledGemm gemm;
  bool has_panels;
  bool is_plain;   // each block has one tile, which suits a PlainStrip
  bool is_brief;   // and takes about as long as a launch
  int x_box_rows;  // filling rows past the end with zeros would take longer than reading them
  unsigned steps;  // of each tile
  uint64_t weight_policy;
};

template <typename Tile>
struct Shared {
  struct Stage {
    Panel<typename Tile::Q, Tile::kRows> x;
    Panel<typename Tile::Q, Tile::kHalf> halves[2];
  } stages[Tile::kStages];
  union {
    Panel<__half, 16> plain[Tile::kWarps];
    Panel<__half, 16> panels[Tile::kHalf >= kPanelCols ? Tile::kWarps : 1][2];
    typename Strip<Tile::kHalf>::Staging staging[Tile::kWarps];
  };
  Ring<Tile::kStages> ring;
};

// Calls visit(first row, halves) for each of the block's tiles.
template <typename Tile, typename Visit>
__device__ __forceinline__ void for_tiles(const TiledGemm& p, int rows, Visit visit) {
  TileScheduler<Tile::kRows> tiles(p.across, rows);
#pragma unroll 1
  for (unsigned turn = 0; tiles.has(turn); ++turn) {
    const GemmTile tile = tiles.at(turn);
    visit(tile.row, p.halves_of(tile.across, Tile::kHalf));
  }
}

template <typename Tile>
__device__ __forceinline__ void start_weight(const Work& work, Shared<Tile>& shared, unsigned item,
                                             unsigned step, Halves halves) {
  auto& stage = shared.stages[item % Tile::kStages];
  shared.ring.wait_for_room(item);
  shared.ring.full_of(item).arrive_and_expect(sizeof(stage.halves) + work.x_box_rows * kStepTerms);
  unrolled<2>([&](int half) {
    start_box(work.weight_policy, work.weight_map, shared.ring.full_of(item), &stage.halves[half],
              int(step * kPanelCols), half ? halves.second : halves.first);
  });
}

// In a run of brief kernels, early launches would pile up several deep, and slow the kernel that is at work.
__device__ __forceinline__ void take_turn_of(const Work& work) {
  if (work.is_brief) wait_for_earlier_kernel();
  take_turn();
}

// A constant weight fills the ring while the kernel before this one runs.
template <typename Tile>
__device__ __forceinline__ void produce(const Work& work, Shared<Tile>& shared) {
  const TiledGemm& p = work.gemm;
  const unsigned early = p.weight_is_constant && !p.row_count ? min(work.steps, Tile::kStages) : 0;
  const GemmTile first = TileScheduler<Tile::kRows>(p.across, int(p.m)).at(0);
#pragma unroll 1
  for (unsigned item = 0; item < early; ++item)
    start_weight(work, shared, item, item, p.halves_of(first.across, Tile::kHalf));
  const auto start_x = [&](unsigned item, unsigned step, int row) {
    start_box(work.x_map, shared.ring.full_of(item), &shared.stages[item % Tile::kStages].x,
              int(step * kPanelCols), row);
  };
  take_turn_of(work);
#pragma unroll 1
  for (unsigned item = 0; item < early; ++item) start_x(item, item, first.row);

  unsigned item = 0;
  for_tiles<Tile>(p, rows_in_use(p.row_count, p.m), [&](int row, Halves halves) {
    unsigned step = item ? 0 : early;
#pragma unroll 1
    for (item += step; step < work.steps; ++step, ++item)
      start_weight(work, shared, item, step, halves), start_x(item, step, row);
  });
}

template <typename Tile>
__device__ __forceinline__ void multiply(Shared<Tile>& shared, int group, unsigned first, unsigned end,
                                         Fragment<Tile::kCols, SumOf<typename Tile::Q>>& sums) {
  using Q = typename Tile::Q;
  const auto x_of = [&](unsigned item) {
    return Operand(&shared.stages[item % Tile::kStages].x).down(64 * group);
  };
  const auto weight_of = [&](unsigned item) { return Operand(shared.stages[item % Tile::kStages].halves); };
  if constexpr (std::is_same_v<Q, int8_t>) {
    start_steps(shared.ring, first, end, [&](unsigned item) {
      start_panel<Q, Tile::kCols, 1>(x_of(item), weight_of(item), &sums, true);
    });
    finish_steps(shared.ring, end);
    pin(sums);
  } else {
    // fp8 tensor cores keep about 14 bits of a sum, so each step's joins the total outside them.
    constexpr int kPart = Tile::kCols < 128 ? Tile::kCols : 128;
    Fragment<kPart> part;
#pragma unroll 1
    for (unsigned item = first; item != end; ++item) {
      const Operand x = x_of(item), weight = weight_of(item);
      shared.ring.wait_for_data(item);
      unrolled<Tile::kCols / kPart>([&](int i) {
        start_panel<Q, kPart, 1>(x, weight.down(i * kPart), &part, false);
        wait_for_wgmma<0>();
        pin(part);
        if ((i + 1) * kPart == Tile::kCols) shared.ring.release_operand(item);
        part.for_all([&](float value, int half, int eight, int odd) {
          sums.at(half, i * kPart / 8 + eight, odd) += value;
        });
      });
    }
  }
}

// With kReadsAhead, a Result holds its scales and biases during the MMAs.
template <typename Result, bool kReadsAhead, typename Tile, typename Write>
__device__ __forceinline__ void take_tiles(const Work& work, Shared<Tile>& shared, int warp, Write write) {
  const TiledGemm& p = work.gemm;
  const int rows = rows_in_use(p.row_count, p.m);
  unsigned item = 0;
  for_tiles<Tile>(p, rows, [&](int row, Halves halves) {
    const int top = row + 16 * warp;
    p.prefetch<Tile::kHalf>(top, halves);
    Fragment<Tile::kCols, SumOf<typename Tile::Q>> sums = {};
    if constexpr (!kReadsAhead) multiply(shared, warp / 4, item, item + work.steps, sums);
    Result result(p, top, rows, halves);
    if constexpr (kReadsAhead) multiply(shared, warp / 4, item, item + work.steps, sums);
    write(result, sums);
    item += work.steps;
  });
}

// Before its turn it finds its tile, and asks L2 for the scales, and for the steps past the ring.
template <typename Tile>
__device__ __forceinline__ void take_plain_tile(const Work& work, Shared<Tile>& shared, int warp) {
  const TiledGemm& p = work.gemm;
  const GemmTile tile = TileScheduler<Tile::kRows>(p.across, int(p.m)).at(0);
  const int col = tile.across * Tile::kCols;
  if (warp == 2) p.prefetch<Tile::kHalf>(p.m, {col, col + Tile::kHalf});
  if (const unsigned step = Tile::kStages + threadIdx.x % 32;
      warp < 2 && tile.row == 0 && step < work.steps && work.steps <= 32)
    prefetch_box(work.weight_map, int(step * kPanelCols), col + warp * Tile::kHalf);
  take_turn_of(work);
  PlainStrip<Tile::kCols> result(p, tile.row + 16 * warp, col);
  Fragment<Tile::kCols, SumOf<typename Tile::Q>> sums = {};
  multiply(shared, 0, 0, work.steps, sums);
  result.write(sums, shared.plain[warp]);
}

template <typename Tile>
__device__ __forceinline__ void consume(const Work& work, Shared<Tile>& shared, int warp) {
  constexpr bool kHasRoom = Tile::kCols < 256;  // in registers
  if constexpr (Tile::kHalf < kPanelCols) {
    if (work.is_plain) return take_plain_tile(work, shared, warp);
  }
  take_turn();
  if constexpr (Tile::kHalf >= kPanelCols) {
    if (work.has_panels) {
      using Result = PanelStrip<Tile::kHalf>;
      take_tiles<Result, kHasRoom || std::is_same_v<typename Tile::Q, int8_t>>(
          work, shared, warp,
          [&](Result& result, auto& sums) { result.write(sums, shared.panels[warp], work.y_map); });
      return Result::finish();
    }
  }
  take_tiles<Strip<Tile::kHalf>, kHasRoom>(
      work, shared, warp, [&](auto& result, auto& sums) { result.write(sums, shared.staging[warp]); });
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    quant_linear_sm90_kernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  open_ring(shared.ring, Tile::kWarps, work.weight_map, work.x_map);
  __syncthreads();
  Tile::run(
      [&] {
        if (Tile::is_loader()) produce(work, shared);
      },
      [&](int warp) { consume(work, shared, warp); });
}

template <typename Tile>
int64_t tiles_of(const QuantLinearParams& p) {
  return ceil_div(p.m, Tile::kRows) * ceil_div(p.n, Tile::kCols);
}

template <typename Tile>
void launch_tiles(QuantLinearParams p, cudaStream_t stream) {
  static_assert(sizeof(Shared<Tile>) <= 227 << 10);
  const bool at_once = tiles_of<Tile>(p) <= device_attribute(cudaDevAttrMultiProcessorCount);
  if (at_once) p.row_count = nullptr;  // reading it would take time, and save none
  const bool has_panels = Tile::kHalf >= kPanelCols && suits_panels(p);
  const bool is_plain = Tile::kHalf < kPanelCols && at_once && suits_panels(p) && !p.gated && !p.residual;
  const int x_box_rows = std::min<int64_t>(p.m, Tile::kRows);
  // A weight that is read once should not push the activations and small caches out of L2.
  const Work work{tensor_map(p.x, p.k / 2, {{p.m, p.k / 2, x_box_rows}}),
                  tensor_map(p.weight, p.k / 2, {{p.n, p.k / 2, Tile::kHalf}}),
                  has_panels ? tensor_map(p.y, p.y_cols, {{p.m, p.y_cols, 16}}) : TensorMap{},
                  TiledGemm(p, Tile::kHalf),
                  has_panels,
                  is_plain,
                  is_plain && p.m > 64 && p.m <= 128 && p.n * p.k <= 3 << 20,
                  x_box_rows,
                  static_cast<unsigned>(ceil_div(p.k, kStepTerms)),
                  p.m <= Tile::kRows ? kEarlyEviction : kNormalEviction};
  const auto kernel = quant_linear_sm90_kernel<Tile>;
  prefer_shared_memory_to_l1(kernel);
  launch_persistent(kernel, tiles_of<Tile>(p), Tile::kThreads, sizeof(Shared<Tile>), work, stream);
}

}  // namespace ortops::cuda::quant_linear::sm90
