// QuantLinear on Hopper. One warp starts the TMA loads of x and the weight, 128 of k at a time, and each
// warpgroup multiplies 64 rows of the tile. It uses CUTLASS's instructions but not its GEMM templates, whose
// epilogues cannot gate. TMA multicast of the weight within a cluster gains nothing.
#pragma once

#include "core/cuda/sm90_tiles.cuh"
#include "core/cuda/tile_order.cuh"
#include "core/row_count.h"
#include "ops/quant_linear/sm90_epilogue.cuh"

namespace ortops::cuda::quant_linear::sm90 {

template <typename Narrow, int kGroupCount, int kHalfCols, int kStageCount>
struct Tiling {
  using Q = Narrow;
  static constexpr int kGroups = kGroupCount, kHalf = kHalfCols;
  static constexpr unsigned kStages = kStageCount;
  static constexpr int kRows = 64 * kGroups, kCols = 2 * kHalf, kWarps = 4 * kGroups;
  // Two warpgroups need registers from a third, which only a whole warpgroup can give.
  static constexpr int kThreads = kGroups == 1 ? kWarpgroupThreads + 32 : 3 * kWarpgroupThreads;
};

constexpr int kStepTerms = 2 * kPanelCols;

struct Work {
  TensorMap x_map, weight_map;  // which count in pairs of 8-bit values
  TensorMap y_map;              // with panels
  TiledGemm gemm;
  bool has_panels;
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
    Panel<__half, 16> panels[Tile::kHalf >= kPanelCols ? Tile::kWarps : 1][2];
    typename Strip<Tile::kHalf>::Staging staging[Tile::kWarps];
  };
  Ring<Tile::kStages> ring;
};

// Calls visit(first row, halves) for each of the block's tiles.
template <typename Tile, typename Visit>
__device__ __forceinline__ void for_tiles(const TiledGemm& p, int rows, Visit visit) {
  const TileOrder<Tile::kRows> order(rows, p.across);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < order.count(); index += gridDim.x) {
    const uint2 place = order.place(index);
    visit(int(place.y * Tile::kRows), p.halves_of(place.x, Tile::kHalf));
  }
}

template <typename Tile>
__device__ __forceinline__ void start_weight(const Work& work, Shared<Tile>& shared, unsigned item,
                                             unsigned step, Halves halves) {
  auto& stage = shared.stages[item % Tile::kStages];
  shared.ring.wait_for_room(item);
  shared.ring.full_of(item).arrive_and_expect(sizeof(stage.halves) + work.x_box_rows * kStepTerms);
  auto* arrival = reinterpret_cast<uint64_t*>(&shared.ring.full_of(item));
  unrolled<2>([&](int half) {
    cute::SM90_TMA_LOAD_2D::copy(&work.weight_map, arrival, work.weight_policy, &stage.halves[half],
                                 step * kPanelCols, half ? halves.second : halves.first);
  });
}

// A constant weight fills the ring while the kernel before this one runs.
template <typename Tile>
__device__ __forceinline__ void produce(const Work& work, Shared<Tile>& shared) {
  const TiledGemm& p = work.gemm;
  const unsigned early = p.weight_is_constant && !p.row_count ? min(work.steps, Tile::kStages) : 0;
  const uint2 first = TileOrder<Tile::kRows>(p.m, p.across).place(blockIdx.x);
#pragma unroll 1
  for (unsigned item = 0; item < early; ++item)
    start_weight(work, shared, item, item, p.halves_of(first.x, Tile::kHalf));
  take_turn();

  unsigned item = 0;
  for_tiles<Tile>(p, rows_in_use(p.row_count, p.m), [&](int row, Halves halves) {
#pragma unroll 1
    for (unsigned step = 0; step < work.steps; ++step, ++item) {
      if (item >= early) start_weight(work, shared, item, step, halves);
      start_box(work.x_map, shared.ring.full_of(item), &shared.stages[item % Tile::kStages].x,
                int(step * kPanelCols), row);
    }
  });
}

// A step's MMAs, which run asynchronously.
template <typename Q, int kCols, typename Sum>
__device__ __forceinline__ void start_wgmma(Operand x, Operand weight, Fragment<kCols, Sum>& sums,
                                            bool adds) {
  pin(sums);
  begin_wgmma();
  unrolled<kStepTerms / 32>([&](int i) {
    Wgmma<Q, kCols>::times_transposed(x.moved(32 * i), weight.moved(32 * i), sums, adds || i > 0);
  });
  commit_wgmma();
}

template <typename Tile>
__device__ __forceinline__ void multiply(Shared<Tile>& shared, int group, unsigned first, unsigned end,
                                         Fragment<Tile::kCols, SumOf<typename Tile::Q>>& sums) {
  using Q = typename Tile::Q;
  constexpr bool kIsExact = std::is_same_v<Q, int8_t>;
  constexpr int kPart = Tile::kCols < 128 ? Tile::kCols : 128;
  Fragment<kPart> part;
#pragma unroll 1
  for (unsigned item = first; item != end; ++item) {
    const auto& stage = shared.stages[item % Tile::kStages];
    const Operand x = Operand(&stage.x).down(64 * group), weight(stage.halves);
    shared.ring.wait_for_data(item);
    if constexpr (kIsExact) {
      start_wgmma<Q>(x, weight, sums, true);
      wait_for_wgmma<1>();
      if (item != first) shared.ring.release_operand(item - 1);
    } else {
      // fp8 tensor cores keep about 14 bits of a sum, so each step's joins the total outside them.
      unrolled<Tile::kCols / kPart>([&](int i) {
        start_wgmma<Q>(x, weight.down(i * kPart), part, false);
        wait_for_wgmma<0>();
        pin(part);
        if ((i + 1) * kPart == Tile::kCols) shared.ring.release_operand(item);
        part.for_all([&](float value, int half, int eight, int odd) {
          sums.at(half, i * kPart / 8 + eight, odd) += value;
        });
      });
    }
  }
  if constexpr (kIsExact) {
    wait_for_wgmma<0>();
    pin(sums);
    shared.ring.release_operand(end - 1);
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

template <typename Tile>
__device__ __forceinline__ void consume(const Work& work, Shared<Tile>& shared, int warp) {
  constexpr bool kHasRoom = Tile::kCols < 256;  // in registers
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
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&work.weight_map);
    cute::prefetch_tma_descriptor(&work.x_map);
    shared.ring.init(Tile::kWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();

  if (warp >= Tile::kWarps) {
    if constexpr (Tile::kGroups > 1) cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == Tile::kWarps && cute::elect_one_sync()) produce(work, shared);
  } else {
    if constexpr (Tile::kGroups > 1) cutlass::arch::warpgroup_reg_alloc<240>();
    consume(work, shared, warp);
  }
}

template <typename Tile>
int64_t tiles_of(const QuantLinearParams& p) {
  return ceil_div(p.m, Tile::kRows) * ceil_div(p.n, Tile::kCols);
}

template <typename Tile>
void launch_tiles(const QuantLinearParams& p, cudaStream_t stream) {
  static_assert(sizeof(Shared<Tile>) <= 227 << 10);
  const bool has_panels = Tile::kHalf >= kPanelCols && suits_panels(p);
  const int x_box_rows = std::min<int64_t>(p.m, Tile::kRows);
  // A weight that is read once should not push the activations and small caches out of L2.
  const Work work{tensor_map(p.x, p.k / 2, {{p.m, p.k / 2, x_box_rows}}),
                  tensor_map(p.weight, p.k / 2, {{p.n, p.k / 2, Tile::kHalf}}),
                  has_panels ? tensor_map(p.y, p.y_cols, {{p.m, p.y_cols, 16}}) : TensorMap{},
                  TiledGemm(p, Tile::kHalf),
                  has_panels,
                  x_box_rows,
                  static_cast<unsigned>(ceil_div(p.k, kStepTerms)),
                  p.m <= Tile::kRows ? kEarlyEviction : kNormalEviction};
  const int64_t resident = device_attribute(cudaDevAttrMultiProcessorCount);
  launch(quant_linear_sm90_kernel<Tile>, std::min(tiles_of<Tile>(p), resident), Tile::kThreads, stream, work,
         sizeof(Shared<Tile>), Start::kEarly);
}

}  // namespace ortops::cuda::quant_linear::sm90
