// Divides a GEMM among the blocks and warps of the kernel for few rows.
#pragma once

#include "ops/matmul/sm90_few_rows.cuh"

namespace ortops::cuda::few_rows {

// With more rows, the 8-bit GEMMs are faster on wgmma. Hopper's mma.sync must convert fp8 to 16 bits.
template <typename Q>
constexpr int kMostRows = sizeof(Q) == 2              ? 64
                          : std::is_same_v<Q, int8_t> ? 32
                                                      : 16;

constexpr int kMostHeldBytes = 32 << 10;  // of an x without a norm

// A large weight takes a whole multiprocessor's memory. Two such blocks side by side are far slower.
constexpr int kSharedBytes = 226 << 10;

inline int round_up(int bytes, int step) { return ceil_div(bytes, step) * step; }

inline void add_norm(Work& work, const NormParams& norm) {
  work.normalises = true;
  work.norm_weight = norm.weight, work.norm_bias = norm.bias;
  work.norm_is_fp32 = norm.weight_dtype == DType::kFloat32;
  work.subtract_mean = norm.subtract_mean, work.zero_centered = norm.zero_centered;
  work.eps = norm.eps;
}

// Whether the kernel can normalise or quantise x, which it must then keep in registers.
inline bool can_prepare_x(const Work& work) {
  return work.rows <= 8 && work.x_pairs <= 8 * kNormPacks * 32 * team_size(work.rows) &&
         aligned_to_16(work.norm_weight, work.norm_bias);
}

// Gives the blocks. All take the same number of passes, or nearly.
template <typename Form>
int divide(Work& work) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  // Each pass reads x again, unless it is held. Then few rows are best, if k has a share for every warp.
  const int most_half_rows = !Form::kHoldsX                                           ? 32
                             : work.weight_pairs < kWarps * Form::kDepth * kPanelCols ? 16
                                                                                      : 8;
  const int pairs = work.gated ? work.y_cols : ceil_div(work.y_cols, 2);
  const int passes_each = ceil_div(pairs, multiprocessors * most_half_rows);
  work.half_rows = std::max<int>(ceil_div(pairs, multiprocessors * passes_each), 8);
  work.pass_cols = work.gated ? work.half_rows : 2 * work.half_rows;
  work.passes = ceil_div(pairs, work.half_rows);
  work.row_warps = ceil_div(work.half_rows, 8);
  const int shares = ceil_div(work.weight_pairs, Form::kDepth * kPanelCols);  // of a warp and a step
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
void launch_form(Work work, const void* weight, cudaStream_t stream) {
  const int blocks = divide<Form>(work), shared_bytes = lay_out<Form>(work, blocks);
  if (Form::kHoldsX) work.team = team_size(work.rows);
  const bool by_panel = copies_by_panel<Form>(work);
  const int64_t pairs = work.weight_pairs, cols = by_panel ? pairs : kPanelCols;
  const MapAxis panels{pairs / cols, cols, by_panel ? 1 : work.step_panels};
  const int halves = work.gated ? 2 : 1;
  work.weights = tensor_map(
      weight, cols, {{work.y_cols, pairs, work.pass_cols}, {halves, work.y_cols * pairs, halves}, panels});
  if (!Form::kHoldsX) work.inputs = tensor_map(work.x, cols, {{work.rows, pairs, 8 * Form::kGroups}, panels});
  const auto kernel = few_rows_kernel<Form>;
  prefer_shared_memory_to_l1(kernel);
  launch(kernel, blocks, 32 * (kWarps + 1), stream, work, shared_bytes, Start::kEarly);
}

// `work` has the GEMM, and not yet its division.
template <typename T, typename Q>
void launch_few_rows(const Work& work, const void* weight, cudaStream_t stream) {
  const int rows = work.rows;
  const bool holds_x =
      work.normalises || work.quantises || (rows <= 8 && 2 * rows * work.x_pairs <= kMostHeldBytes);
  const auto launcher = holds_x      ? launch_form<Form<T, Q, 1, true>>
                        : rows <= 8  ? launch_form<Form<T, Q, 1, false>>
                        : rows <= 16 ? launch_form<Form<T, Q, 2, false>>
                        : rows <= 32 ? launch_form<Form<T, Q, std::min(4, kMostRows<Q> / 8), false>>
                                     : launch_form<Form<T, Q, kMostRows<Q> / 8, false>>;
  launcher(work, weight, stream);
}

}  // namespace ortops::cuda::few_rows
