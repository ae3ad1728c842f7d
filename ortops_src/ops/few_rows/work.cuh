// A GEMM of few rows, and how blocks and warps share it.
//
// A block takes the weight in passes of two halves, each of `half_rows` rows: adjacent ones, or the gate's
// and the up rows. It takes a pass in steps along k. A warp has eight rows of each half, and one or two of
// the step's panels.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "core/cuda/eight_bit.cuh"
#include "core/cuda/fragment.cuh"
#include "core/cuda/shared_memory.cuh"
#include "ops/activation/functions.h"
#include "ops/weight_only/unpacking.cuh"

namespace ortops::cuda::few_rows {

constexpr int kWarps = 8;                                     // that multiply
constexpr int kLineBytes = 128, kLinePairs = kLineBytes / 2;  // one row of a panel
constexpr int kNormPacks = 3;                                 // of a held x, that a thread keeps in registers

// Of the warps that have one row of a held x.
inline int team_size(int rows) { return kWarps / rows; }

// What a weight's group scales multiply.
enum class Scaling { kNone, kOfWeights, kOfSums };

// x's rows count in groups of eight. With one group it may be held whole, for the life of the block.
// Otherwise each step brings its panels of x.
template <typename Element, typename Narrow, int kGroupCount, bool kHolds, Scaling kWhere = Scaling::kNone>
struct Form {
  using T = Element;  // of y
  using Q = Narrow;   // of the operands: T, or 8 bits
  static constexpr int kGroups = kGroupCount;
  static constexpr bool kHoldsX = kHolds;
  static constexpr Scaling kScaling = kWhere;
  static constexpr bool kUnpacks = kWhere != Scaling::kNone;
  static constexpr int kDepth = kHolds ? 2 : 1;  // a warp's panels in a step
};

struct Work {
  const void *x, *weight, *bias, *residual;
  void* y;
  DType dtype, operand_dtype;
  int rows, y_cols;
  int x_pairs, weight_pairs;  // of bytes, in a row of each
  Activation activation;
  bool gated;
  bool starts_early;  // all weights are constant

  const float *weight_scale, *row_scale, *static_scale;  // as in QuantLinear
  bool quantises;                                        // x comes as T, for operands of 8 bits

  QuantizedWeight in_groups;  // or without codes
  weight_only::Format format;
  int x_panels = 1;  // that go with one of the weight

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
  int shares_offset, statistics_offset;
};

// Of a held x.
struct RowStatistics {
  alignas(16) float sums[3][kWarps];  // of the norm's two reductions, and the largest magnitudes
  float row_scales[8];                // of an x that is quantised here
};

// A place in a block's steps, over all of its passes.
struct Cursor {
  int pass = blockIdx.x, step = 0, stage = 0;
  unsigned lap = 0;

  __device__ __forceinline__ void advance(const Work& p) {
    if (++step == p.steps) step = 0, pass += gridDim.x;
    if (++stage == p.stages) stage = 0, ++lap;
  }
};

__device__ __forceinline__ int steps_of_block(const Work& p) {
  return (p.passes - blockIdx.x + gridDim.x - 1) / gridDim.x * p.steps;
}

// Where a line has its 16-byte pack: they are swizzled by `turn`, for the banks.
__device__ __forceinline__ unsigned pack_offset(unsigned line, unsigned pack, unsigned turn) {
  return line * kLineBytes + (pack ^ turn % 8) * 16;
}

constexpr int kInputBarrier = 1, kOutputBarrier = 2, kFirstFreeBarrier = 3;

__device__ __forceinline__ void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

}  // namespace ortops::cuda::few_rows
