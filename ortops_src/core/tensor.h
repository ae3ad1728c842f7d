// A view of a dense, row-major tensor that somebody else owns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <numeric>
#include <ostream>
#include <vector>

namespace ortops {

// Numbered as in ONNX. Other numbers can arrive, and are refused by name.
enum class DType : int {
  kNone = 0,
  kFloat32 = 1,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBFloat16 = 16,
  kFloat8E4M3 = 17
};

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  static const char* const kNames[] = {"none",           "float32",       "uint8",           "int8",
                                       "uint16",         "int16",         "int32",           "int64",
                                       "string",         "bool",          "float16",         "float64",
                                       "uint32",         "uint64",        "complex64",       "complex128",
                                       "bfloat16",       "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
                                       "float8_e5m2fnuz"};
  const auto number = static_cast<size_t>(dtype);
  return number < std::size(kNames) ? out << kNames[number] : out << "ONNX type " << number;
}

inline int64_t float_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr int64_t kMaxCols = 1 << 30;  // a row kernel's columns are indexed with int

struct Shape : std::vector<int64_t> {
  using std::vector<int64_t>::vector;

  int64_t numel() const { return std::accumulate(begin(), end(), int64_t{1}, std::multiplies<>()); }

  // All axes but the last `count`.
  Shape without_last(size_t count = 1) const { return Shape(begin(), end() - count); }

  Shape with_last(int64_t size) const {
    Shape shape = *this;
    shape.back() = size;
    return shape;
  }

  bool broadcasts_to(const Shape& target) const {
    const auto fits = [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; };
    return size() <= target.size() && std::equal(rbegin(), rend(), target.rbegin(), fits);
  }

  // In elements, as a tensor of `rank` axes. An axis that broadcasts has the stride 0.
  std::vector<int64_t> broadcast_strides(size_t rank) const {
    std::vector<int64_t> strides(rank, 0);
    int64_t stride = 1;
    for (size_t back = 1; back <= size(); stride *= (*this)[size() - back++]) {
      if ((*this)[size() - back] != 1) strides[rank - back] = stride;
    }
    return strides;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

struct Tensor {
  void* data = nullptr;  // null if the tensor is omitted, and perhaps if it is empty
  DType dtype = DType::kNone;
  Shape shape;
  bool is_constant = false;  // no work on any stream writes it, so a kernel may read it before its turn

  float* floats() const { return static_cast<float*>(data); }

  // False for an optional argument that was omitted.
  explicit operator bool() const { return dtype != DType::kNone; }
};

}  // namespace ortops
