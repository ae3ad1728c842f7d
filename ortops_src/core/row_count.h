// Packed tokens leave a tensor's last rows unused. An op that works row by row can take the count of the
// others from the device, so that its shapes, and so a CUDA graph, do not depend on it.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

inline Argument row_count_input() { return {"row_count", one_of({DType::kInt32}), kOptional}; }

inline void check_row_count(const Call& call) {
  const Tensor& count = call.input("row_count");
  call.require(!count || count.shape.numel() == 1, "row_count has shape ", count.shape,
               ", expected one value");
}

inline const int32_t* row_count_of(const Call& call) {
  return static_cast<const int32_t*>(call.input("row_count").data);
}

// For CUDA kernels, which clamp the count.
ORTOPS_ANY_DEVICE int64_t rows_in_use(const int32_t* count, int64_t rows) {
  if (!count) return rows;
  const int64_t given = *count;
  return given < 0 ? 0 : given < rows ? given : rows;
}

inline int64_t checked_rows_in_use(const int32_t* count, int64_t rows) {
  if (count) require_value(*count >= 0 && *count <= rows, "row_count is ", *count, ", expected 0 to ", rows);
  return rows_in_use(count, rows);
}

// For CPU kernels, where that costs little. `data` may be null.
inline void zero_unused_rows(void* data, DType dtype, int64_t in_use, int64_t rows, int64_t cols) {
  const int64_t row_bytes = cols * float_bytes(dtype);
  if (data) std::fill_n(static_cast<char*>(data) + in_use * row_bytes, (rows - in_use) * row_bytes, 0);
}

}  // namespace ortops
