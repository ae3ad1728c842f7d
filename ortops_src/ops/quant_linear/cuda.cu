// Chooses among QuantLinear's kernels.
#include "ops/quant_linear/sm80.cuh"
#include "ops/quant_linear/sm90.h"

namespace ortops {
namespace {

using namespace cuda;

// Small tiles wait for the weight, so they have many stages.
template <typename Q>
void launch_generic(const QuantLinearParams& p, cudaStream_t stream) {
  using namespace quant_linear::sm80;
  const int64_t large_tiles = ceil_div(p.m, 128) * ceil_div(p.n, 128);
  p.m <= 64 || 2 * large_tiles < device_attribute(cudaDevAttrMultiProcessorCount)
      ? launch_tiles<Tiling<Q, 1, 1, 16, 8>>(p, stream)
      : launch_tiles<Tiling<Q, 2, 2, 32, 3>>(p, stream);
}

}  // namespace

void quant_linear_cuda(const QuantLinearParams& p, Context& context) {
  if constexpr (ORTOPS_WITH_SM90) {
    if (try_few_rows_sm90(p, context) || try_tiles_sm90(p, context)) return;
  }
  p.operand_dtype == DType::kInt8 ? launch_generic<int8_t>(p, stream_of(context))
                                  : launch_generic<__nv_fp8_e4m3>(p, stream_of(context));
}

void fused_quant_linear_cuda(const FusedQuantLinearParams& p, Context& context) {
  if constexpr (ORTOPS_WITH_SM90) {
    if (try_few_rows_sm90(p, context)) return;
  }
  quant_linear_cuda(p.after_quantising(norm_cuda, quantize_cuda, context), context);
}

}  // namespace ortops
