// Chooses the tiles of a dense layer's Hopper kernel, and the splits of k.
#include "ops/weight_only/sm90_dense.cuh"

namespace ortops::cuda::weight_only::dense {
namespace {

constexpr int kMostSplits = 8;

template <typename Memory>
void launch_tiles(Work work, cudaStream_t stream) {
  static_assert(Memory::kBlocksAtOnce * (sizeof(Memory) + 1024) <= 228 << 10);
  const int64_t pairs = work.weight.row_bytes() / 2, k = work.weight.cols, n = work.y_cols();
  const int64_t down = ceil_div(work.rows, Memory::kTokens), tiles = down * work.across;
  work.tokens = ceil_div(work.rows, down);  // as TMA is slow to fill in zeros
  work.weight_map = tensor_map(work.weight.codes, pairs, {{work.weight.rows, pairs, kHalf}});
  work.x_map = tensor_map(work.x, k, {{work.rows, k, work.tokens}});
  work.y_map = tensor_map(work.y, n, {{work.rows, n, work.tokens}});
  if (work.residual) work.residual_map = tensor_map(work.residual, n, {{work.rows, n, work.tokens}});
  const int64_t at_once = Memory::kBlocksAtOnce * device_attribute(cudaDevAttrMultiProcessorCount);
  const auto kernel = weight_only_dense_kernel<Memory>;
  prefer_shared_memory_to_l1(kernel);
  launch(kernel, work.splits > 1 ? tiles * work.splits : std::min(tiles, at_once), Memory::Block::kThreads,
         stream, work, sizeof(Memory), Start::kEarly, work.splits);
}

struct TileSize {
  int tokens;
  int chunk_time;  // of a block that has a multiprocessor to itself
  void (*launch)(Work, cudaStream_t);
};

template <typename T>
constexpr TileSize kSizes[] = {{32, 480, launch_tiles<Shared<T, 32>>},
                               {64, 530, launch_tiles<Shared<T, 64>>},
                               {128, 720, launch_tiles<Shared<T, 128>>},
                               {192, 1030, launch_tiles<Shared<T, 192>>},
                               {256, 1280, launch_tiles<Shared<T, 256>>}};

// In nanoseconds, fitted to timings on an H200. Clusters of over two blocks leave some multiprocessors out.
int64_t cost_of(const Work& p, const TileSize& size, int multiprocessors) {
  const int at_once = blocks_at_once(size.tokens);
  const int left_out = p.splits > 2 ? std::min(2 * p.splits, multiprocessors / 2) : 0;
  const int64_t blocks = ceil_div(p.rows, size.tokens) * p.across * p.splits;
  const int64_t in_wave = at_once * multiprocessors - left_out, earlier_waves = (blocks - 1) / in_wave;
  const auto wave_time = [&](bool is_shared) {
    return int64_t{p.split_chunks} * size.chunk_time * (is_shared ? 8 : 5) / 5 + 1000 +
           (10 + 12 * (p.splits - 1)) * size.tokens;
  };
  return earlier_waves * wave_time(at_once > 1) +
         wave_time(blocks - earlier_waves * in_wave > multiprocessors - left_out);
}

void launch_cheapest(Work work, cudaStream_t stream) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  Work best = work;
  const TileSize* best_size = nullptr;
  int64_t least = INT64_MAX;
  for (const TileSize& size : work.dtype == DType::kFloat16 ? kSizes<__half> : kSizes<__nv_bfloat16>) {
    for (int splits = 1; splits <= (is_large(size.tokens) ? 1 : kMostSplits); ++splits) {
      work.split_chunks = 2 * ceil_div(work.chunks, 2 * splits);
      work.splits = ceil_div(work.chunks, work.split_chunks);
      if (const int64_t cost = cost_of(work, size, multiprocessors); cost < least)
        least = cost, best = work, best_size = &size;
    }
  }
  best_size->launch(best, stream);
}

}  // namespace
}  // namespace ortops::cuda::weight_only::dense

namespace ortops::cuda::weight_only {

void launch_dense_sm90(const TiledGemm& gemm, cudaStream_t stream) {
  dense::Work work{gemm, format_of(gemm.weight)};
  work.across = ceil_div(gemm.y_cols(), gemm.gated ? dense::kHalf : 2 * dense::kHalf);
  work.chunks = ceil_div(gemm.weight.cols, kChunkCols);
  dense::launch_cheapest(work, stream);
}

}  // namespace ortops::cuda::weight_only
