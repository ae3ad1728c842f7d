// Chooses the tiles of Linear's Hopper kernel.
#include "ops/matmul/sm90.cuh"
#include "ops/matmul/sm90.h"

namespace ortops::cuda {
namespace {

using namespace sm90_linear;

// The smallest tile of which all run at once, or else the last. Small tiles wait for memory, so their rings
// are deep.
template <typename Tile, typename... Larger>
void choose_tiles(MatmulParams p, cudaStream_t stream) {
  const bool at_once = tiles_of<Tile>(p) <= device_attribute(cudaDevAttrMultiProcessorCount);
  if constexpr (sizeof...(Larger) > 0) {
    if (!at_once) return choose_tiles<Larger...>(p, stream);
  }
  if (at_once) p.row_count = nullptr;  // reading it would take time, and save none
  launch_linear<Tile>(p, stream);
}

template <typename T, bool kGated>
void choose_tiles_for(const MatmulParams& p, cudaStream_t stream) {
  choose_tiles<Tiling<T, 1, 32, 16, 1, kGated>, Tiling<T, 1, 64, 12, 1, kGated>,
               Tiling<T, 1, 128, 8, 1, kGated>, Tiling<T, 2, 128, 6, 2, kGated>>(p, stream);
}

template <typename T>
void choose_gating(const MatmulParams& p, cudaStream_t stream) {
  p.gated ? choose_tiles_for<T, true>(p, stream) : choose_tiles_for<T, false>(p, stream);
}

}  // namespace

void linear_sm90(const MatmulParams& p, Context& context) {
  p.dtype == DType::kFloat16 ? choose_gating<__half>(p, stream_of(context))
                             : choose_gating<__nv_bfloat16>(p, stream_of(context));
}

}  // namespace ortops::cuda
