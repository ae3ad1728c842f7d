// The GEMM in tiles on Hopper, for experts, and for a y whose rows TMA cannot store. The consumers unpack the
// weight in registers, which wgmma reads. The weight and x have a ring and a loader each, so that the
// weight's fills before the kernel's turn.
#include "core/cuda/sm90_gemm.cuh"
#include "ops/weight_only/sm90_lines.cuh"
#include "ops/weight_only/tile.cuh"

namespace ortops::cuda::weight_only {
namespace {

// A tile with no more than half of kTokens takes narrower MMAs. Narrow blocks leave registers for a small
// kernel beside them.
template <typename Element, int kTokenCount>
struct Shared {
  using T = Element;
  static constexpr int kTokens = kTokenCount;
  static constexpr bool kIsWide = kTokens == kWideTokens;
  static constexpr int kRegisters = kIsWide ? 168 : 136;
  static constexpr unsigned kLines = kIsWide ? 3 : 5, kChunks = kIsWide ? 4 : 7;
  using Block = Roles<2, kIsWide ? 56 : 0, true>;

  Panel<T, kHalfRows> lines[kLines][2];
  Panel<T, kTokens> chunks[kChunks][2];  // of x
  Ring<kLines> line_ring;
  Ring<kChunks> chunk_ring;
};

struct Work : TileWork {
  TensorMap weight_map;
  TensorMap x_maps[2];  // a tile takes the first if its box will do, as TMA is slow to fill in zeros
  int box_rows[2];
};

template <typename Memory>
__device__ __forceinline__ void load_weight(const Work& p, Memory& shared) {
  unsigned item = 0;
  auto tiles = scheduler_of<Memory::kTokens>(p);
  for (unsigned turn = 0; tiles.has(turn); ++turn) {
    const GemmTile place = tiles.at(turn);
    const Tile tile(p, place);
    const bool is_read_once = place.group.rows <= Memory::kTokens;
#pragma unroll 1
    for (int line = tile.first_line; line < tile.end_line; ++line, ++item) {
      tile.prefetch_scales(line);
      __syncwarp();
      if (!is_first_lane()) continue;
      start_line(p.weight_map, shared, item, line, is_read_once,
                 [&](int half) { return tile.expert * p.weight.rows + tile.weight_row(half); });
    }
    __syncwarp();
  }
}

template <typename Memory>
__device__ __forceinline__ void load_x(const Work& p, Memory& shared) {
  unsigned item = 0;
  wait_for_earlier_kernel();
  auto tiles = scheduler_of<Memory::kTokens>(p);
  for (unsigned turn = 0; tiles.has(turn); ++turn) {
    const Tile tile(p, tiles.at(turn));
    const int box = tile.tokens > p.box_rows[0];
#pragma unroll 1
    for (int chunk = tile.first_chunk(); chunk < tile.end_chunk() && is_first_lane(); ++chunk, ++item) {
      Barrier& arrival = shared.chunk_ring.full_of(item);
      shared.chunk_ring.wait_for_room(item);
      arrival.arrive_and_expect(p.box_rows[box] * kChunkCols * 2);
      unrolled<2>([&](int panel) {
        start_box(p.x_maps[box], arrival, &shared.chunks[item % Memory::kChunks][panel],
                  chunk * kChunkCols + panel * kPanelCols, tile.row);
      });
    }
    __syncwarp();
    tile.prefetch_residual();
  }
}

template <typename Memory>
class Consumer {
  using T = typename Memory::T;
  static constexpr int kTokens = Memory::kTokens;
  using Sums = Fragment<kTokens>[2];

 public:
  __device__ __forceinline__ Consumer(const Work& p, Memory& shared, int warp)
      : p(p), shared(shared), warp(warp), lines(shared.line_ring), chunks(shared.chunk_ring) {}

  __device__ __forceinline__ void run() {
    auto tiles = scheduler_of<kTokens>(p);
    for (unsigned turn = 0; tiles.has(turn); ++turn) {
      const Tile tile(p, tiles.at(turn));
      Sums sums = {};
      dispatch_format(p.format, [&]<Format kFormat>() __attribute__((always_inline)) {
        if (tile.tokens <= kTokens / 2) return multiply<kFormat, kTokens / 2>(tile, sums);
        if constexpr (Memory::kIsWide) {
          if (tile.tokens <= kTokens * 3 / 4) return multiply<kFormat, kTokens * 3 / 4>(tile, sums);
        }
        multiply<kFormat, kTokens>(tile, sums);
      });
      wait_for_earlier_kernel();
      write_tile<T>(tile, warp, sums);
    }
  }

 private:
  // The tile's first kWidth tokens. A pack is unpacked during the wgmmas of the pack before it, and a chunk's
  // codes are read during the last ones of the chunk before.
  template <Format kFormat, int kWidth>
  __device__ __forceinline__ void multiply(const Tile& tile, Sums& sums) {
    const auto own = [&](int half) -> auto& { return reinterpret_cast<Fragment<kWidth>&>(sums[half]); };
    TileReader<T, kFormat, 128> reader(tile, warp, shared_address(shared.lines));
    const int end = tile.end_chunk();
    int chunk = tile.first_chunk();
    const auto opens_line = [&] { return !has_4_bits(kFormat) || chunk % 2 == 0; };
    unsigned line = lines.acquire();
    reader.fetch(chunk, line * sizeof(shared.lines[0]));
#pragma unroll 1
    do {
      const unsigned stage = chunks.acquire(), used_line = line;
      const Operand x(shared.chunks[uniform(stage)]);
      reader.unpack([&](int pack, Square<T>(&weights)[2][2]) {
        unrolled<16>([&](int i) { cute::warpgroup_fence_operand(weights[i / 8][i / 4 % 2].words[i % 4]); });
        unrolled<2>([&](int half) { pin(own(half)); });
        begin_wgmma();
        unrolled<4>([&](int i) {
          const Operand part = x.down(pack / 2 * kTokens).moved(pack % 2 * 64 + i / 2 * 32);
          Wgmma<T, kWidth>::times_transposed(weights[i / 2][i % 2], part, own(i % 2), true);
        });
        commit_wgmma();
        if (pack < 3) wait_for_wgmma<1>();
      });
      if (++chunk != end) {
        if (opens_line()) line = lines.acquire();
        reader.fetch(chunk, line * sizeof(shared.lines[0]));
      }
      wait_for_wgmma<0>();  // or ptxas serialises all of them. Every load from the line has then ended too
      if (chunk == end || opens_line()) lines.release(used_line);
      if (is_first_lane()) chunks.release(stage);
    } while (chunk != end);
    unrolled<2>([&](int half) { pin(own(half)); });
  }

  const Work& p;
  Memory& shared;
  const int warp;
  RingCursor<Memory::kLines> lines;
  RingCursor<Memory::kChunks> chunks;
};

template <typename Memory>
__global__ void __maxnreg__(Memory::kRegisters) weight_only_sm90_kernel(const __grid_constant__ Work p) {
  using Block = typename Memory::Block;
  extern __shared__ __align__(1024) uint4 weight_only_memory[];
  auto& shared = *reinterpret_cast<Memory*>(weight_only_memory);
  if (p.starts) see_ended_kernels();
  open_ring(shared.line_ring, 32 * kTileWarps, p.weight_map);
  open_ring(shared.chunk_ring, kTileWarps, p.x_maps[0]);
  __syncthreads();
  allow_early_start();
  if (!p.starts_early) wait_for_earlier_kernel();
  Block::run(
      [&] {
        if (warp_index() == kTileWarps) load_weight(p, shared);
        if (warp_index() == kTileWarps + 1) load_x(p, shared);
      },
      [&](int warp) __attribute__((always_inline)) { Consumer<Memory>(p, shared, warp).run(); });
}

template <typename Memory>
void launch_tiles(Work work, cudaStream_t stream) {
  static_assert(sizeof(Memory) <= 227 << 10);
  constexpr int kTokens = Memory::kTokens;
  const int64_t pairs = work.weight.row_bytes() / 2, k = work.weight.cols;
  work.weight_map =
      tensor_map(work.weight.codes, pairs, {{int64_t{work.experts} * work.weight.rows, pairs, kHalfRows}});
  work.box_rows[0] = work.starts ? std::min(work.most_rows, kTokens / 2) : (work.rows - 1) % work.tokens + 1;
  work.box_rows[1] = work.tokens;
  for (const int box : {0, 1})
    work.x_maps[box] =
        tensor_map(work.x, k, {{work.rows + (work.starts ? kTokens : 0), k, work.box_rows[box]}});
  const auto kernel = weight_only_sm90_kernel<Memory>;
  prefer_shared_memory_to_l1(kernel);
  launch_persistent(kernel, work.most_tiles(), Memory::Block::kThreads, sizeof(Memory), work, stream);
}

template <typename T>
void choose_tiles(const TileWork& work, cudaStream_t stream) {
  (work.most_tokens == kNarrowTokens ? launch_tiles<Shared<T, kNarrowTokens>>
                                     : launch_tiles<Shared<T, kWideTokens>>)({work}, stream);
}

}  // namespace

void launch_sm90(const TileWork& work, cudaStream_t stream) {
  (work.dtype == DType::kFloat16 ? choose_tiles<__half> : choose_tiles<__nv_bfloat16>)(work, stream);
}

}  // namespace ortops::cuda::weight_only
