// The launches for an 8-bit KV cache.
#include "ops/attention/dispatch.cuh"
#include "ops/cached_attention/coded_heads.cuh"
#include "ops/cached_attention/coded_prefill.cuh"
#include "ops/cached_attention/decode.cuh"

namespace ortops {

void coded_attention_cuda(const CachedAttentionParams& p, int most_decoded, Context& context) {
  using namespace cuda;
  const CodedRows rows =
      most_decoded < p.queries || p.queries > 32 ? list_rows(p, most_decoded, context) : CodedRows{};
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_head_size<64, 128, kMaxHeadSize>(p.head_size, [&]<int kDim>() {
      PlacedTree placed;
      const auto place = [&] { return placed = code_heads<T, kDim>(p, rows.runs, !most_decoded, context); };
      most_decoded ? launch_decode<CodedTiling<T, kDim>>(p, most_decoded, context, place) : void(place());
      if (rows.count) launch_coded_prefill<T>(rows, placed.q, context);
    });
  });
}

}  // namespace ortops
