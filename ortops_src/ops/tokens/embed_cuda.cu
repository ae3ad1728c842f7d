// EmbedLayerNorm. The lookups' sum stays in registers, or with kHeld = 0 is formed again for each pass.
#include "core/cuda/row_layout.cuh"
#include "ops/tokens/tokens.h"

namespace ortops {
namespace {

using namespace cuda;

template <typename T, typename W, typename Share>
__global__ void __launch_bounds__(kMaxRowThreads) embed_kernel(const EmbedParams p) {
  __shared__ ReductionBuffer buffers[2];
  take_turn();
  const Share share(p.rows, p.cols);
  const int64_t token = share.row >= p.rows ? -1 : p.sources ? p.sources[share.row] : share.row;
  const bool exists = token >= 0 && token < p.lookups[0].period;
  bool known = exists;
  const T* terms[kMaxLookups] = {};
#pragma unroll
  for (int i = 0; i < kMaxLookups; ++i) {
    if (!exists || i >= p.lookup_count) continue;
    const int64_t row = p.lookups[i].row_of(token);
    terms[i] = static_cast<const T*>(p.lookups[i].table) + row * p.cols;
    known &= row >= 0;
  }

  const auto look_up = [&](auto place) {
    place.inside &= known;
    Pack sum = load(terms[0], place);
#pragma unroll
    for (int i = 1; i < kMaxLookups; ++i) {
      if (terms[i]) sum = to_pack<T>(to_floats(sum) += to_floats(load(terms[i], place)));
    }
    return sum;
  };
  Held<T, Share> held;
  if constexpr (Share::kHeld > 0) share.for_each([&](auto place) { held[place] = look_up(place); });
  const auto sum_at = [&](auto place) { return to_floats(Share::kHeld > 0 ? held[place] : look_up(place)); };
  const auto row_mean = [&](auto term, ReductionBuffer& buffer) {
    float sum = 0;
    share.for_each([&](auto place) {
      const Floats x = sum_at(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) sum += place.inside ? term(x[i]) : 0;
    });
    return sum_row(sum, buffer) / p.cols;
  };
  const float mean = row_mean([](float x) { return x; }, buffers[0]);
  const float variance = row_mean([&](float x) { return (x - mean) * (x - mean); }, buffers[1]);
  const float inverse_std = known ? rsqrtf(variance + p.eps) : NAN;

  share.for_each([&](auto place) {
    Floats y = sum_at(place);
    const Floats weight = to_floats(load(static_cast<const W*>(p.weight), place));
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) y[i] = (y[i] - mean) * inverse_std * weight[i];
    if (p.bias) y += to_floats(load(static_cast<const W*>(p.bias), place));
    store(static_cast<T*>(p.y) + share.offset, place, to_pack<T>(exists ? y : decltype(y){}));
  });
}

template <typename T, typename W>
void launch_embed(const EmbedParams& p, cudaStream_t stream) {
  using Wide = RowShare<kFullPack<T>, 2>;
  using Narrow = RowShare<1, 0>;
  const bool packed =
      p.cols % kFullPack<T> == 0 && p.cols / kFullPack<T> <= 2 * kMaxRowThreads &&
      aligned_to_16(p.lookups[0].table, p.lookups[1].table, p.lookups[2].table, p.weight, p.bias, p.y);
  packed ? launch_rows<Wide>(embed_kernel<T, W, Wide>, stream, p, Start::kEarly)
         : launch_rows<Narrow>(embed_kernel<T, W, Narrow>, stream, p, Start::kEarly);
}

}  // namespace

void embed_cuda(const EmbedParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? launch_embed<T, T>(p, stream_of(context))
                              : launch_embed<T, float>(p, stream_of(context));
  });
}

}  // namespace ortops
