// Chooses the backward pass's kernels and their tiles.
#include "ops/attention/dispatch.cuh"
#include "ops/attention/grad_launch.cuh"
#include "ops/attention/sm90.h"

namespace ortops {
namespace {

using namespace cuda;

// With the kernels' static variables.
template <typename ByQuery, typename ByKey>
constexpr int kSharedBytes = std::max(ByQuery::shared_bytes(2), ByKey::shared_bytes(2)) + 1280;

template <typename ByQuery, typename ByKey, bool kPlain>
void launch_portable(const AttentionGradParams& p, Context& context) {
  static_assert(kSharedBytes<ByQuery, ByKey> <= kPortableSharedBytes);
  launch_grad<ByQuery, ByKey, kPlain>(p, context);
}

template <int kDim>
void choose_fp32_tiles(const AttentionGradParams& p, Context& context) {
  constexpr int kWarps = kDim <= 64 ? 4 : kDim <= 128 ? 2 : 1;
  launch_portable<Tiling<float, kDim, kWarps, 1, 32, 1, 1>,
                  Tiling<float, kDim, std::max(kWarps, 2), 1, 16, 1, 1>, false>(p, context);
}

// Chosen by timing on an H200.
template <typename T, int kDim>
void choose_tiles(const AttentionGradParams& p, Context& context) {
  if constexpr (kDim > 128) {
    launch_portable<Tiling<T, kDim, 2, 1, 32, 1, 1>, Tiling<T, kDim, 2, 1, 32, 1, 1>, false>(p, context);
  } else if constexpr (kDim > 64) {
    using Narrow = Tiling<T, kDim, 4, 1, 32, 2, 2>;
    if (!has_plain_scores(p)) return launch_portable<Narrow, Narrow, false>(p, context);
    using ByQuery = Tiling<T, kDim, 4, 2, 32, 2, 2>;
    using ByKey = Tiling<T, kDim, 4, 1, 64, 2, 2>;
    if constexpr (kSharedBytes<ByQuery, ByKey> > kPortableSharedBytes) {
      if (kSharedBytes<ByQuery, ByKey> > shared_memory_of_block())
        return launch_portable<Tiling<T, kDim, 4, 2, 32, 2, 1>, Narrow, true>(p, context);
    }
    launch_grad<ByQuery, ByKey, true>(p, context);
  } else if (has_plain_scores(p)) {
    launch_portable<Tiling<T, kDim, 4, 2, 32, 3, 2>, Tiling<T, kDim, 4, 2, 32, 2, 2>, true>(p, context);
  } else {
    launch_portable<Tiling<T, kDim, 4, 1, 32, 4, 2>, Tiling<T, kDim, 4, 1, 32, 3, 2>, false>(p, context);
  }
}

}  // namespace

void attention_grad_cuda(const AttentionGradParams& given, Context& context) {
  require_value(aligned_to_16(given.dq.data, given.dk.data, given.dv.data, given.dbias),
                "an output's buffer does not start on a 16-byte boundary, as a new allocation would");
  const AlignedCopies copies(given, context);
  AttentionGradParams p = given;
  for (Tokens* tokens : {&p.q, &p.y, &p.dy}) *tokens = copies.of(*tokens, p.queries, p.heads);
  for (Tokens* tokens : {&p.k, &p.v}) *tokens = copies.of(*tokens, p.keys, p.kv_heads);
  if (p.dbias && !(p.kv_heads && p.heads && p.batch)) {
    check(cudaMemsetAsync(p.dbias, 0, p.bias_elements * sizeof(float), stream_of(context)), "zeroing dbias");
    p.dbias = nullptr;
  }
  if (!p.kv_heads || !(p.batch || p.query_starts.data)) return;

  if constexpr (ORTOPS_WITH_SM90) {
    if (uses_sm90_kernels() && p.dtype != DType::kFloat32 && p.heads && p.queries && p.keys)
      return attention_grad_sm90(p, context);
    if (uses_sm90_kernels() && p.dtype == DType::kFloat32 && p.head_size <= kMostSplitHeadSize)
      return attention_grad_fp32_sm90(p, context);
  }
  dispatch_float(p.dtype, [&]<typename T>() {
    if constexpr (std::is_same_v<T, float>) {
      dispatch_head_size<32, 64, 128, kMaxHeadSize>(p.head_size,
                                                    [&]<int kDim>() { choose_fp32_tiles<kDim>(p, context); });
    } else {
      dispatch_head_size<32, 64, 96, 128, kMaxHeadSize>(
          p.head_size, [&]<int kDim>() { choose_tiles<T, kDim>(p, context); });
    }
  });
}

}  // namespace ortops
