#include "ops/weight_only/weight_inputs.h"

#include <bit>

namespace ortops {
namespace {

void check_kind(const Call& call, const WeightInputs& names) {
  const DType dtype = call.input(names.codes).dtype;
  const int64_t group_size = call.attribute<int64_t>("group_size");
  const bool is_packed = dtype == DType::kInt32, is_fp4 = call.attribute<bool>("fp4");
  call.require(is_packed || dtype == DType::kInt8 || dtype == DType::kFloat8E4M3, "group_size is ",
               group_size, ", expected 0 for weights in ", dtype);
  call.require(is_packed || !is_fp4, "fp4 is for 4-bit codes in int32, and ", names.codes, " is ", dtype);
  const auto require_groups = [&](bool is_known, const char* expected) {
    call.require(is_known, "group_size is ", group_size, ", expected ", expected);
  };
  if (is_fp4) {
    require_groups(group_size == 32, "32 for fp4 codes");
  } else if (is_packed) {
    require_groups(group_size == 32 || group_size == 64 || group_size == 128, "32, 64 or 128 for int4 codes");
  } else {
    require_groups(group_size == 0 || group_size == 128, "128, or 0 for one group a row, for 8-bit codes");
  }
  call.require((is_packed && !is_fp4) || !call.input(names.zero_point), names.zero_point,
               " is only for int4 codes: leave it out");

  const Tensor& scale = call.input(names.scale);
  call.require(bool(scale), "the input ", names.scale, " is missing");
  const DType expected = is_packed ? call.input("x").dtype : DType::kFloat32;
  if (scale.dtype != expected) {
    throw TypeError(concat(call.op_name(), ": ", names.scale, " has dtype ", scale.dtype, ", expected ",
                           expected, is_packed ? " (as x) for 4-bit codes" : " for 8-bit codes"));
  }
}

}  // namespace

void check_quantized_weight(const Call& call, const WeightInputs& names, const Shape& rows, int64_t cols) {
  check_kind(call, names);
  call.require(rows.numel() <= kMaxWeightRows && cols <= kMaxWeightCols, names.codes, " has ", rows.numel(),
               " rows of ", cols, " columns, expected at most ", kMaxWeightRows, " rows of ", kMaxWeightCols);
  call.require_rank_at_least(names.codes, 2);
  const QuantizedWeight weight = quantized_weight_of(call, names, cols);
  Shape codes = rows, of_groups = rows.with_last(weight.groups());
  codes.push_back(weight.has_4_bits() ? weight.row_bytes() / 4 : cols);
  of_groups.push_back(rows.back());
  call.require_shape(names.codes, codes,
                     weight.has_4_bits() ? "4 words for each 32 columns of a row" : "a code for each column");
  for (const std::string& name : {names.scale, names.zero_point})
    call.require_shape(name, of_groups, "the weight's groups of columns, and then its rows");
}

QuantizedWeight quantized_weight_of(const Call& call, const WeightInputs& names, int64_t cols) {
  const Tensor& codes = call.input(names.codes);
  const uint64_t group_size = call.attribute<int64_t>("group_size");
  return {
      .codes = codes.data,
      .scale = call.input(names.scale).data,
      .zero_point = static_cast<const int8_t*>(call.input(names.zero_point).data),
      .kind = codes.dtype == DType::kInt8         ? Codes::kInt8
              : codes.dtype == DType::kFloat8E4M3 ? Codes::kFp8
              : call.attribute<bool>("fp4")       ? Codes::kFp4
                                                  : Codes::kInt4,
      .rows = int(codes.shape[codes.shape.size() - 2]),
      .cols = int(cols),
      .group_shift = group_size ? std::countr_zero(group_size) : kWholeRow,
  };
}

}  // namespace ortops
