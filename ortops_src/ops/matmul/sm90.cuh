// Linear on Hopper, with the bias and the activation applied in registers. One warp starts the TMA loads of x
// and the weight, 64 of k at a time. Warpgroups take tiles of the result in turn (ping-pong), so that one's
// activation and stores overlap the other's MMAs.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/tile_order.cuh"
#include "core/row_count.h"
#include "ops/matmul/matmul.h"
#include "ops/matmul/sm90_epilogue.cuh"

namespace ortops::cuda::sm90_linear {

// A tile has kSlices x 64 rows. With a gate, its first kYCols columns come from the gate's rows of the
// weight, and the others from the matching up rows, so a thread holds both factors of each of its results.
template <typename Element, int kSliceCount, int kColCount, int kStageCount, int kGroupCount, bool kHasGate>
struct Tiling {
  using T = Element;
  static constexpr int kSlices = kSliceCount, kCols = kColCount, kGroups = kGroupCount;
  static constexpr bool kGated = kHasGate;
  static constexpr int kYCols = kGated ? kCols / 2 : kCols;  // and the weight's rows in one TMA box
  static constexpr unsigned kStages = kStageCount;
  static constexpr int kRows = 64 * kSlices, kWarps = 4 * kGroups;
  // Two warpgroups need registers from a third, which only a whole warpgroup can give.
  static constexpr int kThreads = kGroups == 1 ? kWarpgroupThreads + 32 : 3 * kWarpgroupThreads;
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
class Tiles {
 public:
  __device__ explicit Tiles(const Work& p)
      : rows(rows_in_use(p.row_count, p.m)),
        steps(ceil_div(p.k, kPanelCols)),
        order_(rows, ceil_div(p.n, Tile::kYCols)) {}

  const int rows;
  const unsigned steps;  // of each tile

  // `turn` counts a block's own tiles.
  __device__ bool has(unsigned turn) const { return index_of(turn) < order_.count(); }

  __device__ int2 corner(unsigned turn) const {
    const uint2 place = order_.place(index_of(turn));
    return make_int2(place.x * Tile::kYCols, place.y * Tile::kRows);
  }

 private:
  static __device__ unsigned index_of(unsigned turn) { return blockIdx.x + turn * gridDim.x; }

  const TileOrder<Tile::kRows> order_;
};

template <typename Tile>
__device__ __forceinline__ void produce(const Work& p, Shared<Tile>& shared) {
  const Tiles<Tile> tiles(p);
  unsigned item = 0;
  for (unsigned turn = 0; tiles.has(turn); ++turn) {
    const auto [col, row] = tiles.corner(turn);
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
  const Tiles<Tile> tiles(p);
  const Turns<Tile::kGroups, kWarpgroupThreads> turns;
  unsigned turn = warp / 4;
  Fragment<Tile::kCols> sums[Tile::kSlices] = {};  // a tile's first MMA overwrites them
  for (; tiles.has(turn); turn += Tile::kGroups) {
    const auto [col, row] = tiles.corner(turn);
    Pack<T, 2> bias[Tile::kCols / 8] = {};
    unrolled<Tile::kCols / 8>([&](int eight) {
      const int step = 8 * eight % Tile::kYCols, part = 8 * eight < Tile::kYCols ? 0 : p.n;
      if (p.bias && col + step < p.n)
        bias[eight] = load<2>(static_cast<const T*>(p.bias) + part + col + fragment_col() + step);
    });

    const unsigned first = turn * tiles.steps, end = first + tiles.steps;
    turns.wait();
    for (unsigned item = first; item != end; ++item) {
      const auto& stage = shared.stages[item % Tile::kStages];
      const Operand x(&stage.x), weight(&stage.weight);
      shared.ring.wait_for_data(item);
      unrolled<Tile::kSlices>([&](int slice) { pin(sums[slice]); });
      begin_wgmma();
      unrolled<4 * Tile::kSlices>([&](int i) {
        const int slice = i % Tile::kSlices, bytes = i / Tile::kSlices * 32;
        Wgmma<T, Tile::kCols>::times_transposed(x.down(64 * slice).moved(bytes), weight.moved(bytes),
                                                sums[slice], bytes || item != first);
      });
      commit_wgmma();
      wait_for_wgmma<1>();
      if (item != first) shared.ring.release_operand(item - 1);
    }
    turns.pass();
    wait_for_wgmma<0>();
    shared.ring.release_operand(end - 1);

    unrolled<Tile::kSlices>([&](int slice) {
      pin(sums[slice]);
      sums[slice].for_all([&](float& sum, int, int eight, int odd) { sum += to_floats(bias[eight])[odd]; });
      const int mine = row + 64 * slice + warp % 4 * 16;
      store_activated<Tile::kGated>(p.activation, sums[slice], shared.staging[warp],
                                    static_cast<T*>(p.y) + int64_t{mine} * p.n + col, p.n, tiles.rows - mine,
                                    p.n - col);
    });
  }
  if (turn == 0 || tiles.has(turn - 1)) turns.wait();  // for the last pass
}

// The weight comes from memory while the kernel before this one runs. L2 would follow a later write to it.
template <typename Tile>
__device__ __forceinline__ void prefetch_weight(const Work& p) {
  const unsigned across = ceil_div(p.n, Tile::kYCols), steps = ceil_div(p.k, kPanelCols);
  constexpr unsigned kMostBoxes = (128 << 10) / sizeof(Panel<typename Tile::T, Tile::kCols>);  // of a block
  const unsigned lane = threadIdx.x % 32, box = blockIdx.x + lane * gridDim.x;
  if (lane < kMostBoxes && box / across < steps) {
    const int term = box / across * kPanelCols, col = box % across * Tile::kYCols;
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.weight_map, term, col);
    if constexpr (Tile::kGated) cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&p.weight_map, term, p.n + col);
  }
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) linear_sm90_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(1024) uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&p.x_map);
    shared.ring.init(4);
    cutlass::arch::fence_barrier_init();
  }
  if (warp == 1) prefetch_weight<Tile>(p);
  __syncthreads();
  take_turn();

  if (warp >= Tile::kWarps) {
    if constexpr (Tile::kGroups > 1) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == Tile::kWarps && cute::elect_one_sync()) produce(p, shared);
  } else {
    if constexpr (Tile::kGroups > 1) cutlass::arch::warpgroup_reg_alloc<232>();
    consume(p, shared, warp);
  }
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
  const int64_t blocks =
      std::min<int64_t>(tiles_of<Tile>(p), device_attribute(cudaDevAttrMultiProcessorCount));
  launch(linear_sm90_kernel<Tile>, blocks, Tile::kThreads, stream, work, sizeof(Shared<Tile>), Start::kEarly);
}

}  // namespace ortops::cuda::sm90_linear
