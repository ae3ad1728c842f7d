#include "ops/weight_only/cpu.h"

#include <array>

#include "core/cpu_numeric.h"

namespace ortops {
namespace {

constexpr float kFp4Values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// A T's bits, which unlike T can stand in an array that is filled later.
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, float>;

// Where a row's first scale and zero point are. The row is counted over all experts.
int64_t first_group_of(const QuantizedWeight& weight, int64_t row) {
  return row / weight.rows * weight.groups() * weight.rows + row % weight.rows;
}

// The weight that each code stands for in a group.
template <typename T>
std::array<Bits<T>, 16> levels_of(const QuantizedWeight& weight, int64_t place) {
  const float scale = static_cast<const T*>(weight.scale)[place];
  const int zero_point = weight.zero_point ? weight.zero_point[place] & kZeroPointMask : kMiddleZeroPoint;
  std::array<Bits<T>, 16> levels;
  for (int code = 0; code < 16; ++code) {
    const float steps = weight.kind == Codes::kFp4 ? kFp4Values[code] : code - zero_point;
    levels[code] = std::bit_cast<Bits<T>>(T(steps * scale));
  }
  return levels;
}

template <typename T>
void dequantize_4_bits(const QuantizedWeight& weight, int64_t row, void* to) {
  const uint32_t* words = static_cast<const uint32_t*>(weight.codes) + row * (weight.row_bytes() / 4);
  Bits<T>* values = static_cast<Bits<T>*>(to);
  int64_t place = first_group_of(weight, row);
  for (int col = 0; col < weight.cols; place += weight.rows) {
    const auto levels = levels_of<T>(weight, place);
    const auto value_of = [&](int i) { return levels[words[word_of_column(i)] >> shift_of_column(i) & 15]; };
    const int end = std::min(col + (1 << weight.group_shift), weight.cols);
    for (; col + kPackCodes <= end; col += kPackCodes, words += 4) {
#pragma GCC unroll 32  // so that the places are constants
      for (int i = 0; i < kPackCodes; ++i) values[col + i] = value_of(i);
    }
    for (int i = 0; col < end; ++i) values[col++] = value_of(i);
  }
}

template <typename T>
void dequantize_8_bits(const QuantizedWeight& weight, int64_t row, T* values) {
  const int8_t* codes = static_cast<const int8_t*>(weight.codes) + row * weight.cols;
  int64_t place = first_group_of(weight, row);
  const bool is_int8 = weight.kind == Codes::kInt8;
  for (int col = 0; col < weight.cols; place += weight.rows) {
    const float scale = static_cast<const float*>(weight.scale)[place];
    const int end = col + std::min(1 << weight.group_shift, weight.cols - col);
    for (; col < end; ++col)
      values[col] = T((is_int8 ? codes[col] : cpu::from_float8_e4m3(codes[col])) * scale);
  }
}

// x[..., order]
const void* reordered(const MatmulParams& p, const int32_t* order, Context& context) {
  for (int64_t col = 0; col < p.k; ++col)
    require_value(order[col] >= 0 && order[col] < p.k, "order holds ", order[col], ", expected 0 to ",
                  p.k - 1);
  void* copy = context.scratch(p.m * p.k * float_bytes(p.dtype));
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    context.parallel_for(p.m, p.k, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(p.a) + row * p.k;
        std::transform(order, order + p.k, static_cast<T*>(copy) + row * p.k,
                       [&](int col) { return x[col]; });
      }
    });
  });
  return copy;
}

}  // namespace

void dequantize_cpu(const QuantizedWeight& weight, int64_t first, int64_t count, void* to, DType dtype,
                    Context& context) {
  cpu::dispatch_float(dtype, [&]<typename T>() {
    context.parallel_for(count, weight.cols, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        T* values = static_cast<T*>(to) + row * weight.cols;
        weight.has_4_bits() ? dequantize_4_bits<T>(weight, first + row, values)
                            : dequantize_8_bits(weight, first + row, values);
      }
    });
  });
}

void weight_only_linear_cpu(const WeightOnlyParams& params, Context& context) {
  FusedLinearParams p = params.linear;
  MatmulParams& gemm = p.matmul;
  if (params.order) gemm.a = reordered(gemm, params.order, context);
  if (p.norm) p.norm->x = gemm.a;
  void* weight = context.scratch(gemm.n * gemm.k * float_bytes(gemm.dtype));
  dequantize_cpu(params.weight, 0, gemm.n, weight, gemm.dtype, context);
  gemm.b = weight;
  matmul_cpu(p.after_norm(norm_cpu, context), context);
}

}  // namespace ortops
