// Softmax over the last axis, with a scale, a mask and a causal limit, and its gradient.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

// Where a row of x finds its row of the mask. A run is a stretch of adjacent axes that the mask has in full.
struct MaskRuns {
  static constexpr int kMost = 4;
  struct Run {
    int64_t rows_per_step, size, stride;
  } runs[kMost];
  int count;

  ORTOPS_ANY_DEVICE int64_t offset_of(uint64_t row) const {
    int64_t offset = 0;
    for (int i = 0; i < kMost; ++i) {
      if (i < count) offset += row / runs[i].rows_per_step % runs[i].size * runs[i].stride;
    }
    return offset;
  }
};

// What the forward and the backward pass share.
struct SoftmaxRows {
  int64_t rows;
  int cols;
  DType dtype;
  float scale;

  bool causal;
  int64_t queries;  // the size of the axis before the last
  int64_t row_offset;

  // The columns that `causal` leaves to a row are the first so many.
  ORTOPS_ANY_DEVICE int causal_cols(uint64_t row) const {
    if (!causal) return cols;
    const int64_t count = static_cast<int64_t>(row % queries) + row_offset + 1;
    return count < 0 ? 0 : count > cols ? cols : static_cast<int>(count);
  }
};

struct SoftmaxParams : SoftmaxRows {
  const void* x;        // [rows, cols] of dtype
  void* y;              // as x
  const uint8_t* mask;  // or null
  MaskRuns mask_runs;
  bool mask_has_cols;  // else one value holds for a whole row
  int rows_ahead = 0;  // the CUDA kernel's prefetch distance, which its launcher sets
};

// dx = scale * y * (dy - sum(y * dy)). It needs no mask, as y is 0 there.
struct SoftmaxGradParams : SoftmaxRows {
  const void *y, *dy;  // [rows, cols] of dtype
  void* dx;
};

void softmax_cpu(const SoftmaxParams& params, Context& context);
void softmax_cuda(const SoftmaxParams& params, Context& context);
void softmax_grad_cpu(const SoftmaxGradParams& params, Context& context);
void softmax_grad_cuda(const SoftmaxGradParams& params, Context& context);

}  // namespace ortops
