// The generic GEMM in tiles. A block takes one, and all of its threads fill a ring of chunks with cp.async.
#include "core/cuda/async_copy.cuh"
#include "core/cuda/sixteen_bit.cuh"
#include "ops/weight_only/tile.cuh"

namespace ortops::cuda::weight_only {
namespace {

constexpr int kThreads = 32 * kTileWarps, kMostStages = 4;

// A stage has the weight's rows, and then two panels of x with 128 bytes of each token.
struct Work : TileWork {
  int stages, stage_bytes, panel_bytes;
};

constexpr __host__ __device__ int chunk_bytes(Format format) { return kChunkCols / chunks_in_line(format); }

// The tokens that a tile's MMAs take.
constexpr __host__ __device__ int width_for(int tokens) {
  return tokens <= 16 ? 16 : tokens <= 32 ? 32 : kGenericTokens;
}

template <Format kFormat>
__device__ __forceinline__ void start_chunk(const Work& p, const Tile& tile, int chunk, uint32_t stage) {
  constexpr int kBytes = chunk_bytes(kFormat), kPacks = kBytes / 16, kRowStep = kThreads / kPacks;
  if (chunk >= tile.end_chunk()) return commit_copies();
  if (threadIdx.x < 32 && chunk % chunks_in_line(kFormat) == 0)
    tile.prefetch_scales(chunk / chunks_in_line(kFormat));

  const int row = threadIdx.x / kPacks, byte = threadIdx.x % kPacks * 16;
  const int64_t row_bytes = p.weight.row_bytes();
  const char* codes = static_cast<const char*>(p.weight.codes) + chunk * kBytes + byte;
  unrolled<kPacks>([&](int i) {
    const int half = i * kRowStep / kHalfRows, down = i * kRowStep % kHalfRows;
    start_pack(stage + (line_offset(row, kBytes) ^ byte) + i * kRowStep * kBytes,
               codes + (tile.expert * p.weight.rows + tile.weight_row(half) + row + down) * row_bytes, true,
               (tile.col(half) + row + down < p.y_cols()) & (chunk * kBytes + byte < row_bytes));
  });

  const int pack = threadIdx.x % 16, col = chunk * kChunkCols + 8 * pack;
  const uint32_t panel = stage + 2 * kHalfRows * kBytes + pack / 8 * p.panel_bytes;
#pragma unroll 1
  for (int token = threadIdx.x / 16; token < width_for(tile.tokens); token += kThreads / 16) {
    start_pack(panel + (line_offset(token, 128) ^ pack % 8 * 16),
               static_cast<const uint16_t*>(p.x) + int64_t{tile.row + token} * p.weight.cols + col, true,
               (token < tile.tokens) & (col < p.weight.cols));
  }
  commit_copies();
}

template <typename T, Format kFormat>
__device__ __forceinline__ void multiply(const Work& p, const Tile& tile, uint32_t memory,
                                         Fragment<kGenericTokens> (&sums)[2]) {
  constexpr int kBytes = chunk_bytes(kFormat);
  const int lane = threadIdx.x % 32;
  const uint32_t my_x = 2 * kHalfRows * kBytes + (line_offset(lane % 8, 128) ^ lane / 8 * 16);
  const uint32_t last_stage = memory + (p.stages - 1) * p.stage_bytes;
  TileReader<T, kFormat, kBytes> reader(tile, threadIdx.x / 32, memory);
  uint32_t refilled = memory;
#pragma unroll 1
  for (int chunk = tile.first_chunk() - (p.stages - 1); chunk < tile.end_chunk(); ++chunk) {
    const uint32_t stage = refilled == last_stage ? memory : refilled + p.stage_bytes;
    const bool is_filling = chunk < tile.first_chunk();
    if (!is_filling) wait_for_copies<kMostStages - 2, 0>(p.stages - 2), __syncthreads();
    start_chunk<kFormat>(p, tile, chunk + p.stages - 1, refilled);
    refilled = stage;
    if (is_filling) continue;
    reader.fetch(chunk, stage - memory);
    reader.unpack([&](int pack, Square<T>(&weights)[2][2]) {
      const uint32_t x = ((stage + my_x) ^ pack % 2 * 64) + pack / 2 * p.panel_bytes;
      const auto add = [&]<int kFirst, int kCount>() {  // by eights of tokens
        Square<T> tokens[kCount];
        unrolled<kCount>([&](int i) { tokens[i] = read_square<T>(x + (kFirst + i) * 8 * 128); });
        unrolled<4 * kCount>([&](int i) {
          const int eight = i % kCount, half = i / kCount % 2, part = i / kCount / 2;
          mma_16bit<T>(sums[half].values[kFirst + eight], weights[part][half].words,
                       tokens[eight].words + 2 * part);
        });
      };
      add.template operator()<0, 2>();
      if (tile.tokens > 16) add.template operator()<2, 2>();
      if (tile.tokens > 32) add.template operator()<4, 4>();
    });
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) weight_only_sm80_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(128) uint4 chunk_ring[];
  take_turn();
  auto tiles = scheduler_of<kGenericTokens>(p);
  if (!tiles.has(0)) return;
  const Tile tile(p, tiles.at(0));
  Fragment<kGenericTokens> sums[2] = {};
  dispatch_format(p.format,
                  [&]<Format kFormat>() { multiply<T, kFormat>(p, tile, shared_address(chunk_ring), sums); });
  write_tile<T>(tile, threadIdx.x / 32, sums);
}

}  // namespace

void launch_sm80(const TileWork& given, cudaStream_t stream) {
  Work work{given};
  work.panel_bytes = width_for(work.most_rows) * 128;
  work.stage_bytes = 2 * kHalfRows * chunk_bytes(work.format) + 2 * work.panel_bytes;
  work.stages = std::min(kPortableSharedBytes / work.stage_bytes, kMostStages);
  launch(work.dtype == DType::kFloat16 ? weight_only_sm80_kernel<__half>
                                       : weight_only_sm80_kernel<__nv_bfloat16>,
         work.most_tiles(), kThreads, stream, work, work.stages * work.stage_bytes, Start::kEarly);
}

}  // namespace ortops::cuda::weight_only
