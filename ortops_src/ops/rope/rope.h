// QKNormRoPE: the norm and the rotation of each head of q and k, between a fused QKV GEMM and Attention.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

// Of the heads of q, or of k. Each is [head_size] of weight_dtype, or null.
struct HeadNorm {
  const void* weight;
  const void* bias;
};

// What a column is rotated with: y = x * cos[entry] + sign * x[partner] * sin[entry].
struct Rotation {
  int partner, entry;
  float sign;
};

// Pointers to what does not apply are null. tokens * all_heads fits an int.
struct RopeParams {
  const void* x;          // [rows, all_heads, head_size] of dtype
  void* y;                // as x
  const void *cos, *sin;  // [table_rows, table_cols] of table_dtype, which repeat over the tokens
  HeadNorm q, k;
  const int32_t* places;  // [tokens]: each token's row, or -1. Without it, token i has row i.
  int64_t rows;
  int tokens, table_rows, table_cols;
  int heads, kv_heads, all_heads;  // those after q's and k's are copied
  int head_size, rotary_dim;       // rotary_dim is 0 without tables
  DType dtype, table_dtype, weight_dtype;
  float eps;
  bool interleaved, subtract_mean, zero_centered;

  ORTOPS_ANY_DEVICE HeadNorm norm_of(int head) const {
    return head < heads ? q : head < heads + kv_heads ? k : HeadNorm{};
  }

  ORTOPS_ANY_DEVICE bool rotates(int head, int col) const {
    return head < heads + kv_heads && col < rotary_dim;
  }

  ORTOPS_ANY_DEVICE Rotation rotation_of(int col) const {
    const int half = rotary_dim / 2, distance = interleaved ? 1 : half;
    const bool is_first = interleaved ? col % 2 == 0 : col < half;
    const int pair = interleaved ? col / 2 : is_first ? col : col - half;
    return {is_first ? col + distance : col - distance, table_cols == half ? pair : col,
            is_first ? -1.0f : 1.0f};
  }
};

// Of the heads of q, or of k. Each is [head_size], or null.
struct HeadNormGradients {
  float *weight, *bias;
};

// y is dx here, and only the norms read x. There are no places, and no biases, which no gradient depends on.
struct RopeGradParams : RopeParams {
  const void* dy;  // as y
  HeadNormGradients dq, dk;
};

void rope_grad_cpu(const RopeGradParams& params, Context& context);
void rope_grad_cuda(const RopeGradParams& params, Context& context);
void rope_cpu(const RopeParams& params, Context& context);
void rope_cuda(const RopeParams& params, Context& context);

}  // namespace ortops
