// The GEMM in tiles with a quantised weight, for a dense layer or for experts.
#pragma once

#include "core/context.h"
#include "ops/activation/gate.h"
#include "ops/weight_only/quantized_weight.h"

namespace ortops::cuda::weight_only {

// Pointers to what does not apply are null.
struct TiledGemm {
  const void* x;  // [rows, weight.cols]
  QuantizedWeight weight;
  const void* bias;          // [experts, weight.rows]
  const void* residual;      // as y
  void* y;                   // [rows, y_cols()]
  const int32_t* row_count;  // of a dense layer
  const int32_t* starts;     // [experts + 1]: each expert's first row. x then has a tile's rows to spare
  int experts, rows;
  int most_rows;  // of one expert
  DType dtype;
  bool gated;
  Gate gate;          // without a gate, only its activation counts
  bool starts_early;  // the weight and `starts` may be read before the kernel's turn

  ORTOPS_ANY_DEVICE int y_cols() const { return weight.rows >> gated; }

  // A tile has two halves of `height` weight rows: adjacent ones, or the gate's and the up rows.
  // These give a half's first column of y, and its first row among the expert's.
  ORTOPS_ANY_DEVICE int col_of(int height, int across, int half) const {
    return (gated ? across : 2 * across + half) * height;
  }
  ORTOPS_ANY_DEVICE int weight_row_of(int height, int across, int half) const {
    return col_of(height, across, half) + (gated ? half * y_cols() : 0);
  }
};

// Gives false, with nothing launched, for operands that the tensor cores cannot take.
bool try_tiles(const TiledGemm& gemm, Context& context);

// For all other calls: the weight [experts, rows, cols] in scratch memory.
void* dequantized(const QuantizedWeight& weight, int experts, DType dtype, Context& context);

}  // namespace ortops::cuda::weight_only
