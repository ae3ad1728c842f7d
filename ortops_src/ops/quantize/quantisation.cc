#include "ops/quantize/quantisation.h"

#include "core/cpu_numeric.h"

namespace ortops {

void check_static_scale(const Call& call) {
  const Tensor& scale = call.input("scale");
  call.require(!scale || scale.shape.numel() == 1, "scale has shape ", scale.shape, ", expected one value");
}

OutputShapes check_quantisation(const Call& call, const Shape& q) {
  check_static_scale(call);
  const bool is_static = bool(call.input("scale")), sums = call.attribute<bool>("sum_per_token");
  call.require(!(is_static && sums), "sum_per_token needs dynamic scaling: leave out scale");
  return {q, shape_if(!is_static, q.with_last(1)), shape_if(sums, q.with_last(1))};
}

Quantisation quantisation_of(const Call& call) {
  return {.q = call.output("q").data,
          .dtype = call.input("target_type").dtype,
          .smoothing = nullptr,
          .static_scale = call.input("scale").floats(),
          .row_scale = call.output("row_scale").floats(),
          .row_sum = call.output("row_sum").floats()};
}

void quantise_row(const Quantisation& to, int64_t index, std::span<float> row) {
  if (to.smoothing) std::transform(row.begin(), row.end(), to.smoothing, row.begin(), std::multiplies<>());
  float largest = kSmallestRowMax;
  for (float value : row) {
    if (std::isnan(value) || std::fabs(value) > largest) largest = std::fabs(value);
  }
  if (to.row_scale) to.row_scale[index] = largest / largest_quantised(to.dtype);
  if (to.row_sum) to.row_sum[index] = cpu::sum_of(row);

  const float multiplier = to.static_scale ? *to.static_scale : largest_quantised(to.dtype) / largest;
  uint8_t* q = static_cast<uint8_t*>(to.q) + index * row.size();
  for (float value : row) {
    *q++ =
        to.dtype == DType::kInt8 ? cpu::to_int8(value * multiplier) : cpu::to_float8_e4m3(value * multiplier);
  }
}

void zero_unused_rows(const Quantisation& to, int64_t in_use, int64_t rows, int64_t cols) {
  if (to.q) std::fill_n(static_cast<char*>(to.q) + in_use * cols, (rows - in_use) * cols, 0);
  for (float* per_row : {to.row_scale, to.row_sum}) {
    if (per_row) std::fill(per_row + in_use, per_row + rows, 0.0f);
  }
}

}  // namespace ortops
