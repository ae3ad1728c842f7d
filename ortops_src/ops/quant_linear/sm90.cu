// Chooses the tiles of QuantLinear's Hopper kernel.
#include <array>

#include "ops/quant_linear/sm90.cuh"
#include "ops/quant_linear/sm90.h"
#include "ops/quant_linear/sm90_short_k.cuh"

namespace ortops::cuda {
namespace {

using namespace quant_linear::sm90;

// In cycles, fitted on an H100. A step waits for its MMAs, or for its operands from L2.
template <typename Tile>
int64_t time_of(const QuantLinearParams& p) {
  if (Tile::kGroups > 1 && p.m <= 64) return INT64_MAX;
  const int64_t rounds = ceil_div(tiles_of<Tile>(p), device_attribute(cudaDevAttrMultiProcessorCount));
  const int64_t lines = std::min<int64_t>(p.m, Tile::kRows) + Tile::kCols;
  const int64_t step = std::max<int64_t>(Tile::kRows * Tile::kCols / 32, 3 * lines);
  return rounds * (ceil_div(p.k, kStepTerms) * step + 1000 + Tile::kRows * Tile::kCols / 8);
}

template <typename... Tiles>
void launch_fastest(const QuantLinearParams& p, cudaStream_t stream) {
  const int64_t times[] = {time_of<Tiles>(p)...};
  const std::array launchers{launch_tiles<Tiles>...};
  launchers[std::ranges::min_element(times) - times](p, stream);
}

template <typename Q>
void choose_tiles(const QuantLinearParams& p, cudaStream_t stream) {
  launch_fastest<Tiling<Q, 1, 16, 16>, Tiling<Q, 1, 32, 12>, Tiling<Q, 1, 64, 8>, Tiling<Q, 2, 64, 6>,
                 Tiling<Q, 2, 128, 4>>(p, stream);
}

}  // namespace

bool try_tiles_sm90(const QuantLinearParams& p, Context& context) {
  const bool fits = p.k > 0 && p.k % 16 == 0 && p.m <= 1 << 30 && aligned_to_16(p.x, p.weight);
  if (!fits || !uses_sm90_kernels()) return false;
  if (quant_linear::short_k::try_launch(p, stream_of(context))) return true;
  p.operand_dtype == DType::kInt8 ? choose_tiles<int8_t>(p, stream_of(context))
                                  : choose_tiles<__nv_fp8_e4m3>(p, stream_of(context));
  return true;
}

}  // namespace ortops::cuda
