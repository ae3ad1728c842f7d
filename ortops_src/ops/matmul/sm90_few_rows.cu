// Decides whether a product suits the kernel for few rows, and how it is divided there.
#include "ops/matmul/sm90.h"
#include "ops/matmul/sm90_few_rows.cuh"

namespace ortops::cuda {
namespace {

using namespace few_rows;

constexpr int kMostRows = 64;
constexpr int kMostHeldBytes = 32 << 10;  // of an x without a norm

// A large weight takes a whole multiprocessor's memory. Two such blocks side by side are far slower.
constexpr int kSharedBytes = 226 << 10;

int round_up(int bytes, int step) { return ceil_div(bytes, step) * step; }

bool applies(const MatmulParams& p) {
  return p.dtype != DType::kFloat32 && p.trans_b && !p.trans_a && p.batches.empty() && p.m <= kMostRows &&
         p.k > 0 && p.k % kPanelCols == 0 && std::max(p.n, p.k) <= 1 << 24 && aligned_to_16(p.a, p.b);
}

// A block has at least 16 rows of the weight, and reads all of x. So a narrow weight with a long k leaves
// most of the GPU idle, where cuBLASLt would split k. The limits are measured on an H100.
bool beats_cublaslt(const MatmulParams& p) {
  return p.k * (34 * (16 + p.m) - p.n) <= (p.m <= 32 ? 13'000'000 : 6'000'000);
}

Work work_of(const FusedLinearParams& given) {
  const MatmulParams& p = given.product;
  Work work{};
  work.x = p.a, work.bias = p.bias, work.residual = p.residual, work.y = p.y;
  work.rows = p.m, work.y_cols = p.y_cols(), work.k = p.k;
  work.activation = p.activation, work.gated = p.gated;
  work.starts_early = p.b_is_constant && (!given.norm || given.norm_is_constant);
  if (const auto& norm = given.norm) {
    work.norm_weight = norm->weight, work.norm_bias = norm->bias;
    work.norm_is_fp32 = norm->weight_dtype == DType::kFloat32;
    work.subtract_mean = norm->subtract_mean, work.zero_centered = norm->zero_centered;
    work.eps = norm->eps;
  }
  return work;
}

// Gives the blocks. All take the same number of passes, or nearly.
template <typename Form>
int divide(Work& work, int64_t weight_rows) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  // Each pass reads x again, unless it is held. Then few rows are best, if k has a share for every warp.
  const int most_half_rows = !Form::kHoldsX ? 32 : work.k < kWarps * Form::kDepth * kPanelCols ? 16 : 8;
  const int pairs = ceil_div(weight_rows, 2);
  const int passes_each = ceil_div(pairs, multiprocessors * most_half_rows);
  work.half_rows = std::max<int>(ceil_div(pairs, multiprocessors * passes_each), 8);
  work.pass_cols = work.gated ? work.half_rows : 2 * work.half_rows;
  work.passes = ceil_div(pairs, work.half_rows);
  work.row_warps = ceil_div(work.half_rows, 8);
  const int shares = ceil_div(work.k, Form::kDepth * kPanelCols);  // of a warp and a step
  work.steps = ceil_div(shares, kWarps / work.row_warps);
  work.k_warps = ceil_div(shares, work.steps);
  work.step_panels = work.k_warps * Form::kDepth;
  return ceil_div(work.passes, passes_each);
}

// Gives the bytes of shared memory.
template <typename Form>
int lay_out(Work& work, int blocks) {
  const int weight_bytes = work.step_panels * 2 * work.half_rows * kLineBytes;
  const int x_bytes = Form::kHoldsX ? 0 : work.step_panels * 8 * Form::kGroups * kLineBytes;
  work.copied_bytes = weight_bytes + x_bytes;
  work.stage_bytes = round_up(weight_bytes, 1024) + x_bytes;
  const int held = Form::kHoldsX ? work.steps * work.step_panels * work.rows * kLineBytes : 0;
  const int shares = (work.k_warps - 1) * work.row_warps * Form::kGroups * 32 * sizeof(float4);
  const int room = kSharedBytes - held - shares;
  const int steps_each = ceil_div(work.passes, blocks) * work.steps;
  work.stages = std::min({std::max(room / work.stage_bytes, 2), kMostStages, steps_each});
  const int ring = work.stages * work.stage_bytes;
  work.x_offset = Form::kHoldsX ? ring : work.stage_bytes - x_bytes;
  work.shares_offset = ring + held;
  work.signals_offset = work.shares_offset + shares;
  return work.signals_offset + sizeof(Signals);
}

template <typename Form>
void launch_form(const FusedLinearParams& given, cudaStream_t stream) {
  const MatmulParams& p = given.product;
  Work work = work_of(given);
  const int blocks = divide<Form>(work, p.n), shared_bytes = lay_out<Form>(work, blocks);
  if (Form::kHoldsX) work.team = team_size(work.rows);
  const MapAxis panels{p.k / kPanelCols, kPanelCols, work.step_panels};
  const int halves = p.gated ? 2 : 1;
  work.weights = tensor_map(
      p.b, kPanelCols, {{work.y_cols, p.k, work.pass_cols}, {halves, work.y_cols * p.k, halves}, panels});
  if (!Form::kHoldsX) work.inputs = tensor_map(p.a, kPanelCols, {{p.m, p.k, 8 * Form::kGroups}, panels});
  const auto kernel = few_rows_kernel<Form>;
  prefer_shared_memory_to_l1(kernel);
  launch(kernel, blocks, 32 * (kWarps + 1), stream, work, shared_bytes, Start::kEarly);
}

template <typename T>
auto launcher_for(int rows, bool holds_x) {
  return holds_x      ? launch_form<Form<T, 1, true>>
         : rows <= 8  ? launch_form<Form<T, 1, false>>
         : rows <= 16 ? launch_form<Form<T, 2, false>>
         : rows <= 32 ? launch_form<Form<T, 4, false>>
                      : launch_form<Form<T, 8, false>>;
}

}  // namespace

bool try_few_rows_sm90(const FusedLinearParams& given, Context& context) {
  const MatmulParams& p = given.product;
  if (!applies(p) || !beats_cublaslt(p) || !uses_sm90_kernels()) return false;
  const auto& norm = given.norm;
  if (norm && !(p.m <= 8 && norm_fits(p.m, p.k) && aligned_to_16(norm->weight, norm->bias))) return false;
  const bool holds_x = norm || (p.m <= 8 && 2 * p.m * p.k <= kMostHeldBytes);
  (p.dtype == DType::kFloat16 ? launcher_for<__half> : launcher_for<__nv_bfloat16>)(p.m, holds_x)(
      given, stream_of(context));
  return true;
}

}  // namespace ortops::cuda
