// y and dy are read once, and stay in their threads' registers. What `causal` rules out is not read.
#include "core/cuda/row_layout.cuh"
#include "ops/softmax/softmax.h"

namespace ortops {
namespace {

using namespace cuda;

template <typename T, typename Share, bool kIsLastUse = false>
__global__ void __launch_bounds__(kMaxRowThreads, 1) softmax_grad_kernel(const SoftmaxGradParams p) {
  __shared__ ReductionBuffer buffer;
  const Share share(p.rows, p.cols);
  const int visible = p.causal_cols(share.row);
  const auto row_of = [&](const void* matrix) { return static_cast<const T*>(matrix) + share.offset; };
  RowReader<T, Share, kIsLastUse> y(row_of(p.y), share, visible), dy(row_of(p.dy), share, visible);

  float mean = 0;  // of dy, under the weights y
  share.for_each([&](auto place) {
    const Floats weights = y.at(place), upstream = dy.at(place);
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) mean += weights[i] * upstream[i];
  });
  mean = sum_row(mean, buffer);
  y.convert_again(share), dy.convert_again(share);

  share.for_each([&](auto place) {
    Floats dx = y.at(place);
    const Floats upstream = dy.at(place);
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) dx[i] *= p.scale * (upstream[i] - mean);
    store(static_cast<T*>(p.dx) + share.offset, place, to_pack<T>(dx));
  });
}

}  // namespace

void softmax_grad_cuda(const SoftmaxGradParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_rows<T, 2>(p.rows, p.cols, aligned_to_16(p.y, p.dy, p.dx), [&]<typename Share>() {
      if constexpr (Share::kHeld == 1) {
        // y and dy then make room for dx, which is read next. Far past L2's size, that costs 3% instead.
        if (p.rows * p.cols * int64_t{sizeof(T)} <= device_attribute(cudaDevAttrL2CacheSize) / 2)
          return launch_rows<Share>(softmax_grad_kernel<T, Share, true>, stream_of(context), p);
      }
      launch_rows<Share>(softmax_grad_kernel<T, Share>, stream_of(context), p);
    });
  });
}

}  // namespace ortops
