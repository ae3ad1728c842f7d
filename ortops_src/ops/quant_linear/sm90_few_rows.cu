// Decides whether an 8-bit GEMM suits the kernel for few rows.
#include "ops/matmul/sm90_few_rows_launch.cuh"
#include "ops/quant_linear/sm90.h"

namespace ortops::cuda {
namespace {

using namespace few_rows;

bool applies(const QuantLinearParams& p) {
  const int most_rows = p.operand_dtype == DType::kInt8 ? kMostRows<int8_t> : kMostRows<__nv_fp8_e4m3>;
  return p.dtype != DType::kFloat32 && !p.zero_point && p.m <= most_rows && p.k > 0 && p.k % 16 == 0 &&
         std::max(p.n, p.k) <= 1 << 24 && aligned_to_16(p.x, p.weight) && uses_sm90_kernels();
}

Work work_of(const QuantLinearParams& p) {
  Work work{};
  work.x = p.x, work.bias = p.bias, work.residual = p.residual, work.y = p.y;
  work.weight_scale = p.weight_scale, work.row_scale = p.row_scale, work.static_scale = p.static_scale;
  work.rows = p.m, work.y_cols = p.y_cols, work.x_pairs = work.weight_pairs = p.k / 2;
  work.activation = p.activation, work.gated = p.gated;
  work.starts_early = p.weight_is_constant;
  return work;
}

template <typename Q>
void launch_8bit(const QuantLinearParams& p, const Work& work, Context& context) {
  (p.dtype == DType::kFloat16 ? launch_few_rows<__half, Q>
                              : launch_few_rows<__nv_bfloat16, Q>)(work, p.weight, stream_of(context));
}

void launch_work(const QuantLinearParams& p, const Work& work, Context& context) {
  (p.operand_dtype == DType::kInt8 ? launch_8bit<int8_t> : launch_8bit<__nv_fp8_e4m3>)(p, work, context);
}

}  // namespace

bool try_few_rows_sm90(const QuantLinearParams& p, Context& context) {
  if (!applies(p)) return false;
  launch_work(p, work_of(p), context);
  return true;
}

bool try_few_rows_sm90(const FusedQuantLinearParams& given, Context& context) {
  const QuantLinearParams& p = given.matmul;
  if (!applies(p)) return false;
  Work work = work_of(p);
  work.x_pairs = p.k, work.quantises = true;
  work.starts_early &= given.factors_are_constant;
  work.norm_weight = given.smoothing, work.norm_is_fp32 = true;
  if (given.norm) add_norm(work, *given.norm);
  if (!can_prepare_x(work)) return false;
  launch_work(p, work, context);
  return true;
}

}  // namespace ortops::cuda
