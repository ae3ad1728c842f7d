#include "ops/quantize/quantize.h"
#include "ops/quantize/rows.cuh"

namespace ortops {
namespace {

using namespace cuda;

template <typename T, typename Share>
__global__ void __launch_bounds__(kMaxRowThreads, 1) quantize_kernel(const QuantizeParams p) {
  __shared__ ReductionBuffer buffer;
  prefetch_smoothing(p.quantised, p.cols);
  take_turn();
  if (block_is_unused(p.row_count, p.rows)) return;
  const Share share(p.rows, p.cols);
  const int width = p.gated ? 2 * p.cols : p.cols;
  const T* x = static_cast<const T*>(p.x) + share.row * width;
  const RowReader<T, Share> first(x, share);
  if (Share::kHeld > 0 && share.row + p.rows_ahead < p.rows)
    prefetch_row(x + int64_t{p.rows_ahead} * width, width);

  if (p.activation == Activation::kNone)
    return quantise_row(p.quantised, share, p.rows, buffer, [&](auto place) { return first.at(place); });
  const RowReader<T, Share> up(x + p.cols, share, p.gated ? INT_MAX : 0);
  quantise_row(p.quantised, share, p.rows, buffer, [&](auto place) {
    Floats values = first.at(place);
    activate(p.activation, values.values);
    return p.gated ? values *= up.at(place) : values;
  });
}

}  // namespace

void quantize_cuda(const QuantizeParams& given, Context& context) {
  dispatch_float(given.dtype, [&]<typename T>() {
    QuantizeParams p = given;
    p.rows_ahead = rows_to_prefetch(p.cols * sizeof(T) * (p.gated ? 2 : 1));
    if (p.rows * p.cols <= 1 << 20) p.row_count = nullptr;  // reading it would take more time than it saves
    const bool aligned = aligned_to_16(p.x, p.quantised.q, p.quantised.smoothing);
    dispatch_quantised_rows<T>(p.rows, p.cols, aligned, [&]<typename Share>() {
      launch_quantising<Share>(quantize_kernel<T, Share>, stream_of(context), p);
    });
  });
}

}  // namespace ortops
