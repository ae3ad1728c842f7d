// Packs a mask that differs between queries, once for all the heads and batch entries that share it.
#include "ops/attention/masking.cuh"

namespace ortops::cuda {
namespace {

constexpr int kWarps = 4;

struct Packing {
  Broadcast mask;
  uint32_t* rows;  // [planes, queries, words]
  uint8_t* any;    // [planes, tiles, keys]
  int64_t warps;
  int words, tiles, tile_queries;
};

// A warp takes 32 keys of a tile of queries.
__global__ void __launch_bounds__(32 * kWarps) pack_mask_kernel(const Packing p) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (warp >= p.warps) return;
  const int64_t plane = warp / p.words / p.tiles;
  const int word = warp % p.words, tile = warp / p.words % p.tiles, lane = threadIdx.x % 32;
  const int key = p.mask.keys == 1 ? 0 : 32 * word + lane;
  const uint8_t* column =
      static_cast<const uint8_t*>(p.mask.data) + plane * p.mask.queries * p.mask.keys + key;
  const int end = min((tile + 1) * p.tile_queries, p.mask.queries);

  bool any = false;
  for (int first = tile * p.tile_queries; first < end; first += 32) {
    uint8_t seen[32];
    unrolled<32>([&](int i) {
      seen[i] = key < p.mask.keys && first + i < end ? __ldg(column + int64_t{first + i} * p.mask.keys) : 0;
    });
    uint32_t mine = 0;
    unrolled<32>([&](int i) {
      const uint32_t bits = __ballot_sync(~0u, seen[i]);
      if (lane == i) mine = bits;
      any |= seen[i];
    });
    if (first + lane < end) p.rows[(plane * p.mask.queries + first + lane) * p.words + word] = mine;
  }
  if (32 * word + lane < p.mask.keys) p.any[(plane * p.tiles + tile) * p.mask.keys + key] = any;
}

}  // namespace

TileMask prepare_mask(const AttentionParams& p, int tile_queries, Context& context) {
  const Broadcast& mask = p.mask;
  if (!mask.data || !mask.query_stride) return {mask, {}};

  const int64_t heads = mask.head_stride ? p.heads : 1, planes = (mask.batch_stride ? p.batch : 1) * heads;
  Packing packing{mask};
  packing.words = ceil_div(mask.keys, 32);
  packing.tiles = ceil_div(mask.queries, tile_queries);
  packing.tile_queries = tile_queries;
  packing.warps = planes * packing.tiles * packing.words;
  const int64_t all_words = planes * mask.queries * packing.words;
  packing.rows = static_cast<uint32_t*>(context.scratch(4 * all_words + planes * packing.tiles * mask.keys));
  packing.any = reinterpret_cast<uint8_t*>(packing.rows + all_words);
  if (packing.warps)
    launch(pack_mask_kernel, ceil_div(packing.warps, kWarps), 32 * kWarps, stream_of(context), packing);

  const auto like_mask = [&](const void* data, int rows, int cols) {
    const int64_t plane = int64_t{rows} * cols;
    return Broadcast{data, mask.batch_stride ? heads * plane : 0, mask.head_stride ? plane : 0, cols, 1, rows,
                     cols};
  };
  return {like_mask(packing.any, packing.tiles, mask.keys),
          like_mask(packing.rows, mask.queries, packing.words)};
}

}  // namespace ortops::cuda
