// A dense layer's GEMM on Hopper. The weight's rows are the MMAs' rows, and x's rows (tokens) their columns.
// Each instruction of the unpacking delays the MMAs, so a tile has few rows of the weight and many tokens.
//
// A tile has two halves of 64 weight rows: adjacent ones, or the gate's and the up rows. Each of eight
// consumer warps has 8 rows of both. Three more warps load the weight, load x, and store y.
#pragma once

#include <cooperative_groups.h>

#include "core/cuda/sm90_gemm.cuh"
#include "ops/weight_only/sm90_lines.cuh"
#include "ops/weight_only/tile.cuh"

namespace ortops::cuda::weight_only::dense {

constexpr int kHalf = kPanelCols;

struct Work : TiledGemm {
  Format format;
  int tokens;        // of a tile
  int across;        // tiles
  int chunks;        // of a row
  int splits;        // of k, among the blocks of a cluster. With several, each cluster has one tile
  int split_chunks;  // an even number
  TensorMap weight_map, x_map, residual_map, y_map;
};

// Blocks with small tiles share a multiprocessor, and those with large ones have no room to split k.
constexpr int blocks_at_once(int tokens) { return tokens <= 64 ? 2 : 1; }
constexpr bool is_large(int tokens) { return tokens > 128; }

// A tile's results take stages of x's ring, to which TMA has brought the residual. They leave from there
// while the consumers multiply the next tile.
template <typename Element, int kTokenCount>
struct Shared {
  using T = Element;
  static constexpr int kTokens = kTokenCount;
  static constexpr int kBlocksAtOnce = blocks_at_once(kTokens);
  static constexpr bool kIsLarge = is_large(kTokens), kIsSmall = kBlocksAtOnce > 1;
  static constexpr int kPanels = kIsLarge ? 1 : 2;  // of a stage
  static constexpr unsigned kLines = 4;
  static constexpr unsigned kStages = (kIsSmall ? 48 << 10 : 160 << 10) / (kPanels * kTokens * 128);
  using Block = Roles<2, kIsLarge || kIsSmall ? 40 : 0, true, kIsSmall ? 240 : 512>;

  union {
    Panel<T, kHalf> lines[kLines][2];
    float4 sums[kIsLarge ? 1 : kTokens / 8][32 * kTileWarps];  // of a split, for its cluster's first block
  };
  Panel<T, kTokens> stages[kStages][kPanels];
  Ring<kLines> line_ring;
  Ring<kStages> x_ring;
  Barrier results[kStages];  // have replaced the residual
};

struct Tile {
  int row, across;
  int first_chunk, end_chunk;
};

// Only a cluster's first split has any.
template <typename Memory>
__device__ __forceinline__ int stages_of_results(const Work& p, const Tile& tile) {
  return tile.first_chunk ? 0 : p.gated ? 1 : 2 / Memory::kPanels;
}

template <typename Memory, typename Visit>
__device__ __forceinline__ void for_tiles(const Work& p, Visit visit) {
  const unsigned splits = Memory::kIsLarge ? 1 : p.splits;
  const unsigned down = (unsigned(rows_in_use(p.row_count, p.rows)) + p.tokens - 1) / p.tokens;
  const TileOrder<Memory::kTokens> order(down * Memory::kTokens, p.across);
  const int first_chunk = blockIdx.x % splits * p.split_chunks;
#pragma unroll 1
  for (unsigned index = blockIdx.x / splits; index < order.count(); index += gridDim.x / splits) {
    const uint2 place = order.place(index);
    visit(Tile{int(place.y) * p.tokens, int(place.x), first_chunk,
               min(first_chunk + p.split_chunks, p.chunks)});
  }
}

template <typename Memory>
__device__ __forceinline__ void load_weight(const Work& p, Memory& shared) {
  unsigned item = 0;
  const int step = chunks_in_line(p.format), half = threadIdx.x % 32 / 16;
  for_tiles<Memory>(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; chunk += step, ++item) {
      prefetch_groups(p.weight, p.weight_row_of(kHalf, tile.across, half),
                      min(kHalf, p.y_cols() - p.col_of(kHalf, tile.across, half)), chunk, step);
      __syncwarp();
      if (!is_first_lane()) continue;
      start_line(p.weight_map, shared, item, chunk / step, p.rows <= p.tokens,
                 [&](int half) { return p.weight_row_of(kHalf, tile.across, half); });
    }
    __syncwarp();
  });
}

// By one thread.
template <typename Memory>
__device__ __forceinline__ void load_x(const Work& p, Memory& shared) {
  constexpr int kPanels = Memory::kPanels;
  unsigned item = 0;
  const auto fill_stage = [&](const TensorMap& map, int panels, int col, int row) {
    Barrier& arrival = shared.x_ring.full_of(item);
    shared.x_ring.wait_for_room(item);
    arrival.arrive_and_expect(panels * p.tokens * 128);
    unrolled<kPanels>([&](int i) {
      if (i < panels)
        start_box(map, arrival, &shared.stages[item % Memory::kStages][i], col + i * kPanelCols, row);
    });
    ++item;
  };
  wait_for_earlier_kernel();
  for_tiles<Memory>(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int panel = 2 * tile.first_chunk; panel < 2 * tile.end_chunk; panel += kPanels)
      fill_stage(p.x_map, kPanels, panel * kPanelCols, tile.row);
#pragma unroll 1
    for (int half = 0; half < stages_of_results<Memory>(p, tile); ++half)
      fill_stage(p.residual_map,
                 !p.residual ? 0
                 : p.gated   ? 1
                             : kPanels,
                 p.col_of(kHalf, tile.across, half), tile.row);
  });
}

// By one thread, which releases the stages in all consumers' place.
template <typename Memory>
__device__ __forceinline__ void store_y(const Work& p, Memory& shared) {
  unsigned item = 0, parities = 0;  // a bit for each of shared.results
  for_tiles<Memory>(p, [&](const Tile& tile) {
    item += (tile.end_chunk - tile.first_chunk) * (2 / Memory::kPanels);
#pragma unroll 1
    for (int half = 0; half < stages_of_results<Memory>(p, tile); ++half, ++item) {
      const unsigned stage = item % Memory::kStages;
      shared.results[stage].wait(parities >> stage & 1);
      parities ^= 1 << stage;
      unrolled<Memory::kPanels>([&](int i) {
        if (i == 0 || !p.gated)
          cute::SM90_TMA_STORE_2D::copy(&p.y_map, &shared.stages[stage][i],
                                        p.col_of(kHalf, tile.across, half + i), tile.row);
      });
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
      unrolled<kTileWarps>([&](int) { shared.x_ring.release(item); });
    }
  });
}

template <typename Memory>
class Consumer {
  using T = typename Memory::T;
  static constexpr int kTokens = Memory::kTokens, kPanels = Memory::kPanels;
  using Sums = Fragment<kTokens>;  // the upper rows are the first half's

 public:
  __device__ __forceinline__ Consumer(const Work& p, Memory& shared, int warp)
      : p(p), shared(shared), warp(warp), lines(shared.line_ring), stages(shared.x_ring) {}

  __device__ __forceinline__ void run() {
    for_tiles<Memory>(p, [&](const Tile& tile) __attribute__((always_inline)) {
      Sums sums = {};
      dispatch_format(
          p.format, [&]<Format kFormat>() __attribute__((always_inline)) { multiply<kFormat>(tile, sums); });
      if constexpr (!Memory::kIsLarge) {
        if (p.splits > 1) add_splits(tile, sums);
      }
      if (tile.first_chunk) return;
      activate(tile, sums);
      write(sums);
    });
  }

 private:
  // Two chunks at a time, as their scales come together. A panel's weights are unpacked during the wgmmas of
  // the panel before it.
  template <Format kFormat>
  __device__ __forceinline__ void multiply(const Tile& tile, Sums& sums) {
    constexpr bool kHas4Bits = has_4_bits(kFormat);
    GroupReader<T, 2, 2> groups(p.weight);
    const int lane = pinned(threadIdx.x) % 32, row = 8 * warp + lane / 4, half = groups.row_of_lane();
    const int index = p.weight_row_of(kHalf, tile.across, half) + row;
    const bool has_row = p.col_of(kHalf, tile.across, half) + row < p.y_cols();
    // ldmatrix takes one row from a lane, and gives two packs of both halves.
    const uint32_t my_line =
        shared_address(shared.lines) +
        (kHas4Bits ? line_offset(lane / 8 % 2 * kHalf + 8 * warp + lane % 8, 128) ^ lane / 16 * 16
                   : line_offset(row, 128));
    groups.template start<kFormat>(tile.first_chunk, index, has_row);
    int chunk = tile.first_chunk;
#pragma unroll 1
    do {
      groups.template take<kFormat>();
      groups.template start<kFormat>(chunk + 2, index, has_row);
      unsigned line = 0, stage = 0;
      uint32_t current_groups[2];
      const auto multiply_panel = [&](int panel) __attribute__((always_inline)) {
        const bool opens_line = panel % (kHas4Bits ? 4 : 2) == 0, opens_stage = panel % kPanels == 0;
        const unsigned used_line = line, used_stage = stage;
        if (opens_line) line = lines.acquire();
        const uint32_t mine = my_line + line * sizeof(shared.lines[0]);
        Square<T> packs{}, weights[2][2][1];
        if constexpr (kHas4Bits) packs = read_square<T>(mine ^ 32 * panel);
        const auto codes = [&](int half, int pack) {
          return kHas4Bits ? packs.words[pack % 2 * 2 + half] : mine + half * kHalf * 128;
        };
        unrolled<2>([&](int i) {
          unpack_pack<T, kFormat>(groups, panel / 2, panel % 2 * 2 + i, codes, current_groups, weights[i]);
        });
        unrolled<16>(
            [&](int i) { cute::warpgroup_fence_operand(weights[i / 8][i / 4 % 2][0].words[i % 4]); });
        if (opens_stage) stage = uniform(stages.acquire());
        const Operand x(&shared.stages[stage][panel % kPanels]);
        pin(sums), begin_wgmma();
        unrolled<4>([&](int i) {
          Wgmma<T, kTokens>::times_transposed(weights[i / 2][i % 2][0], x.moved(32 * i), sums, true);
        });
        commit_wgmma();
        if (panel == 0) return;
        wait_for_wgmma<1>();
        if (opens_line) lines.release(used_line);
        if (opens_stage && is_first_lane()) stages.release(used_stage);
      };
      multiply_panel(0), multiply_panel(1);
      if (chunk + 1 < tile.end_chunk) multiply_panel(2), multiply_panel(3);
      wait_for_wgmma<0>();  // or ptxas serialises all of them. Every load from the line has then ended too
      lines.release(line);
      if (is_first_lane()) stages.release(stage);
    } while ((chunk += 2) < tile.end_chunk);
    pin(sums);
  }

  // In the order of the splits.
  __device__ __forceinline__ void add_splits(const Tile& tile, Sums& sums) const {
    if (tile.first_chunk) {
      in_order([] { cutlass::arch::NamedBarrier::sync(32 * kTileWarps, 0); });  // the lines are free
      unrolled<Sums::kEights>([&](int i) {
        shared.sums[i][threadIdx.x] = {sums.values[i][0], sums.values[i][1], sums.values[i][2],
                                       sums.values[i][3]};
      });
    }
    cooperative_groups::this_cluster().sync();
#pragma unroll 1
    for (int split = 1; split < p.splits && !tile.first_chunk; ++split) {
      const auto* theirs = cooperative_groups::this_cluster().map_shared_rank(shared.sums, split);
      unrolled<Sums::kEights>([&](int i) {
        const float4 share = theirs[i][threadIdx.x];
        float* own = sums.values[i];
        own[0] += share.x, own[1] += share.y, own[2] += share.z, own[3] += share.w;
      });
    }
  }

  __device__ __forceinline__ void activate(const Tile& tile, Sums& sums) const {
    if (p.bias) {
      wait_for_earlier_kernel();
      unrolled<2>([&](int half) {
        const int row = 8 * warp + fragment_row(0);
        const T* from = static_cast<const T*>(p.bias) + p.weight_row_of(kHalf, tile.across, half) + row;
        const float bias = p.col_of(kHalf, tile.across, half) + row < p.y_cols() ? float(__ldcg(from)) : 0;
        sums.for_row(half, [&](float& sum, int, int) { sum += bias; });
      });
    }
    activate_pairs(p, [&](auto visit) {
      sums.for_row(0, [&](float& first, int eight, int odd) { visit(first, sums.at(1, eight, odd)); });
    });
  }

  // A half's results are a panel. The warp has 16 bytes of each token there, and moves 32 tokens at a time.
  __device__ __forceinline__ void write(Sums& sums) {
    const unsigned lane = pinned(threadIdx.x) % 32;
    unsigned stage;
    unrolled<2>([&](int half) {
      if (half && p.gated) return;
      if (half % kPanels == 0) stage = stages.acquire();
      auto* mine = reinterpret_cast<cute::uint128_t*>(&shared.stages[stage][half % kPanels].at(lane, warp));
      if (p.residual) {
        unrolled<kTokens / 32>([&](int i) {
          uint32_t pairs[4];
          cute::SM75_U16x8_LDSM_T::copy(mine[32 * 8 * i], pairs[0], pairs[1], pairs[2], pairs[3]);
          unrolled<8>([&](int j) {
            sums.at(half, 4 * i + j / 2, j % 2) += to_floats(Pack<T, 2>{{pairs[j / 2]}})[j % 2];
          });
        });
      }
      unrolled<kTokens / 32>([&](int i) {
        const auto pair = [&](int j) {
          return to_pack<T>(Floats<2>{{sums.at(half, 4 * i + j, 0), sums.at(half, 4 * i + j, 1)}}).words[0];
        };
        cute::SM90_U16x8_STSM_T::copy(pair(0), pair(1), pair(2), pair(3), mine[32 * 8 * i]);
      });
      if (half % kPanels < kPanels - 1 && !p.gated) return;
      publish_shared_stores();
      shared.results[stage].arrive();
    });
  }

  const Work& p;
  Memory& shared;
  const int warp;
  RingCursor<Memory::kLines> lines;
  RingCursor<Memory::kStages> stages;
};

template <typename Memory>
__global__ void __launch_bounds__(Memory::Block::kThreads, Memory::kBlocksAtOnce)
    weight_only_dense_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(1024) uint4 dense_memory[];
  auto& shared = *reinterpret_cast<Memory*>(dense_memory);
  const bool has_splits = !Memory::kIsLarge && p.splits > 1;
  if (threadIdx.x == 0) unrolled<Memory::kStages>([&](int i) { shared.results[i].init(32 * kTileWarps); });
  open_ring(shared.line_ring, 32 * kTileWarps, p.weight_map);
  open_ring(shared.x_ring, kTileWarps, p.x_map, p.y_map);
  __syncthreads();
  allow_early_start();
  if (!p.starts_early) wait_for_earlier_kernel();
  Memory::Block::run(
      [&] {
        if (warp_index() == kTileWarps) load_weight(p, shared);
        if (warp_index() == kTileWarps + 1 && is_first_lane()) load_x(p, shared);
        __syncwarp();
        // The barrier of add_splits counts these threads too.
        if (has_splits) for_tiles<Memory>(p, [](const Tile&) { cooperative_groups::this_cluster().sync(); });
        if (warp_index() == kTileWarps + 2 && is_first_lane()) store_y(p, shared);
        __syncwarp();
      },
      [&](int warp) __attribute__((always_inline)) { Consumer<Memory>(p, shared, warp).run(); });
  // The first block reads the others' memory.
  if (has_splits) cooperative_groups::this_cluster().sync();
}

}  // namespace ortops::cuda::weight_only::dense
