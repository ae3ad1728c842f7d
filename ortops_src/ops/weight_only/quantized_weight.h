// A weight that is stored as codes, with a scale for each group of a row's columns.
#pragma once

#include "core/math.h"
#include "core/tensor.h"

namespace ortops {

enum class Codes { kInt4, kFp4, kInt8, kFp8 };

constexpr int kPackCodes = 32;       // of 4 bits, in 16 bytes
constexpr int kMiddleZeroPoint = 8;  // of int4 codes without their own
constexpr int kZeroPointMask = 31;
constexpr int kWholeRow = 30;  // as a group_shift

// Where a row of 4-bit codes has a column. It is the order in which a quad of lanes feeds an MMA.
ORTOPS_ANY_DEVICE int word_of_column(int col) { return col / kPackCodes * 4 + col / 2 % 4; }
ORTOPS_ANY_DEVICE int shift_of_column(int col) { return col / 8 % 4 * 4 + col % 2 * 16; }

// A weight is (code - zero point) * scale, rounded to x's dtype. A dense layer is one expert.
struct QuantizedWeight {
  const void* codes;         // [experts, rows, row_bytes()]
  const void* scale;         // [experts, groups(), rows], of x's dtype for 4 bits, and of fp32 for 8
  const int8_t* zero_point;  // as scale, or null
  Codes kind;
  int rows, cols;
  int group_shift;  // log2 of a group's columns

  ORTOPS_ANY_DEVICE bool has_4_bits() const { return kind == Codes::kInt4 || kind == Codes::kFp4; }
  ORTOPS_ANY_DEVICE int row_bytes() const {
    return has_4_bits() ? (cols + kPackCodes - 1) / kPackCodes * 16 : cols;
  }
  ORTOPS_ANY_DEVICE int groups() const {
    return group_shift == kWholeRow ? 1 : ((cols - 1) >> group_shift) + 1;
  }
};

}  // namespace ortops
