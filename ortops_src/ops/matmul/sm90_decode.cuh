// The GEMM for a decode batch of up to a few hundred rows, which must read the weight at the memory's speed.
// A block's warpgroups share one tile, so the weight passes through few blocks. Where that leaves too few
// tiles, the blocks of a cluster split k. TMA fills the ring from before the earlier kernel's end on.
#pragma once

#include "core/cuda/cluster.cuh"
#include "core/cuda/sm90_gemm.cuh"
#include "ops/matmul/sm90_epilogue.cuh"

namespace ortops::cuda::sm90_decode {

// Each warpgroup has 64 rows. With a gate, the first kYCols columns are the gate's, as in sm90_linear.
template <typename Element, int kGroupCount, int kColCount, bool kHasGate>
struct Tiling : Roles<kGroupCount, kGroupCount == 3 ? 32 : 0, true> {
  using T = Element;
  static constexpr int kCols = kColCount;
  static constexpr bool kGated = kHasGate;
  static constexpr int kYCols = kGated ? kCols / 2 : kCols, kRows = 64 * kGroupCount;
  static constexpr unsigned kStages = std::min((226 << 10) / ((kRows + kCols) * 2 * kPanelCols), 12);
};

struct Work {
  TensorMap x_map, weight_map;
  const void *bias, *residual;
  void* y;
  int m, n;        // n counts the columns of y; the up rows of a gated weight start there
  unsigned steps;  // of k, in panels
  int rows;        // of a tile. The others of its kRows keep what they had, as TMA is slow to fill in zeros
  unsigned down, tiles;
  unsigned splits;  // of k. 1, 2 or 4; above 1, a block has one tile
  Activation activation;
  bool starts_early;  // the weight is constant
};

template <typename Tile>
struct Shared {
  struct Stage {
    Panel<typename Tile::T, Tile::kRows> x;
    Panel<typename Tile::T, Tile::kCols> weight;
  };
  // A warp's sums from one split.
  union Share {
    float4 sums[Tile::kCols / 8][32];
    Panel<typename Tile::T, 16> staging;
  };

  union {
    Stage stages[Tile::kStages];
    Share shares[Tile::kWarps];
  };
  Ring<Tile::kStages> ring;
  Inbox inbox;
};

// A block's part of the work.
template <typename Tile>
struct Part {
  __device__ explicit Part(const Work& p)
      : split(blockIdx.x % p.splits),
        first_tile(blockIdx.x / p.splits),
        first_step(p.steps * split / p.splits),
        steps(p.steps * (split + 1) / p.splits - first_step) {}

  static __device__ int2 corner(const Work& p, unsigned tile) {
    return make_int2(tile / p.down * Tile::kYCols, tile % p.down * p.rows);
  }

  const unsigned split, first_tile, first_step, steps;
};

// One thread starts every copy. A weight that is read once should not push the activations out of L2.
template <typename Tile>
__device__ __forceinline__ void produce(const Work& p, Shared<Tile>& shared) {
  const Part<Tile> part(p);
  const int bytes = (p.rows + Tile::kCols) * 2 * kPanelCols;
  const auto start_weight = [&](unsigned item, unsigned step, int col) {
    auto& weight = shared.stages[item % Tile::kStages].weight;
    Barrier& arrival = shared.ring.full_of(item);
    arrival.arrive_and_expect(bytes);
    unrolled<1 + Tile::kGated>([&](int half) {
      start_box(p.down == 1 ? kEarlyEviction : kNormalEviction, p.weight_map, arrival,
                weight.packs[half * Tile::kYCols], (part.first_step + step) * kPanelCols, half * p.n + col);
    });
  };

  if (!p.starts_early) wait_for_earlier_kernel();
  const unsigned early = min(part.steps, Tile::kStages);
  const int first_col = part.corner(p, part.first_tile).x;
#pragma unroll 1
  for (unsigned step = 0; step < early; ++step) start_weight(step, step, first_col);
  wait_for_earlier_kernel();
  unsigned item = 0;
  for (unsigned tile = part.first_tile; tile < p.tiles; tile += gridDim.x) {
    const auto [col, row] = part.corner(p, tile);
#pragma unroll 1
    for (unsigned step = 0; step < part.steps; ++step, ++item) {
      if (item >= early) {
        shared.ring.wait_for_room(item);
        start_weight(item, step, col);
      }
      start_box(p.x_map, shared.ring.full_of(item), &shared.stages[item % Tile::kStages].x,
                (part.first_step + step) * kPanelCols, row);
    }
  }
}

// Every thread calls this, once the block has read its stages. Warp i's total is formed in split i % splits.
template <typename Tile>
__device__ __forceinline__ void open_inbox(const Work& p, Shared<Tile>& shared) {
  const Part<Tile> part(p);
  const unsigned warps = (min(p.rows, p.m - part.corner(p, part.first_tile).y) + 15) / 16;
  const unsigned owned = (warps + p.splits - 1 - part.split) / p.splits;
  shared.inbox.open(owned * p.splits * sizeof(shared.shares[0].sums));
}

// A warp's 16 rows of each of the block's tiles.
template <typename Tile>
class Consumer {
  using T = typename Tile::T;
  using Sums = Fragment<Tile::kCols>;
  // Of one wgmma, which must fit the registers that a thread has at the launch.
  static constexpr int kWidth = Tile::kGroups == 3 && Tile::kCols > 192 ? Tile::kCols / 2 : Tile::kCols;

 public:
  __device__ Consumer(const Work& p, Shared<Tile>& shared, int warp)
      : p(p), shared(shared), part(p), warp(warp) {}

  __device__ __forceinline__ void run() {
    wait_for_earlier_kernel();
    for (unsigned tile = part.first_tile, item = 0; tile < p.tiles; tile += gridDim.x) {
      const int2 corner = part.corner(p, tile);
      col = corner.x, cols = p.n - col;
      row = corner.y + 16 * warp, rows = min(p.rows, p.m - corner.y) - 16 * warp;
      Pack<T, 2> residual[Sums::kEights][2] = {};
      if (!Tile::kGated && p.residual) read_residual(residual);
      Sums sums = {};
      if (p.bias) start_with_bias(sums);
      multiply(sums, item);
      if constexpr (!Tile::kGated)
        sums.for_all(
            [&](float& sum, int half, int eight, int odd) { sum += to_floats(residual[eight][half])[odd]; });
      item += part.steps;
      Panel<T, 16>* staging = &shared.stages[(item - 1) % Tile::kStages].x.slice(warp);
      if (p.splits == 1) {
        cutlass::arch::NamedBarrier::sync(32 * Tile::kWarps, 0);
      } else if (!(staging = add_splits(sums))) {
        return;
      }
      write(sums, *staging);
      finish_shared_loads();
      __syncwarp();
      shared.ring.release_operand(item - 1);
    }
  }

 private:
  // Two elements of an addend. Each split reads some of the columns, and takes zeros for the others.
  __device__ __forceinline__ Pack<T, 2> read_pair(const void* addend, int64_t offset, int eight,
                                                  bool exists) const {
    exists &= (eight & (p.splits - 1)) == part.split && 8 * eight < cols;
    Pack<T, 2> pair = {};
    asm volatile("{ .reg .pred on; setp.ne.u32 on, %2, 0; @on ld.global.cg.b32 %0, [%1]; }"
                 : "+r"(pair.words[0])
                 : "l"(static_cast<const T*>(addend) + offset + col + fragment_col() + 8 * eight),
                   "r"(uint32_t{exists}));
    return pair;
  }

  // It is added last, as the MMAs truncate their sums and a residual may be far larger than those.
  __device__ __forceinline__ void read_residual(Pack<T, 2> (&pairs)[Sums::kEights][2]) const {
    unrolled<2 * Sums::kEights>([&](int i) {
      const int mine = fragment_row(i % 2);
      pairs[i / 2][i % 2] = read_pair(p.residual, int64_t{row + mine} * p.n, i / 2, mine < rows);
    });
  }

  __device__ __forceinline__ void start_with_bias(Sums& sums) const {
    constexpr int kYEights = Tile::kYCols / 8;
    Pack<T, 2> pairs[Sums::kEights];
    unrolled<Sums::kEights>(
        [&](int i) { pairs[i] = read_pair(p.bias, i < kYEights ? 0 : p.n, i % kYEights, true); });
    sums.for_all([&](float& sum, int, int eight, int odd) { sum = to_floats(pairs[eight])[odd]; });
  }

  // Keeps the last stage.
  __device__ __forceinline__ void multiply(Sums& sums, unsigned first) const {
    pin(sums);
    start_steps(shared.ring, first, first + part.steps, [&](unsigned item) {
      const auto& stage = shared.stages[item % Tile::kStages];
      const Operand x = Operand(&stage.x).down(warp / 4 * 64), weight(&stage.weight);
      pin(sums);
      begin_wgmma();
      unrolled<4 * Tile::kCols / kWidth>([&](int i) {
        const int piece = i % (Tile::kCols / kWidth), bytes = i / (Tile::kCols / kWidth) * 32;
        Wgmma<T, kWidth>::times_transposed(x.moved(bytes), weight.down(piece * kWidth).moved(bytes),
                                           reinterpret_cast<Fragment<kWidth>*>(&sums)[piece], true);
      });
      commit_wgmma();
    });
    wait_for_wgmma<0>();
    pin(sums);
  }

  // Every row's shares add up in one order. Gives memory for the write, if the total is this warp's.
  __device__ __forceinline__ Panel<T, 16>* add_splits(Sums& sums) const {
    open_inbox(p, shared);
    if (rows <= 0) return nullptr;
    const unsigned owner = warp % p.splits, lane = threadIdx.x % 32;
    auto* shares = shared.shares + (warp - owner);
    unrolled<Sums::kEights>([&](int eight) {
      const float* four = sums.values[eight];
      shared.inbox.send(owner, &shares[part.split].sums[eight][lane],
                        float4{four[0], four[1], four[2], four[3]});
    });
    if (owner != part.split) return nullptr;
    shared.inbox.wait();
    sums = {};
#pragma unroll 1
    for (unsigned split = 0; split < p.splits; ++split) {
      unrolled<Sums::kEights>([&](int eight) {
        const float4 more = shares[split].sums[eight][lane];
        float* four = sums.values[eight];
        four[0] += more.x, four[1] += more.y, four[2] += more.z, four[3] += more.w;
      });
    }
    return &shares->staging;
  }

  __device__ __forceinline__ void write(Sums& sums, Panel<T, 16>& staging) const {
    store_activated<Tile::kGated>(p.activation, sums, staging,
                                  static_cast<T*>(p.y) + int64_t{row} * p.n + col, p.n, rows, cols);
  }

  const Work& p;
  Shared<Tile>& shared;
  const Part<Tile> part;
  const int warp;
  int row, col, rows, cols;  // where the warp starts in y, and the most that it may write
};

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) decode_gemm_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(1024) uint4 decode_gemm_memory[];
  auto& shared = *reinterpret_cast<Shared<Tile>*>(decode_gemm_memory);
  open_ring(shared.ring, Tile::kWarps, p.weight_map, p.x_map);
  __syncthreads();
  allow_early_start();
  Tile::run(
      [&] {
        if (Tile::is_loader()) produce(p, shared);
        __syncwarp();
        if (p.splits > 1) open_inbox(p, shared);
      },
      [&](int warp) { Consumer<Tile>(p, shared, warp).run(); });
}

}  // namespace ortops::cuda::sm90_decode
