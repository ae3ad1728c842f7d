// Chooses the decode GEMM's tiles, and how many blocks split k.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // wgmma at every multiple of 8 columns

#include "ops/matmul/sm90.h"
#include "ops/matmul/sm90_decode.cuh"

namespace ortops::cuda {
namespace {

using namespace sm90_decode;

// A Tiling, as data.
struct Variant {
  void (*kernel)(Work);
  int groups, cols, y_cols, threads, shared_bytes;
};

template <typename Tile>
Variant variant_of() {
  static_assert(sizeof(Shared<Tile>) <= 227 << 10);
  return {decode_gemm_kernel<Tile>, Tile::kGroups,       Tile::kCols, Tile::kYCols,
          Tile::kThreads,           sizeof(Shared<Tile>)};
}

template <typename T, bool kGated, int... kCols>
std::vector<Variant> variants_with() {
  return {variant_of<Tiling<T, 1, kCols, kGated>>()..., variant_of<Tiling<T, 2, kCols, kGated>>()...,
          variant_of<Tiling<T, 3, kCols, kGated>>()...};
}

template <typename T>
std::vector<Variant> variants(bool gated) {
  return gated ? variants_with<T, true, 64, 128, 160, 192, 224, 256>()
               : variants_with<T, false, 32, 64, 96, 128, 160, 192>();
}

struct Division {
  Division(const MatmulParams& p, const Variant& variant, int splits, int multiprocessors)
      : variant(variant),
        splits(splits),
        down(ceil_div(p.m, 64 * variant.groups)),
        rows(ceil_div(p.m, down)),
        steps(ceil_div(p.k, kPanelCols)),
        tiles(down * ceil_div(p.y_cols(), variant.y_cols)),
        // A cluster stays in one part of the GPU, which leaves some multiprocessors over. The chip's own
        // count is not asked for: it differs between GPUs of one model, whose results must be the same.
        at_once((splits > 2 ? multiprocessors * 10 / 11 : multiprocessors) / splits) {}

  bool is_possible() const { return splits == 1 || (tiles <= at_once && steps >= 2 * splits); }
  int64_t blocks() const { return std::min(tiles, at_once) * splits; }

  // In the time that a line of x takes to reach a block. A step waits for its MMAs, its lines or its
  // barriers. The factors are fitted to timings on an H200.
  int64_t cost() const {
    const int sums = variant.groups * variant.cols;
    const int of_step = std::max({4 * sums / 3, rows + 4 * variant.cols / 3, 187});
    const int64_t of_tile = ceil_div(steps, splits) * of_step + 10 * variant.cols;
    return ceil_div(tiles, at_once) * of_tile + (splits > 1 ? 1120 + 7 * sums : 0);
  }

  Variant variant;
  int splits, down, rows;
  int64_t steps, tiles, at_once;
};

Division cheapest_division(const MatmulParams& p) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  std::optional<Division> best;
  for (const Variant& variant :
       (p.dtype == DType::kFloat16 ? variants<__half> : variants<__nv_bfloat16>)(p.gated)) {
    for (const int splits : {1, 2, 4}) {
      const Division division(p, variant, splits, multiprocessors);
      if (division.is_possible() && (!best || division.cost() < best->cost())) best = division;
    }
  }
  return *best;
}

void launch_division(const MatmulParams& p, const Division& division, cudaStream_t stream) {
  const Variant& variant = division.variant;
  Work work{tensor_map(p.a, p.k, {{p.m, p.k, division.rows}}),
            tensor_map(p.b, p.k, {{p.n, p.k, variant.y_cols}})};
  work.bias = p.bias, work.residual = p.residual, work.y = p.y;
  work.m = p.m, work.n = p.y_cols(), work.steps = division.steps, work.rows = division.rows;
  work.down = division.down, work.tiles = division.tiles, work.splits = division.splits;
  work.activation = p.activation, work.starts_early = p.b_is_constant;
  launch(variant.kernel, division.blocks(), variant.threads, stream, work, variant.shared_bytes,
         Start::kEarly, division.splits);
}

}  // namespace

void decode_gemm_sm90(const MatmulParams& p, Context& context) {
  launch_division(p, cheapest_division(p), stream_of(context));
}

}  // namespace ortops::cuda
