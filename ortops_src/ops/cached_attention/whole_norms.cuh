// QK-norm over all of a token's heads. A block of the other kernels sees few heads, so this launch comes
// first.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/row.cuh"
#include "ops/cached_attention/cached_attention.h"

namespace ortops::cuda {

struct WholeNormWork : CachedAttentionParams {
  void* normalised;  // as qkv
};

constexpr int kWholeNormThreads = 512;

// A block for each token's q, k and v. The last is copied.
template <typename T>
__global__ void __launch_bounds__(kWholeNormThreads) whole_norm_kernel(const WholeNormWork p) {
  constexpr int kWidth = kFullPack<T>;
  __shared__ ReductionBuffer buffer;
  const int part = blockIdx.x % 3, cols = (part ? p.kv_heads : p.heads) * p.head_size;
  const int64_t start =
      blockIdx.x / 3 * p.q.token_stride + (part ? p.heads + (part - 1) * p.kv_heads : 0) * p.head_size;
  const T *x = static_cast<const T*>(p.q.data) + start,
          *weight = static_cast<const T*>(part ? p.k_norm : p.q_norm);
  const auto for_packs = [&](auto visit) {
    for (int col = threadIdx.x * kWidth; col < cols; col += kWholeNormThreads * kWidth) visit(col);
  };
  for_packs([&](int col) { prefetch_to_l2(weight + col); });
  take_turn();

  float squares = 0;
  for_packs([&](int col) {
    for (float value : to_floats(load<kWidth>(x + col)).values) squares = fmaf(value, value, squares);
  });
  const float factor = rsqrtf(sum_row(squares, buffer) / cols + p.eps);
  for_packs([&](int col) {
    Floats values = to_floats(load<kWidth>(x + col)), gains = to_floats(load<kWidth>(weight + col));
    for (float& gain : gains.values) gain = part == 2 ? 1 : gain * factor;
    store(static_cast<T*>(p.normalised) + start + col, to_pack<T>(values *= gains));
  });
}

// Leaves `p` as the call that remains.
template <typename T>
void apply_whole_norms(CachedAttentionParams& p, Context& context) {
  const WholeNormWork work{p, context.scratch(p.tokens * p.q.token_stride * sizeof(T))};
  prefer_shared_memory_to_l1(whole_norm_kernel<T>);
  launch(whole_norm_kernel<T>, int64_t{3} * p.tokens, kWholeNormThreads, stream_of(context), work, 0,
         Start::kEarly);
  p.q.data = work.normalised, p.q_norm = p.k_norm = nullptr, p.norms_all_heads = false;
}

}  // namespace ortops::cuda
