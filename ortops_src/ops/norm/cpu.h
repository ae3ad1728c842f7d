// What the CPU kernels of the norms share.
#pragma once

#include <vector>

#include "core/cpu_numeric.h"

namespace ortops::cpu {

// Rows add up to a weight's gradient in a fixed number of parts, so that it does not depend on the threads.
constexpr int64_t kMostParts = 16;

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

  // Turns the gradient of a row's result into that of x, and adds to those of the weight and the bias.
  // Overwrites x.
  void differentiate(std::span<float> x, std::span<float> gradient, bool subtract_mean, float eps,
                     double* dweight, double* dbias) const {
    const float mean = subtract_mean ? sum_of(x) / x.size() : 0;
    for (float& value : x) value -= mean;
    const float inverse_std = 1 / std::sqrt(dot(x, x) / x.size() + eps);
    for (size_t i = 0; i < x.size(); ++i) {
      x[i] *= inverse_std;
      dweight[i] += gradient[i] * x[i], dbias[i] += gradient[i];
      gradient[i] *= weight_[i];
    }
    const float shared = subtract_mean ? sum_of(gradient) / x.size() : 0,
                along_x = dot(gradient, x) / x.size();
    for (size_t i = 0; i < x.size(); ++i) gradient[i] = (gradient[i] - shared - x[i] * along_x) * inverse_std;
  }

 private:
  std::vector<float> weight_, bias_;
};

// Adds up [parts, cols], unless `to` is null.
inline void store_total(std::span<const double> parts, int cols, void* to, DType dtype) {
  if (!to) return;
  std::vector<double> total(cols);
  for (size_t i = 0; i < parts.size(); ++i) total[i % cols] += parts[i];
  store_floats(std::vector<float>(total.begin(), total.end()).data(), cols, to, dtype, 0);
}

}  // namespace ortops::cpu
