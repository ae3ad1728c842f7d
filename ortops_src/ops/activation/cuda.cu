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
  const int64_t in_x = p.pitch == p.cols ? in_dy : in_dy + in_dy / p.cols * p.cols;
  const auto read = [](const void* from, int64_t at) {
    return to_floats(load_mutable<kWidth>(static_cast<const T*>(from) + at));
  };
  const auto write = [](void* to, int64_t at, Floats<kWidth> values, const Floats<kWidth>& factors) {
    if (to) store(static_cast<T*>(to) + at, to_pack<T>(values *= factors));
  };
  const Floats dy = read(p.dy, in_dy);
  Floats<kWidth> values = read(p.x, in_x), up;
  if (p.up) up = read(p.up, in_x);

  Floats<kWidth> slopes;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const Tangent tangent = tangent_of(p.activation, values[i]);
    values[i] = tangent.value, slopes[i] = tangent.slope;
    if (!p.up) up[i] = 1;
  }
  write(p.dup, in_x, values, dy);
  write(p.y, in_dy, values, up);
  write(p.dx, in_x, slopes *= up, dy);
}

}  // namespace

void activation_cuda(const ActivationParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const bool in_halves = p.pitch != p.cols;
    launch_epilogue<T, T>(
        {static_cast<const T*>(p.x), nullptr, static_cast<T*>(p.y), p.rows, p.cols, p.activation, in_halves,
         nullptr, in_halves ? nullptr : static_cast<const T*>(p.up)},
        stream_of(context));
  });
}

void activation_grad_cuda(const ActivationParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const bool packed = p.cols % kFullPack<T> == 0 && aligned_to_16(p.x, p.up, p.dy, p.dx, p.dup, p.y);
    launch(packed ? activation_grad_kernel<T, kFullPack<T>> : activation_grad_kernel<T, 1>,
           ceil_div(p.rows * p.cols / (packed ? kFullPack<T> : 1), kEpilogueThreads), kEpilogueThreads,
           stream_of(context), p);
  });
}

}  // namespace ortops
