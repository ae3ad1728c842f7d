// Chooses the kernel and its tiles.
#include "ops/attention/dispatch.cuh"
#include "ops/attention/sm80.cuh"
#include "ops/attention/sm90.h"

namespace ortops {
namespace {

using namespace cuda;

// Chosen by timing on an H100, among tilings that fit every GPU's shared memory.
template <typename T, int kDim>
void choose_tiles(const AttentionParams& p, Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (kDim <= 64) {
      if (suits_tall_tiles(p)) return launch_sm80<Tiling<T, kDim, 4, 2, 32, 2, 1>, false>(p, context);
    }
    launch_sm80<Tiling<T, kDim, kDim <= 128 ? 4 : 2, 1, 32, 1, 1>, false>(p, context);
  } else {
    constexpr int kStages = kDim <= 64 ? 2 : 1;  // a narrow GEMM is too short to hide a copy
    if constexpr (kDim <= 128) {
      if (has_plain_scores(p) && suits_tall_tiles(p))
        return launch_sm80<Tiling<T, kDim, 4, 2, 64, kDim <= 64 ? 3 : 2, kStages>, true>(p, context);
    }
    launch_sm80<Tiling<T, kDim, 4, 1, kDim <= 192 ? 64 : 32, kDim <= 128 ? 3 : 2, kStages>, false>(p,
                                                                                                   context);
  }
}

void choose_kernel(const AttentionParams& p, Context& context) {
  if constexpr (ORTOPS_WITH_SM90) {
    if (uses_sm90_kernels() && p.dtype != DType::kFloat32 && p.keys) return attention_sm90(p, context);
  }
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_head_size<32, 64, 96, 128, 192, kMaxHeadSize>(
        p.head_size, [&]<int kDim>() { choose_tiles<T, kDim>(p, context); });
  });
}

}  // namespace

void attention_cuda(const AttentionParams& given, Context& context) {
  const AlignedCopies copies(given, context);
  AttentionParams p = given;
  p.q = copies.of(p.q, p.queries, p.heads), p.y = copies.room_for(p.y, p.queries, p.heads);
  p.k = copies.of(p.k, p.keys, p.kv_heads), p.v = copies.of(p.v, p.keys, p.kv_heads);
  choose_kernel(p, context);
  copies.copy(given.y, p.y, p.queries, p.heads);
}

}  // namespace ortops
