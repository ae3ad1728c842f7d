// Chooses the Hopper kernel's tiles, and how a bias reaches it.
#include "ops/attention/dispatch.cuh"
#include "ops/attention/sm90.cuh"
#include "ops/attention/sm90.h"

namespace ortops::cuda {
namespace {

using sm90::launch_attention;
using sm90::Scores;
using sm90::Tiling;

constexpr int kPadThreads = 128;

struct Padding {
  const uint16_t* from;  // [rows, cols]
  uint4* to;             // [rows, packs]
  int64_t rows;
  int cols, packs;
};

__global__ void __launch_bounds__(kPadThreads) pad_rows_kernel(const Padding p) {
  take_turn();
  const int64_t index = int64_t{blockIdx.x} * kPadThreads + threadIdx.x, row = index / p.packs;
  if (row >= p.rows) return;
  const int col = (index - row * p.packs) * 8;
  const auto at = [&](int i) -> uint32_t { return col + i < p.cols ? p.from[row * p.cols + col + i] : 0; };
  p.to[index] = {at(0) | at(1) << 16, at(2) | at(3) << 16, at(4) | at(5) << 16, at(6) | at(7) << 16};
}

// Whether TMA can load the bias. It needs rows that start on 16-byte boundaries, so others are
// copied first, if they are read more than once.
bool prepare_tiled_bias(AttentionParams& p, Context& context) {
  Broadcast& bias = p.bias;
  if (!bias.data || p.bias_dtype != p.dtype || !bias.query_stride || !bias.key_stride) return false;
  if (p.softcap || p.alibi_slopes || p.seed) return false;
  if (bias.keys % 8 == 0 && aligned_to_16(bias.data)) return true;
  const int64_t planes = int64_t{bias.batch_stride ? p.batch : 1} * (bias.head_stride ? p.heads : 1);
  if (planes >= int64_t{p.batch} * p.heads) return false;

  Padding padding{static_cast<const uint16_t*>(bias.data), nullptr, planes * bias.queries, bias.keys,
                  static_cast<int>(ceil_div(bias.keys, 8))};
  const int64_t packs = padding.rows * padding.packs;
  bias.data = padding.to = static_cast<uint4*>(context.scratch(packs * sizeof(uint4)));
  launch(pad_rows_kernel, ceil_div(packs, kPadThreads), kPadThreads, stream_of(context), padding, 0,
         Start::kEarly);
  for (int64_t* stride : {&bias.batch_stride, &bias.head_stride, &bias.query_stride})
    *stride = *stride / bias.keys * padding.packs * 8;
  return true;
}

// Chosen by timing on an H100.
template <typename T, int kDim>
void choose_tiles(AttentionParams p, Context& context) {
  constexpr int kKeys = kDim <= 128 ? 128 : 64, kStages = kDim <= 64 ? 4 : 2;
  if (p.scale > 0 && !p.softcap && !p.bias.data && !p.seed) {
    if (!p.alibi_slopes) return launch_attention<Tiling<T, Scores::kPlain, kDim, kKeys, kStages>>(p, context);
    if (p.scale > 1e-20f && p.scale < 1e20f)  // the slopes are divided by it
      return launch_attention<Tiling<T, Scores::kAlibi, kDim, kKeys, kStages>>(p, context);
  }
  constexpr int kFewerKeys = kDim <= 64 ? 128 : 64;  // the options need registers, or shared memory
  if constexpr (kDim <= 128) {
    if (prepare_tiled_bias(p, context))
      return launch_attention<Tiling<T, Scores::kTiledBias, kDim, kFewerKeys, kDim <= 64 ? 2 : 3>>(p,
                                                                                                   context);
  }
  launch_attention<Tiling<T, Scores::kAny, kDim, kFewerKeys, kDim <= 128 ? 4 : 2>>(p, context);
}

}  // namespace

void attention_sm90(const AttentionParams& p, Context& context) {
  dispatch_head_size<64, 128, kMaxHeadSize>(p.head_size, [&]<int kDim>() {
    p.dtype == DType::kFloat16 ? choose_tiles<__half, kDim>(p, context)
                               : choose_tiles<__nv_bfloat16, kDim>(p, context);
  });
}

}  // namespace ortops::cuda
