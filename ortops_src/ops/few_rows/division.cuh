// Divides a GEMM of few rows among blocks and warps, and lays out their shared memory.
#pragma once

#include "ops/few_rows/work.cuh"

namespace ortops::cuda::few_rows {

// With more rows, the 8-bit GEMMs are faster in tiles. Hopper's mma.sync must convert fp8 to 16 bits.
template <typename Q>
constexpr int kMostRows = sizeof(Q) == 2              ? 64
                          : std::is_same_v<Q, int8_t> ? 32
                                                      : 16;

constexpr int kMostGenericRows = 32;  // or x would leave the weight too little of the ring

constexpr int kMostHeldBytes = 32 << 10;  // of an x without a norm

// Gives the blocks. All take the same number of passes, or nearly.
template <typename Form>
int divide_in_passes(Work& work, int most_warps, int most_half_rows) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const int pairs = work.gated ? work.y_cols : ceil_div(work.y_cols, 2);
  const int passes_each = ceil_div(pairs, multiprocessors * most_half_rows);
  work.half_rows = std::max<int>(ceil_div(pairs, multiprocessors * passes_each), 8);
  work.pass_cols = work.gated ? work.half_rows : 2 * work.half_rows;
  work.passes = ceil_div(pairs, work.half_rows);
  work.row_warps = ceil_div(work.half_rows, 8);
  const int shares = ceil_div(work.weight_pairs, Form::kDepth * kLinePairs);  // of a warp and a step
  work.steps = ceil_div(shares, most_warps / work.row_warps);
  work.k_warps = ceil_div(shares, work.steps);
  work.step_panels = work.k_warps * Form::kDepth;
  if (Form::kHoldsX) work.team = team_size(work.rows);
  return ceil_div(work.passes, passes_each);
}

template <typename Form>
int divide(Work& work, int most_warps = kWarps) {
  // Each pass reads x again, unless it is held. Then few rows are best, if k has a share for every warp.
  int best = !Form::kHoldsX ? 32 : work.weight_pairs < kWarps * Form::kDepth * kLinePairs ? 16 : 8;
  // Unpacking takes time, so no warp should idle. A pass's end takes about half as long as a step.
  for (int half_rows = 8, least = INT_MAX; Form::kUnpacks && half_rows <= 8 * most_warps; half_rows *= 2) {
    const int blocks = divide_in_passes<Form>(work, most_warps, half_rows);
    const int cost = ceil_div(work.passes, blocks) * (2 * work.steps + 1);
    if (cost < least) least = cost, best = half_rows;
  }
  return divide_in_passes<Form>(work, most_warps, best);
}

// Gives the bytes of shared memory, which exceed `room` only if two stages do.
template <typename Form>
int lay_out(Work& work, int blocks, int room, int most_stages) {
  const int weight_bytes = work.step_panels * 2 * work.half_rows * kLineBytes;
  const int x_bytes = Form::kHoldsX ? 0 : work.step_panels * 8 * Form::kGroups * kLineBytes;
  work.copied_bytes = weight_bytes + x_bytes;
  work.stage_bytes = ceil_div(weight_bytes, 1024) * 1024 + x_bytes;
  const int held = Form::kHoldsX ? work.steps * work.step_panels * work.x_panels * work.rows * kLineBytes : 0;
  const int shares = (work.k_warps - 1) * work.row_warps * Form::kGroups * 32 * sizeof(float4);
  const int steps_each = ceil_div(work.passes, blocks) * work.steps;
  work.stages = std::min({std::max((room - held - shares) / work.stage_bytes, 2), most_stages, steps_each});
  const int ring = work.stages * work.stage_bytes;
  work.x_offset = Form::kHoldsX ? ring : work.stage_bytes - x_bytes;
  work.shares_offset = ring + held;
  work.statistics_offset = work.shares_offset + shares;
  return work.statistics_offset + sizeof(RowStatistics);
}

// Calls body.template operator()<Form>() with the form that suits the work, which has up to kRowLimit rows.
template <int kRowLimit, typename Body>
void dispatch_form(const Work& work, Body body) {
  const auto with_types = [&]<typename T, typename Q>() {
    constexpr int kMostGroups = std::min(kRowLimit, kMostRows<Q>) / 8;
    const int rows = work.rows;
    if (work.normalises || work.quantises || (rows <= 8 && 2 * rows * work.x_pairs <= kMostHeldBytes))
      return body.template operator()<Form<T, Q, 1, true>>();
    if (rows <= 8) return body.template operator()<Form<T, Q, 1, false>>();
    if (rows <= 16) return body.template operator()<Form<T, Q, 2, false>>();
    if (rows <= 32) return body.template operator()<Form<T, Q, std::min(4, kMostGroups), false>>();
    body.template operator()<Form<T, Q, kMostGroups, false>>();
  };
  const auto with_result = [&]<typename T>() {
    if (work.in_groups.codes && work.format == weight_only::Format::kInt4ByChunk && work.rows <= 2)
      return body.template operator()<Form<T, T, 1, true, Scaling::kOfSums>>();
    if (work.in_groups.codes) return body.template operator()<Form<T, T, 1, true, Scaling::kOfWeights>>();
    if (work.operand_dtype == DType::kInt8) return with_types.template operator()<T, int8_t>();
    if (work.operand_dtype == DType::kFloat8E4M3) return with_types.template operator()<T, __nv_fp8_e4m3>();
    with_types.template operator()<T, T>();
  };
  work.dtype == DType::kFloat16 ? with_result.template operator()<__half>()
                                : with_result.template operator()<__nv_bfloat16>();
}

// `work` has the GEMM, and not yet its division.
void launch_sm80(const Work& work, cudaStream_t stream);
void launch_sm90(const Work& work, cudaStream_t stream);

}  // namespace ortops::cuda::few_rows
