// Quantize: rows to 8 bits, as they are or after one of Linear's activations.
#pragma once

#include "ops/activation/activation.h"
#include "ops/quantize/quantisation.h"

namespace ortops {

struct QuantizeParams {
  const void* x;  // [rows, cols] of dtype, or [rows, 2 * cols] if gated
  int64_t rows;
  int cols;
  DType dtype;
  Activation activation;
  bool gated;
  const int32_t* row_count;  // or null: rows from this one on need no result
  Quantisation quantised;
  int rows_ahead;  // the CUDA kernel's prefetch distance, which its launcher sets
};

void quantize_cpu(const QuantizeParams& params, Context& context);
void quantize_cuda(const QuantizeParams& params, Context& context);

}  // namespace ortops
