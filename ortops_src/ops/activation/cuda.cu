#include "ops/activation/activation.h"
#include "ops/activation/epilogue.cuh"

namespace ortops {
namespace {

using namespace cuda;

// A pack of dy for each thread.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kEpilogueThreads) activation_grad_kernel(const ActivationParams p) {
  const int64_t in_dy = (int64_t{blockIdx.x} * kEpilogueThreads + threadIdx.x) * kWidth;
  if (in_dy >= p.rows * p.cols) return;
  const int64_t in_x = p.gated ? in_dy + in_dy / p.cols * p.cols : in_dy;
  const T* x = static_cast<const T*>(p.x) + in_x;
  T* dx = static_cast<T*>(p.result) + in_x;
  const Floats dy = to_floats(load<kWidth>(static_cast<const T*>(p.dy) + in_dy));
  Floats values = to_floats(load<kWidth>(x));
  const Floats up = p.gated ? to_floats(load<kWidth>(x + p.cols)) : Floats<kWidth>{};

  Floats<kWidth> slopes;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const Tangent tangent = tangent_of(p.activation, values[i]);
    values[i] = tangent.value, slopes[i] = tangent.slope;
  }
  if (p.gated) {
    store(dx + p.cols, to_pack<T>(values *= dy));
    slopes *= up;
  }
  store(dx, to_pack<T>(slopes *= dy));
}

}  // namespace

void activation_cuda(const ActivationParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    launch_epilogue<T, T>({static_cast<const T*>(p.x), nullptr, static_cast<T*>(p.result), p.rows, p.cols,
                           p.activation, p.gated},
                          stream_of(context));
  });
}

void activation_grad_cuda(const ActivationParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const bool packed = p.cols % kFullPack<T> == 0 && aligned_to_16(p.x, p.dy, p.result);
    launch(packed ? activation_grad_kernel<T, kFullPack<T>> : activation_grad_kernel<T, 1>,
           ceil_div(p.rows * p.cols / (packed ? kFullPack<T> : 1), kEpilogueThreads), kEpilogueThreads,
           stream_of(context), p);
  });
}

}  // namespace ortops
