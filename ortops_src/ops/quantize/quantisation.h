// Rounding rows to 8 bits: what every op with such a result shares.
#pragma once

#include <span>

#include "core/math.h"
#include "core/op.h"

namespace ortops {

// A dynamic scale treats a row's largest magnitude as at least this, so that a zero row has a scale.
constexpr float kSmallestRowMax = 1e-6f;

ORTOPS_ANY_DEVICE float largest_quantised(DType dtype) { return dtype == DType::kInt8 ? 127.0f : 448.0f; }

// Pointers to what does not apply are null.
struct Quantisation {
  void* q;                    // [rows, cols] of dtype
  DType dtype;                // kNone where nothing is quantised
  const float* smoothing;     // [cols], which multiplies each row first
  const float* static_scale;  // [1], a multiplier
  float* row_scale;           // [rows]
  float* row_sum;             // [rows]
};

inline Types eight_bits() { return one_of({DType::kInt8, DType::kFloat8E4M3}); }
inline Argument optional_fp32(const char* name) { return {name, one_of({DType::kFloat32}), kOptional}; }

// ORT takes output types from input types, never from attributes: only this input's dtype is read.
inline Argument target_type_input() { return {"target_type", eight_bits()}; }

void check_static_scale(const Call& call);

// Checks `scale` and `sum_per_token`, and gives the shapes of q, row_scale and row_sum.
OutputShapes check_quantisation(const Call& call, const Shape& q);

// Without the smoothing, which not every op has.
Quantisation quantisation_of(const Call& call);

// For CPU kernels. The first changes `row`.
void quantise_row(const Quantisation& to, int64_t index, std::span<float> row);
void zero_unused_rows(const Quantisation& to, int64_t in_use, int64_t rows, int64_t cols);

}  // namespace ortops
