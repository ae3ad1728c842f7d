// Chooses between the GEMVs of a decode step and the grouped GEMMs.
#include "ops/moe/decode.cuh"
#include "ops/moe/four_bit_decode.cuh"
#include "ops/moe/grouped.cuh"
#include "ops/moe/sorting.cuh"
#include "ops/weight_only/tiled_gemm.h"

namespace ortops {
namespace {

using namespace cuda;
using namespace cuda::moe;

// For a grouped GEMM's x or y.
void* room_for(const MoEParams& p, int cols, Context& context) {
  return context.scratch(int64_t{p.pairs() + kSparePlaces} * cols * float_bytes(p.dtype));
}

weight_only::TiledGemm tiled_gemm_of(const GroupedGemm& p, int tokens) {
  return {.x = p.x,
          .weight = p.layer.in_groups,
          .bias = p.layer.bias,
          .y = p.y,
          .starts = p.starts,
          .experts = p.experts,
          .rows = p.places,
          .most_rows = tokens,
          .dtype = p.dtype,
          .gated = p.gated,
          .gate = p.gate,
          .starts_early = true};
}

void multiply(GroupedGemm p, int tokens, Context& context) {
  if (p.layer.in_groups.codes) {
    if (weight_only::try_tiles(tiled_gemm_of(p, tokens), context)) return;
    p.layer.weight = weight_only::dequantized(p.layer.in_groups, p.experts, p.dtype, context);
    p.weight_dtype = p.dtype;
    return grouped_gemm_of_any_size(p, stream_of(context));  // which reads nothing before its turn
  }
  if (p.dtype == DType::kFloat32 || !p.is_aligned() || p.y_cols() % 8)
    return grouped_gemm_of_any_size(p, stream_of(context));
  if constexpr (ORTOPS_WITH_SM90) {
    if (uses_sm90_kernels()) return grouped_gemm_sm90(p, stream_of(context));
  }
  grouped_gemm_sm80(p, stream_of(context));
}

// The results take the memory of the gathered x.
template <typename T>
void run_grouped(const MoEParams& p, Context& context) {
  void *wide = room_for(p, p.hidden, context), *gated = room_for(p, p.inner, context);
  const SortWork sorted = sort_tokens<T>(p, wide, context);
  multiply({wide, sorted.starts, p.up, gated, p.experts, p.pairs(), p.dtype, p.weight_dtype, true, p.gate},
           p.tokens, context);
  multiply({gated, sorted.starts, p.down, wide, p.experts, p.pairs(), p.dtype, p.weight_dtype, false},
           p.tokens, context);
  launch_sum<T>(sorted, stream_of(context));
}

// With more tokens, the grouped GEMMs are faster. They read an expert once for all tokens that chose it.
int most_decoded_tokens(const MoEParams& p) {
  const bool has_wgmma = ORTOPS_WITH_SM90 && p.dtype != DType::kFloat32 && uses_sm90_kernels();
  return has_wgmma ? 1 : kMostDecodeTokens;
}

}  // namespace

void moe_cuda(const MoEParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    if (p.up.in_groups.codes) {
      if constexpr (sizeof(T) == 2) {
        if (try_four_bit_decode<T>(p, context)) return;
      }
      return run_grouped<T>(p, context);
    }
    dispatch_weight<T>(p.weight_dtype, [&]<typename W>() {
      if (p.tokens > most_decoded_tokens(p) || !try_decode<T, W>(p, context)) run_grouped<T>(p, context);
    });
  });
}

}  // namespace ortops
