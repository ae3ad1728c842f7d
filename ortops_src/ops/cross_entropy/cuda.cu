// A block takes a row in one pass, and does not read one whose label is ignored. A label that is no class
// gives NaN.
#include <cub/block/block_reduce.cuh>

#include "core/cuda/fragment.cuh"
#include "core/cuda/row_layout.cuh"
#include "ops/cross_entropy/cross_entropy.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

// Of some logits: the online softmax's maximum and sum, and their own sum.
struct Partial {
  float largest = -INFINITY, sum = 0, total = 0;

  __device__ __forceinline__ float sum_against(float shift) const {
    return sum * exp_nonpositive(largest - shift);
  }

  template <int N>
  __device__ __forceinline__ void add(const Floats<N>& logits) {
    float raised = largest;
    unrolled<N>([&](int i) { raised = fmaxf(raised, logits[i]), total += logits[i]; });
    const float shift = softmax_shift(raised);
    sum = sum_against(shift), largest = raised;
    unrolled<N>([&](int i) { sum += exp_nonpositive(logits[i] - shift); });
  }

  __device__ __forceinline__ Partial operator+(const Partial& other) const {
    const float raised = fmaxf(largest, other.largest), shift = softmax_shift(raised);
    return {raised, sum_against(shift) + other.sum_against(shift), total + other.total};
  }
};

template <typename T, typename Share>
__global__ void __launch_bounds__(kThreads, 8) cross_entropy_kernel(const CrossEntropyParams p) {
  using Reduction = cub::BlockReduce<Partial, kThreads>;
  __shared__ typename Reduction::TempStorage buffer;
  const Share share(p.rows, p.cols, gridDim.x - 1 - blockIdx.x);  // from the end, which is still in L2
  const T* const logits = static_cast<const T*>(p.logits) + share.offset;
  take_turn();
  const int64_t label = p.labels[share.row];
  Normaliser found{};
  float loss = 0;
  if (label != p.ignore_index) {
    Partial mine;
    share.for_each([&](auto place) {
      if (place.inside) mine.add(to_floats(load(logits, place)));
    });
    const Partial all =
        Reduction(buffer).Reduce(mine, [](const Partial& a, const Partial& b) { return a + b; });
    if (threadIdx.x) return;
    found = {softmax_shift(all.largest), logf(all.sum)};
    loss = p.is_class(label) ? p.loss_of(found, float(logits[label]), all.total / p.cols) : NAN;
  }
  if (threadIdx.x) return;
  p.losses[share.row] = loss;
  if (p.normalisers) p.normalisers[share.row] = found;
}

template <typename T, typename Share>
__global__ void __launch_bounds__(kThreads, 8) cross_entropy_grad_kernel(const CrossEntropyParams p) {
  const Share share(p.rows, p.cols);
  take_turn();
  const int64_t label = p.labels[share.row];
  const bool is_ignored = label == p.ignore_index;
  const Normaliser found = p.normalisers[share.row];
  const float upstream = p.is_class(label) ? p.losses[share.row] : NAN, even = p.even_share();
  share.for_each([&](auto place) {
    if (!place.inside) return;
    const int col = place.first + place.step,
              labelled = static_cast<int>(p.is_class(label) ? label : 0) - col;
    Floats<place.kWidth> gradient{};
    if (!is_ignored) {
      gradient = to_floats(load_mutable<place.kWidth>(static_cast<const T*>(p.logits) + share.offset + col));
      unrolled<place.kWidth>([&](int i) {
        gradient[i] =
            upstream * (found.probability_of(gradient[i]) - even - (i == labelled ? p.label_share() : 0));
      });
    }
    store(static_cast<T*>(p.dlogits) + share.offset, place, to_pack<T>(gradient));
  });
}

template <bool kGrad>
void launch_rows_of(const CrossEntropyParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    const auto start = [&]<typename Share>() {
      launch(kGrad ? cross_entropy_grad_kernel<T, Share> : cross_entropy_kernel<T, Share>, p.rows, kThreads,
             stream_of(context), p, 0, Start::kEarly);
    };
    aligned_to_16(p.logits, p.dlogits) ? start.template operator()<RowShare<kFullPack<T>, 0, true>>()
                                       : start.template operator()<RowShare<1, 0>>();
  });
}

}  // namespace

void cross_entropy_cuda(const CrossEntropyParams& p, Context& context) { launch_rows_of<false>(p, context); }

void cross_entropy_grad_cuda(const CrossEntropyParams& p, Context& context) {
  launch_rows_of<true>(p, context);
}

}  // namespace ortops
