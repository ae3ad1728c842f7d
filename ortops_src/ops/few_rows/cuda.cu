// Decides whether a GEMM suits the kernel for few rows, and describes it.
#include "ops/few_rows/division.cuh"
#include "ops/few_rows/few_rows.h"

namespace ortops::cuda {
namespace {

using namespace few_rows;

bool uses_tma() { return ORTOPS_WITH_SM90 && uses_sm90_kernels(); }

bool fits(int64_t m, int64_t n, int64_t k, int most_rows) {
  return m <= (uses_tma() ? most_rows : std::min(most_rows, kMostGenericRows)) && k > 0 &&
         std::max(n, k) <= 1 << 24;
}

bool applies(const MatmulParams& p) {
  return p.dtype != DType::kFloat32 && p.trans_b && !p.trans_a && p.batches.empty() &&
         fits(p.m, p.n, p.k, kMostRows<__half>) && p.k % kLinePairs == 0 && aligned_to_16(p.a, p.b);
}

bool applies(const QuantLinearParams& p) {
  const int most_rows = p.operand_dtype == DType::kInt8 ? kMostRows<int8_t> : kMostRows<__nv_fp8_e4m3>;
  return p.dtype != DType::kFloat32 && !p.zero_point && fits(p.m, p.n, p.k, most_rows) && p.k % 16 == 0 &&
         aligned_to_16(p.x, p.weight);
}

// A block has at least 16 rows of the weight, and reads all of x. So a narrow weight with a long k leaves
// most of the GPU idle, where cuBLASLt would split k. The limits are measured on an H100.
bool beats_cublaslt(const MatmulParams& p) {
  const int quarter = device_attribute(cudaDevAttrMultiProcessorCount) / 4 + 1;
  return p.k * (quarter * (16 + p.m) - p.n) <= (p.m <= 32 ? 13'000'000 : 6'000'000);
}

Work work_of(const MatmulParams& p) {
  Work work{};
  work.x = p.a, work.weight = p.b, work.bias = p.bias, work.residual = p.residual, work.y = p.y;
  work.dtype = work.operand_dtype = p.dtype;
  work.rows = p.m, work.y_cols = p.y_cols(), work.x_pairs = work.weight_pairs = p.k;
  work.activation = p.activation, work.gated = p.gated, work.starts_early = p.b_is_constant;
  return work;
}

Work work_of(const QuantLinearParams& p) {
  Work work{};
  work.x = p.x, work.weight = p.weight, work.bias = p.bias, work.residual = p.residual, work.y = p.y;
  work.dtype = p.dtype, work.operand_dtype = p.operand_dtype;
  work.weight_scale = p.weight_scale, work.row_scale = p.row_scale, work.static_scale = p.static_scale;
  work.rows = p.m, work.y_cols = p.y_cols, work.x_pairs = work.weight_pairs = p.k / 2;
  work.activation = p.activation, work.gated = p.gated, work.starts_early = p.weight_is_constant;
  return work;
}

void add_norm(Work& work, const NormParams& norm) {
  work.normalises = true;
  work.norm_weight = norm.weight, work.norm_bias = norm.bias;
  work.norm_is_fp32 = norm.weight_dtype == DType::kFloat32;
  work.subtract_mean = norm.subtract_mean, work.zero_centered = norm.zero_centered;
  work.eps = norm.eps;
}

// To normalise or quantise x, the kernel must keep it in registers.
bool can_prepare_x(const Work& work) {
  return work.rows <= 8 && work.x_pairs <= 8 * kNormPacks * 32 * team_size(work.rows) &&
         aligned_to_16(work.norm_weight, work.norm_bias);
}

bool try_launch(const Work& work, Context& context) {
  if ((work.normalises || work.quantises) && !can_prepare_x(work)) return false;
  if constexpr (ORTOPS_WITH_SM90) {
    if (uses_tma()) return launch_sm90(work, stream_of(context)), true;
  }
  return launch_sm80(work, stream_of(context)), true;
}

}  // namespace

bool try_few_rows(const FusedLinearParams& given, Context& context) {
  if (!applies(given.matmul) || !beats_cublaslt(given.matmul)) return false;
  Work work = work_of(given.matmul);
  if (given.norm) add_norm(work, *given.norm), work.starts_early &= given.norm_is_constant;
  return try_launch(work, context);
}

bool try_few_rows(const QuantLinearParams& p, Context& context) {
  return applies(p) && try_launch(work_of(p), context);
}

bool try_few_rows(const FusedQuantLinearParams& given, Context& context) {
  if (!applies(given.matmul)) return false;
  Work work = work_of(given.matmul);
  work.x_pairs = given.matmul.k, work.quantises = true;
  work.starts_early &= given.factors_are_constant;
  work.norm_weight = given.smoothing, work.norm_is_fp32 = true;
  if (given.norm) add_norm(work, *given.norm);
  return try_launch(work, context);
}

bool try_few_rows(const WeightOnlyParams& given, Context& context) {
  const MatmulParams& p = given.linear.matmul;
  const int most_bytes = uses_tma() ? 4 * kMostHeldBytes : kMostHeldBytes;  // of x
  if (!weight_only::can_unpack(given.weight, p.a, p.dtype) || !fits(p.m, p.n, p.k, 8) ||
      2 * p.m * p.k > most_bytes)
    return false;
  Work work = work_of(p);
  work.weight = given.weight.codes, work.weight_pairs = given.weight.row_bytes() / 2;
  work.in_groups = given.weight, work.format = weight_only::format_of(given.weight);
  work.x_panels = 2 * weight_only::chunks_in_line(work.format);
  if (given.linear.norm)
    add_norm(work, *given.linear.norm), work.starts_early &= given.linear.norm_is_constant;
  return try_launch(work, context);
}

}  // namespace ortops::cuda
