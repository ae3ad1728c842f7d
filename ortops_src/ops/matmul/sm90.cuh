// Linear on Hopper, with the bias and the activation applied in registers. One warp starts the TMA loads of x
// and the weight, 64 of k at a time. Warpgroups take tiles of the result in turn (ping-pong), so that one's
// activation and stores overlap the other's MMAs.
#pragma once

#include "core/cuda/sm90_gemm.cuh"
#include "core/row_count.h"
#include "ops/matmul/matmul.h"
#include "ops/matmul/sm90_epilogue.cuh"

namespace ortops::cuda::sm90_linear {

// A tile has kSlices x 64 rows. With a gate, its first kYCols columns come from the gate's rows of the
// weight, and the others from the matching up rows, so a thread holds both factors of each of its results.
template <typename Element, int kSliceCount, int kColCount, int kStageCount, int kGroupCount, bool kHasGate>
struct Tiling : Roles<kGroupCount, kGroupCount == 1 ? 0 : 40> {
  using T = Element;
  static constexpr int kSlices = kSliceCount, kCols = kColCount;
  static constexpr bool kGated = kHasGate;
  static constexpr int kYCols = kGated ? kCols / 2 : kCols;  // and the weight's rows in one TMA box
  static constexpr unsigned kStages = kStageCount;
  static constexpr int kRows = 64 * kSlices;
};

struct Work {
  TensorMap x_map, weight_map;
  const void* bias;
  void* y;
  const int32_t* row_count;
  int m, n, k;  // n counts the columns of y; the up rows of a gated weight start there
  Activation activation;
};

template <typename Tile>
struct Shared {
  struct Stage {
    Panel<typename Tile::T, Tile::kRows> x;
    Panel<typename Tile::T, Tile::kCols> weight;
  } stages[Tile::kStages];
  Panel<typename Tile::T, 16> staging[Tile::kWarps];
  Ring<Tile::kStages> ring;
};

template <typename Tile>
__device__ __forceinline__ TileScheduler<Tile::kRows> scheduler_of(const Work& p) {
  return TileScheduler<Tile::kRows>(ceil_div(p.n, Tile::kYCols), int(rows_in_use(p.row_count, p.m)));
}

template <typename Tile>
__device__ __forceinline__ void produce(const Work& p, Shared<Tile>& shared) {
  auto tiles = scheduler_of<Tile>(p);
  unsigned item = 0;
  for (unsigned turn = 0; tiles.has(turn); ++turn) {
    const GemmTile tile = tiles.at(turn);
    const int row = tile.row, col = tile.across * Tile::kYCols;
    for (int term = 0; term < p.k; term += kPanelCols, ++item) {
      auto& stage = shared.stages[item % Tile::kStages];
      Barrier& arrival = shared.ring.full_of(item);
      shared.ring.wait_for_room(item);
      arrival.arrive_and_expect(sizeof(stage));
      start_box(p.x_map, arrival, &stage.x, term, row);
      start_box(p.weight_map, arrival, &stage.weight, term, col);
      if constexpr (Tile::kGated)
        start_box(p.weight_map, arrival, stage.weight.packs[Tile::kYCols], term, p.n + col);
    }
  }
}

template <typename Tile>
__device__ __forceinline__ void consume(const Work& p, Shared<Tile>& shared, int warp) {
  using T = typename Tile::T;
  auto tiles = scheduler_of<Tile>(p);
  const unsigned steps = ceil_div(p.k, kPanelCols);
  Fragment<Tile::kCols> sums[Tile::kSlices] = {};  // a tile's first MMA overwrites them
  take_tiles_in_turn<Tile::kGroups>(tiles, steps, warp, [&](GemmTile tile, unsigned first, auto turns) {
    const int col = tile.across * Tile::kYCols;
    Pack<T, 2> bias[Tile::kCols / 8] = {};
    unrolled<Tile::kCols / 8>([&](int eight) {
      const int step = 8 * eight % Tile::kYCols, part = 8 * eight < Tile::kYCols ? 0 : p.n;
      if (p.bias && col + step < p.n)
        bias[eight] = load<2>(static_cast<const T*>(p.bias) + part + col + fragment_col() + step);
    });

    turns.wait();
    start_steps(shared.ring, first, first + steps, [&](unsigned item) {
      const auto& stage = shared.stages[item % Tile::kStages];
      start_panel<T, Tile::kCols, Tile::kSlices>(Operand(&stage.x), Operand(&stage.weight), sums,
                                                 item != first);
    });
    turns.pass();
    finish_steps(shared.ring, first + steps);

    unrolled<Tile::kSlices>([&](int slice) {
      pin(sums[slice]);
      sums[slice].for_all([&](float& sum, int, int eight, int odd) { sum += to_floats(bias[eight])[odd]; });
      const int down = 64 * slice + warp % 4 * 16;
      store_activated<Tile::kGated>(p.activation, sums[slice], shared.staging[warp],
                                    static_cast<T*>(p.y) + int64_t{tile.row + down} * p.n + col, p.n,
                                    tile.rows_left() - down, p.n - col);
    });
  });
}

// The weight comes from memory while the kernel before this one runs. L2 would follow a later write to it.
template <typename Tile>
__device__ __forceinline__ void prefetch_weight(const Work& p) {
  const unsigned across = ceil_div(p.n, Tile::kYCols), steps = ceil_div(p.k, kPanelCols);
  constexpr unsigned kMostBoxes = (128 << 10) / sizeof(Panel<typename Tile::T, Tile::kCols>);  // of a block
  const unsigned lane = threadIdx.x % 32, box = blockIdx.x + lane * gridDim.x;
  if (lane < kMostBoxes && box / across < steps) {
    const int term = box / across * kPanelCols, col = box % across * Tile::kYCols;
    prefetch_box(p.weight_map, term, col);
    if constexpr (Tile::kGated) prefetch_box(p.weight_map, term, p.n + col);
  }
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) linear_sm90_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  open_ring(shared.ring, 4, p.x_map);
  if (warp_index() == 1) prefetch_weight<Tile>(p);
  __syncthreads();
  take_turn();
  Tile::run(
      [&] {
        if (Tile::is_loader()) produce(p, shared);
      },
      [&](int warp) { consume(p, shared, warp); });
}

template <typename Tile>
int64_t tiles_of(const MatmulParams& p) {
  return ceil_div(p.m, Tile::kRows) * ceil_div(p.y_cols(), Tile::kYCols);
}

template <typename Tile>
void launch_linear(const MatmulParams& p, cudaStream_t stream) {
  static_assert(sizeof(Shared<Tile>) <= 227 << 10);
  const Work work{tensor_map(p.a, p.k, {{p.m, p.k, Tile::kRows}}),
                  tensor_map(p.b, p.k, {{p.n, p.k, Tile::kYCols}}),
                  p.bias,
                  p.y,
                  p.row_count,
                  static_cast<int>(p.m),
                  static_cast<int>(p.y_cols()),
                  static_cast<int>(p.k),
                  p.activation};
  launch_persistent(linear_sm90_kernel<Tile>, tiles_of<Tile>(p), Tile::kThreads, sizeof(Shared<Tile>), work,
                    stream);
}

}  // namespace ortops::cuda::sm90_linear
