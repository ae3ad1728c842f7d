// For the ops whose kind of norm is an attribute, and whose vectors are each optional.
#pragma once

#include "core/op.h"

namespace ortops {

inline bool is_layer_norm(const Call& call) {
  const std::string& norm = call.attribute<std::string>("norm");
  call.require(norm == "rms" || norm == "layer", "norm is '", norm, "', expected rms or layer");
  return norm == "layer";
}

// Checks that two optional inputs have one dtype, and gives it. Without either, that of x.
inline DType shared_dtype(const Call& call, const char* first_name, const char* second_name) {
  const Tensor &first = call.input(first_name), &second = call.input(second_name);
  if (first && second && first.dtype != second.dtype) {
    throw TypeError(concat(call.op_name(), ": ", second_name, " has dtype ", second.dtype, ", expected ",
                           first.dtype, " (as ", first_name, ")"));
  }
  return first ? first.dtype : second ? second.dtype : call.input("x").dtype;
}

}  // namespace ortops
