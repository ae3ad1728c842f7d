#include "core/cuda/row_layout.cuh"
#include "ops/norm/kernel.cuh"

namespace ortops {
namespace {

using namespace cuda;

template <typename T, typename W>
void launch_norm(NormParams p, cudaStream_t stream) {
  p.rows_ahead = rows_to_prefetch(p.cols * sizeof(T) * (p.residual ? 2 : 1));
  if (p.rows * p.cols <= 1 << 20) p.row_count = nullptr;  // reading it would take more time than it saves
  const bool aligned = aligned_to_16(p.x, p.residual, p.weight, p.bias, p.y, p.x_plus_residual);
  dispatch_rows<T>(p.rows, p.cols, aligned, [&]<typename Share>() {
    launch_rows<Share>(p.q_max ? norm_quant_kernel<T, W, Share> : norm_kernel<T, W, Share>, stream, p,
                       Start::kEarly);
  });
}

}  // namespace

void norm_cuda(const NormParams& p, Context& context) {
  const cudaStream_t stream = stream_of(context);
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? launch_norm<T, T>(p, stream) : launch_norm<T, float>(p, stream);
  });
}

}  // namespace ortops
