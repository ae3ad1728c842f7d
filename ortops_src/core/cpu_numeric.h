// Number formats and dtype dispatch for the CPU kernels, which compute in fp32.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/error.h"
#include "core/math.h"
#include "core/tensor.h"

namespace ortops::cpu {

// The bits of the nearest value (ties to even) in a small float format, for a finite magnitude.
// The caller deals with results past the format's largest value.
template <int kMantissaBits, int kBias>
uint32_t round_magnitude(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));
  // Its last place is the smallest subnormal, so adding it rounds. Unlike nearbyint, that vectorises.
  constexpr float kRounder = kSmallestNormal * (1 << kDropped);
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(magnitude + kRounder) - std::bit_cast<uint32_t>(kRounder);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - kBias) << 23);
  const uint32_t normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return magnitude < kSmallestNormal ? subnormal : normal;
}

struct Float16 {
  uint16_t bits;

  explicit Float16(float value) {
    const uint32_t magnitude =
        std::isnan(value) ? 0x7e00 : std::min(round_magnitude<10, 15>(std::fabs(value)), 0x7c00u);
    bits = (std::bit_cast<uint32_t>(value) >> 16 & 0x8000) | magnitude;
  }

  operator float() const {
    const uint32_t shifted = (bits & 0x7fff) << 13;
    // The factor moves the exponent's bias from 15 to 127, and normalises subnormals.
    const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112f);
    const uint32_t magnitude = (bits & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
    return std::bit_cast<float>(uint32_t{bits} >> 15 << 31 | magnitude);
  }
};

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Both round to nearest even, and saturate. NaN stays NaN in fp8, and becomes 0 in int8.
inline uint8_t to_float8_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  return std::signbit(value) << 7 | round_magnitude<3, 7>(std::min(std::fabs(value), 448.0f));
}

inline float from_float8_e4m3(uint8_t bits) {
  // The factor moves the exponent's bias from 7 to 127, and normalises subnormals.
  const float magnitude = (bits & 0x7f) == 0x7f ? NAN : std::bit_cast<float>((bits & 0x7f) << 20) * 0x1p120f;
  return bits & 0x80 ? -magnitude : magnitude;
}

inline int8_t to_int8(float value) {
  return std::isnan(value) ? 0 : static_cast<int8_t>(std::nearbyint(std::clamp(value, -128.0f, 127.0f)));
}

// Calls body.template operator()<T>() with the C++ type of a float dtype.
template <typename Body>
void dispatch_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat16:
      return body.template operator()<Float16>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    default:
      throw TypeError(concat("no CPU kernel for ", dtype));
  }
}

// to[0, count) = from[offset, offset + count)
inline void load_floats(const void* from, DType dtype, int64_t offset, int64_t count, float* to) {
  dispatch_float(dtype, [&]<typename T>() { std::copy_n(static_cast<const T*>(from) + offset, count, to); });
}

// to[offset, offset + count) = from[0, count), rounded to the dtype
inline void store_floats(const float* from, int64_t count, void* to, DType dtype, int64_t offset) {
  dispatch_float(dtype, [&]<typename T>() {
    std::transform(from, from + count, static_cast<T*>(to) + offset, [](float value) { return T(value); });
  });
}

// In eight interleaved parts, which vectorise; in double, as a part can be long.
template <typename Term>
double sum_of(std::span<const float> row, Term term) {
  double parts[8] = {};
  size_t i = 0;
  for (; i + 8 <= row.size(); i += 8) {
    for (size_t part = 0; part < 8; ++part) parts[part] += term(row[i + part]);
  }
  for (; i < row.size(); ++i) parts[0] += term(row[i]);
  return std::accumulate(parts, parts + 8, 0.0);
}

inline double sum_of(std::span<const float> row) {
  return sum_of(row, [](float value) { return value; });
}

// Over the length of `first`.
inline double dot(std::span<const float> first, std::span<const float> second) {
  return sum_of(first, [&](const float& value) { return value * second[&value - first.data()]; });
}

// Turns scores into their softmax, and returns their log-sum-exp. Scores that are all -inf give zeros.
// `sink` is one more score, whose weight goes nowhere.
inline float softmax_in_place(std::span<float> row, float sink = -INFINITY) {
  float largest = sink;
  for (float score : row) largest = std::max(largest, score);
  const float shift = softmax_shift(largest);
  for (float& score : row) score = exp_nonpositive(score - shift);
  const float sum = sum_of(row) + exp_nonpositive(sink - shift), factor = softmax_factor(sum);
  for (float& weight : row) weight *= factor;
  return shift + std::log(sum);
}

}  // namespace ortops::cpu
