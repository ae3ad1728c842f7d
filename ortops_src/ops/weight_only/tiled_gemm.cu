// Splits k among blocks where a GEMM has too few tiles, and adds up the splits.
#include "ops/weight_only/tile.cuh"

namespace ortops::cuda::weight_only {
namespace {

constexpr int kMostSplits = 16, kFinishThreads = 128;

// A warp has one token of a tile, and a lane every 32nd column. The splits add up in their order.
template <typename T>
__global__ void __launch_bounds__(kFinishThreads)
    weight_only_finish_kernel(const __grid_constant__ TileWork p) {
  const unsigned place = blockIdx.x * (kFinishThreads / 32) + threadIdx.x / 32;  // a token's part of a tile
  const int token = place / p.across, mine = threadIdx.x % 32;
  const Tile tile(p, {{}, 0, place % p.across});
  const int counts[2] = {p.y_cols() - tile.col(0) - mine, p.y_cols() - tile.col(1) - mine};
  const int64_t first = int64_t{token} * p.y_cols() + mine;
  take_turn();
  if (token >= rows_in_use(p.row_count, p.rows)) return;
  uint32_t bias[2][4] = {}, residual[2][4] = {};
  const auto for_columns = [&](auto visit) {
    unrolled<8>([&](int i) { visit(i / 4, i % 4, i % 4 * 32 < counts[i / 4]); });
  };
  for_columns([&](int half, int i, bool exists) {
    read_if<2>(exists && p.bias, static_cast<const T*>(p.bias) + tile.weight_row(half) + mine + 32 * i,
               bias[half][i]);
    read_if<2>(exists && p.residual, static_cast<const T*>(p.residual) + first + tile.col(half) + 32 * i,
               residual[half][i]);
  });

  Floats<4> sums[2] = {};
  const float* from = p.shares + int64_t{place} * 2 * kHalfRows + mine;
  const int64_t split_stride = int64_t{p.rows} * p.across * 2 * kHalfRows;
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int done = 0; done < p.splits; done += kAtOnce) {
    uint32_t shares[kAtOnce][8] = {};
    unrolled<8 * kAtOnce>([&](int i) {
      read_if<4>(done + i / 8 < p.splits, from + (done + i / 8) * split_stride + i % 8 * 32,
                 shares[i / 8][i % 8]);
    });
    unrolled<8 * kAtOnce>([&](int i) { sums[i / 4 % 2][i % 4] += __uint_as_float(shares[i / 8][i % 8]); });
  }
  const auto add = [&](const uint32_t (&addends)[2][4]) {
    for_columns(
        [&](int half, int i, bool) { sums[half][i] += to_floats(Pack<T, 2>{{addends[half][i]}})[0]; });
  };
  add(bias);
  activate_pairs(p, [&](auto visit) { unrolled<4>([&](int i) { visit(sums[0][i], sums[1][i]); }); });
  add(residual);
  for_columns([&](int half, int i, bool exists) {
    if (exists && !(half && p.gated))
      static_cast<T*>(p.y)[first + tile.col(half) + 32 * i] = T(sums[half][i]);
  });
}

// In cycles of a multiprocessor, fitted to timings on an H100. A chunk waits for its unpacking and its MMAs,
// and all of them for the memory. The splits' shares go through L2 twice.
int64_t cost_of(const TileWork& p, bool has_wgmma) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const int64_t waves = ceil_div(p.most_tiles(), multiprocessors), width = ceil_div(p.tokens, 32) * 32;
  const int64_t chunks = ceil_div(p.lines, p.splits) * chunks_in_line(p.format);
  const int64_t of_tiles = waves * (chunks * (1200 + (has_wgmma ? 9 : 35) * width) + 2000 + 25 * width);
  const int64_t of_memory = int64_t{p.across} * p.lines * 2400 / multiprocessors;
  const int64_t of_shares = 4000 + int64_t{p.splits} * p.rows * p.across * 140 / multiprocessors;
  return std::max(of_tiles, of_memory) + (p.splits > 1 ? of_shares : 0);
}

// A dense layer with few tiles gets more, by splitting k.
TileWork cheapest_division(TileWork work, bool has_wgmma) {
  if (!work.row_count) work.tokens = ceil_div(work.rows, ceil_div(work.rows, work.most_tokens));
  TileWork best = work;
  for (work.splits = 2; work.splits <= std::min(work.lines, kMostSplits); ++work.splits) {
    if (cost_of(work, has_wgmma) < cost_of(best, has_wgmma)) best = work;
  }
  return best;
}

}  // namespace

bool try_tiles(const TiledGemm& p, Context& context) {
  const bool has_pairs = p.y_cols() % 2 == 0 && aligned_to_16(p.bias, p.residual, p.y);
  if (!can_unpack(p.weight, p.x, p.dtype) || (p.starts && !has_pairs)) return false;
  const bool has_wgmma = ORTOPS_WITH_SM90 && uses_sm90_kernels();
  if constexpr (ORTOPS_WITH_SM90) {
    if (has_wgmma && !p.starts && p.y_cols() % 8 == 0 && aligned_to_16(p.y, p.residual)) {
      launch_dense_sm90(p, stream_of(context));
      return true;
    }
  }
  TileWork work{p, format_of(p.weight), has_pairs};
  const bool is_narrow = p.most_rows <= kNarrowTokens || (p.starts && p.rows <= 24 * p.experts);
  work.most_tokens = !has_wgmma ? kGenericTokens : is_narrow ? kNarrowTokens : kWideTokens;
  work.tokens = work.most_tokens, work.splits = 1;
  work.across = ceil_div(p.y_cols(), p.gated ? kHalfRows : 2 * kHalfRows);
  work.chunks = ceil_div(p.weight.cols, kChunkCols),
  work.lines = ceil_div(work.chunks, chunks_in_line(work.format));
  if (!p.starts) work = cheapest_division(work, has_wgmma);
  const int64_t sums = int64_t{p.rows} * work.across * 2 * kHalfRows;
  if (work.splits > 1 || !has_pairs)
    work.shares = static_cast<float*>(context.scratch(work.splits * sums * sizeof(float)));

  if constexpr (ORTOPS_WITH_SM90) {
    if (has_wgmma) launch_sm90(work, stream_of(context));
  }
  if (!has_wgmma) launch_sm80(work, stream_of(context));
  if (!work.shares) return true;
  const auto finish = p.dtype == DType::kFloat16 ? weight_only_finish_kernel<__half>
                                                 : weight_only_finish_kernel<__nv_bfloat16>;
  prefer_shared_memory_to_l1(finish);
  launch(finish, ceil_div(sums, 8 * kFinishThreads), kFinishThreads, stream_of(context), work, 0,
         Start::kEarly);
  return true;
}

}  // namespace ortops::cuda::weight_only
