#include "core/cuda/row_layout.cuh"
#include "ops/norm/kernel.cuh"

namespace ortops {
namespace {

using namespace cuda;

template <typename T, typename W>
void launch_norm(const NormParams& p, bool aligned, cudaStream_t stream) {
  dispatch_rows<T>(p.rows, p.cols, aligned, [&]<typename Share>() {
    launch_rows<Share>(p.quantises() ? norm_quant_kernel<T, W, Share> : norm_kernel<T, W, Share>, stream, p,
                       Start::kEarly);
  });
}

}  // namespace

void norm_cuda(const NormParams& given, Context& context) {
  const cudaStream_t stream = stream_of(context);
  NormParams p = given;
  p.rows_ahead = rows_to_prefetch(p.cols * float_bytes(p.dtype) * (p.residual ? 2 : 1));
  if (p.rows * p.cols <= 1 << 20) p.row_count = nullptr;  // reading it would take more time than it saves
  const bool aligned = aligned_to_16(p.x, p.residual, p.addend, p.weight, p.bias, p.y, p.x_plus_residual,
                                     p.quantised.q, p.quantised.smoothing);
  if (p.quantises() && p.subtract_mean) return launch_layer_norm_quant(p, aligned, stream);
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? launch_norm<T, T>(p, aligned, stream)
                              : launch_norm<T, float>(p, aligned, stream);
  });
}

}  // namespace ortops
