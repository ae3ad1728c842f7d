// What the CPU kernels of the norms share.
#pragma once

#include <vector>

#include "core/cpu_numeric.h"

namespace ortops::cpu {

// A norm with its weight and bias in fp32. Either may be null.
class RowNorm {
 public:
  RowNorm(const void* weight, const void* bias, DType dtype, int cols, bool zero_centered)
      : weight_(cols, 1), bias_(cols) {
    if (weight) load_floats(weight, dtype, 0, cols, weight_.data());
    if (bias) load_floats(bias, dtype, 0, cols, bias_.data());
    if (weight && zero_centered) {
      for (float& value : weight_) value += 1;
    }
  }

  // In place.
  void apply(std::span<float> row, bool subtract_mean, float eps) const {
    const float mean = subtract_mean ? sum_of(row) / row.size() : 0;
    const double squares = sum_of(row, [&](float value) { return (value - mean) * (value - mean); });
    const float inverse_std = 1 / std::sqrt(squares / row.size() + eps);
    for (size_t i = 0; i < row.size(); ++i) row[i] = (row[i] - mean) * inverse_std * weight_[i] + bias_[i];
  }

 private:
  std::vector<float> weight_, bias_;
};

}  // namespace ortops::cpu
