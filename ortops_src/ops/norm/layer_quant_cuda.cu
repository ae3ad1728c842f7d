#include "ops/norm/kernel.cuh"

namespace ortops::cuda {
namespace {

template <typename T, typename W, typename Share>
__global__ void __launch_bounds__(kMaxRowThreads, 1) layer_norm_quant_kernel(const NormParams p) {
  __shared__ ReductionBuffer buffers[3];
  prefetch_smoothing(p.quantised, p.cols);
  prefetch_parameters<W>(p);
  take_turn();
  if (block_is_unused(p.row_count, p.rows)) return;
  const Share share(p.rows, p.cols);
  const ParameterRow<W, Share> weight(p.weight, share), bias(p.bias, share);
  const ParameterRow<float, Share> smoothing(p.quantised.smoothing, share);
  const InputRow<T, Share> input(p, share);
  const Moments moments = moments_of(p, share, input, buffers);

  Quantisation once_smoothed = p.quantised;
  once_smoothed.smoothing = nullptr;
  quantise_row(once_smoothed, share, p.rows, buffers[2], [&](auto place) {
    Floats y = input.at(place);
    const Floats w = weight.at(place);
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) y[i] = (y[i] - moments.mean) * (w[i] * moments.inverse_std);
    if (p.bias) y += bias.at(place);
    if (p.clamp && place.inside) clamp(y, p);
    if (p.y) store(static_cast<T*>(p.y) + share.offset, place, to_pack<T>(y));
    if (p.quantised.smoothing) y *= smoothing.at(place);
    return y;
  });
}

}  // namespace

void launch_layer_norm_quant(const NormParams& p, bool aligned, cudaStream_t stream) {
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_quantised_rows<T>(p.rows, p.cols, aligned, [&]<typename Share>() {
      launch_quantising<Share>(p.weight_dtype == p.dtype ? layer_norm_quant_kernel<T, T, Share>
                                                         : layer_norm_quant_kernel<T, float, Share>,
                               stream, p);
    });
  });
}

}  // namespace ortops::cuda
