// Puts the tensors where the kernels can read them, and shares the rows between decode and prefill.
#include "ops/attention/dispatch.cuh"
#include "ops/cached_attention/decode.cuh"
#include "ops/cached_attention/prefill.cuh"
#include "ops/cached_attention/whole_norms.cuh"

namespace ortops {
namespace {

using namespace cuda;

void copy(void* to, const void* from, int64_t bytes, Context& context) {
  if (to != from && bytes)
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_of(context)), "copying a tensor");
}

// An input that starts off a 16-byte boundary, as a view may, is replaced by a copy.
template <typename T>
void align(T*& data, int64_t bytes, Context& context) {
  if (aligned_to_16(data) || !bytes) return;
  void* aligned = context.scratch(bytes);
  copy(aligned, data, bytes, context);
  data = static_cast<T*>(aligned);
}

// The longest row that the decode kernel takes. Beside prefill, it keeps the trees and what fits one tile.
// A lone row does not pay for both launches.
int most_decoded_tokens(const CachedAttentionParams& p) {
  constexpr int kLargestKeyTile = 128;
  const bool has_whole_tiles =
      !p.paging.table || ((p.codes.are_used || 1 << p.paging.shift >= kLargestKeyTile) && p.paging.blocks);
  if (!is_prefill(p, p.queries) || !has_whole_tiles) return std::min(p.queries, p.tokens);
  const bool may_mix = p.row_starts && (p.batch > 1 || p.tree);
  return may_mix ? std::max({p.tree, 16 * p.kv_heads / p.heads, 1}) : 0;
}

}  // namespace

void cached_attention_cuda(const CachedAttentionParams& given, Context& context) {
  CachedAttentionParams p = given;
  if (p.is_cross) {
    align(p.k.data, p.cache_bytes, context);
    p.old_keys = p.k.data, p.old_values = p.v.data = cross_values(p);
  }
  require_value(aligned_to_16(p.y.data, p.k.data, p.v.data, p.codes.scales),
                "the outputs must start on 16-byte boundaries");
  copy(p.k.data, p.old_keys, p.cache_bytes, context);
  copy(p.v.data, p.old_values, p.cache_bytes, context);
  copy(p.codes.scales, p.codes.old_scales, p.codes.scale_bytes, context);
  if (!p.tokens) return;

  const int64_t element = float_bytes(p.dtype);
  if (!p.batch || !p.queries) {
    return check(cudaMemsetAsync(p.y.data, 0, p.tokens * p.y.token_stride * element, stream_of(context)),
                 "clearing the result");
  }
  align(p.q.data, p.tokens * p.q.token_stride * element, context);
  align(p.q_norm, (p.norms_all_heads ? p.heads : 1) * p.head_size * element, context);
  align(p.k_norm, (p.norms_all_heads ? p.kv_heads : 1) * p.head_size * element, context);
  for (const float** table : {&p.cos, &p.sin}) {
    if (*table) align(*table, p.position_limit * p.head_size / 2 * sizeof(float), context);
  }
  for (const float** channels : {&p.codes.key_offset, &p.codes.key_scale}) {
    if (*channels) align(*channels, p.kv_heads * p.head_size * sizeof(float), context);
  }
  dispatch_float(p.dtype, [&]<typename T>() {
    if (p.norms_all_heads) apply_whole_norms<T>(p, context);
    const int most_tokens = most_decoded_tokens(p);
    if (p.codes.are_used) return coded_attention_cuda(p, most_tokens, context);
    dispatch_head_size<64, 128, kMaxHeadSize>(p.head_size, [&]<int kDim>() {
      if (most_tokens < p.queries) launch_prefill<T, kDim>(p, most_tokens + 1, context);
      if (!most_tokens) return;
      launch_decode<DecodeTiling<T, kDim>>(p, most_tokens, context, [&] {
        return p.ancestors ? place_tree<T, kDim>(p, most_tokens, context) : PlacedTree{};
      });
    });
  });
}

}  // namespace ortops
