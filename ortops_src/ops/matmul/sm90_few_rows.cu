// Decides whether a 16-bit GEMM suits the kernel for few rows.
#include "ops/matmul/sm90.h"
#include "ops/matmul/sm90_few_rows_launch.cuh"

namespace ortops::cuda {
namespace {

using namespace few_rows;

bool applies(const MatmulParams& p) {
  return p.dtype != DType::kFloat32 && p.trans_b && !p.trans_a && p.batches.empty() &&
         p.m <= kMostRows<__half> && p.k > 0 && p.k % kPanelCols == 0 && std::max(p.n, p.k) <= 1 << 24 &&
         aligned_to_16(p.a, p.b);
}

// A block has at least 16 rows of the weight, and reads all of x. So a narrow weight with a long k leaves
// most of the GPU idle, where cuBLASLt would split k. The limits are measured on an H100.
bool beats_cublaslt(const MatmulParams& p) {
  return p.k * (34 * (16 + p.m) - p.n) <= (p.m <= 32 ? 13'000'000 : 6'000'000);
}

Work work_of(const FusedLinearParams& given) {
  const MatmulParams& p = given.matmul;
  Work work{};
  work.x = p.a, work.bias = p.bias, work.residual = p.residual, work.y = p.y;
  work.rows = p.m, work.y_cols = p.y_cols(), work.x_pairs = work.weight_pairs = p.k;
  work.activation = p.activation, work.gated = p.gated;
  work.starts_early = p.b_is_constant && (!given.norm || given.norm_is_constant);
  if (given.norm) add_norm(work, *given.norm);
  return work;
}

}  // namespace

bool try_few_rows_sm90(const FusedLinearParams& given, Context& context) {
  const MatmulParams& p = given.matmul;
  if (!applies(p) || !beats_cublaslt(p) || !uses_sm90_kernels()) return false;
  const Work work = work_of(given);
  if (given.norm && !can_prepare_x(work)) return false;
  (p.dtype == DType::kFloat16 ? launch_few_rows<__half, __half>
                              : launch_few_rows<__nv_bfloat16, __nv_bfloat16>)(work, p.b, stream_of(context));
  return true;
}

}  // namespace ortops::cuda
