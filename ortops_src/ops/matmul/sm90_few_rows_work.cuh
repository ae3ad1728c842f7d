// A GEMM of few rows, and how blocks and warps share it.
//
// A block takes the weight in passes of two halves, each of `half_rows` rows: adjacent ones, or the gate's
// and the up rows. It takes a pass in steps along k. A warp has eight rows of each half, and one or two of
// the step's panels.
#pragma once

#include "core/cuda/shared_memory.cuh"
#include "core/cuda/sm90_tiles.cuh"
#include "ops/matmul/fused_linear.h"

namespace ortops::cuda::few_rows {

constexpr int kWarps = 8;  // that multiply; one more starts the TMA loads
constexpr int kMostStages = 16;
constexpr int kLineBytes = 2 * kPanelCols;  // one row of a panel

// x's rows count in groups of eight. With one group it may be held whole, for the life of the block.
// Otherwise each step brings its panels of x.
template <typename Element, typename Narrow, int kGroupCount, bool kHolds>
struct Form {
  using T = Element;  // of y
  using Q = Narrow;   // of the operands: T, or 8 bits
  static constexpr int kGroups = kGroupCount;
  static constexpr bool kHoldsX = kHolds;
  static constexpr int kDepth = kHolds ? 2 : 1;  // a warp's panels in a step
};

struct Work {
  TensorMap weights;
  TensorMap inputs;  // unless x is held
  const void *x, *bias, *residual;
  void* y;
  int rows, y_cols;
  int x_pairs, weight_pairs;  // of bytes, in a row of each
  Activation activation;
  bool gated;
  bool starts_early;  // all weights are constant

  const float *weight_scale, *row_scale, *static_scale;  // as in QuantLinear
  bool quantises;                                        // x comes as T, for operands of 8 bits

  const void *norm_weight, *norm_bias;  // or null; the first is the smoothing, unless x is normalised
  bool normalises, norm_is_fp32, subtract_mean, zero_centered;
  float eps;

  int half_rows, pass_cols;  // the latter are y's
  int row_warps, k_warps, step_panels;
  int passes, steps;  // of all blocks, and of a pass
  int stages;
  int team;  // of warps, for each row of a held x

  // Shared memory starts with the stages.
  int stage_bytes, copied_bytes;  // of a step, with its padding and without
  int x_offset;                   // in a stage, unless x is held
  int shares_offset, signals_offset;
};

struct Signals {
  Barrier full[kMostStages], empty[kMostStages];
  alignas(16) float sums[3][kWarps];  // of the norm's two reductions, and the largest magnitudes
  float row_scales[8];                // of an x that is quantised here
};

// A tensor map can count in panels only if they are whole. Otherwise each is a copy of its own.
template <typename Form>
__host__ __device__ __forceinline__ bool copies_by_panel(const Work& p) {
  return sizeof(typename Form::Q) == 1 && p.weight_pairs % kPanelCols != 0;
}

// Where a line has its 16-byte pack: they are swizzled by `turn`, as in Panel.
__device__ __forceinline__ unsigned pack_offset(unsigned line, unsigned pack, unsigned turn) {
  return line * kLineBytes + (pack ^ turn % 8) * 16;
}

// Among the first `warps` of the block.
template <int kBarrier>
__device__ __forceinline__ void sync_warps(int warps) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(32 * warps) : "memory");
}

}  // namespace ortops::cuda::few_rows
