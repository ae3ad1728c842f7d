// A whole weight in floats, for the calls that no kernel unpacks in registers.
#include "core/cuda/widening.cuh"
#include "ops/weight_only/tiled_gemm.h"

namespace ortops::cuda::weight_only {
namespace {

constexpr int kThreads = 256;

struct Work : QuantizedWeight {
  void* to;
  int64_t count;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Work p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.count) return;
  const int row = index / p.cols, col = index - int64_t{row} * p.cols;
  const int64_t group = (int64_t{row / p.rows} * p.groups() + (col >> p.group_shift)) * p.rows + row % p.rows;
  float value;
  if (p.has_4_bits()) {
    const uint32_t* words = static_cast<const uint32_t*>(p.codes) + int64_t{row} * (p.row_bytes() / 4);
    const int code = words[word_of_column(col)] >> shift_of_column(col) & 15;
    value = p.kind == Codes::kFp4
                ? __half2float(__ushort_as_half((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f
                : code - (p.zero_point ? p.zero_point[group] & kZeroPointMask : kMiddleZeroPoint);
    value *= float(static_cast<const T*>(p.scale)[group]);
  } else {
    value = p.kind == Codes::kInt8 ? static_cast<const int8_t*>(p.codes)[index]
                                   : float(static_cast<const __nv_fp8_e4m3*>(p.codes)[index]);
    value *= static_cast<const float*>(p.scale)[group];
  }
  static_cast<T*>(p.to)[index] = T(value);
}

}  // namespace

void* dequantized(const QuantizedWeight& weight, int experts, DType dtype, Context& context) {
  const int64_t count = int64_t{experts} * weight.rows * weight.cols;
  if (count == 0) return nullptr;
  const Work work{weight, context.scratch(count * float_bytes(dtype)), count};
  dispatch_float(dtype, [&]<typename T>() {
    launch(dequantize_kernel<T>, ceil_div(count, kThreads), kThreads, stream_of(context), work);
  });
  return work.to;
}

}  // namespace ortops::cuda::weight_only
