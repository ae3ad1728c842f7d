// A row is read from memory once, and stays in its threads' registers. Each thread takes exponentials against
// its own maximum, so that one reduction finds both the row's maximum and its sum.
#include "core/cuda/row_layout.cuh"
#include "ops/softmax/softmax.h"

namespace ortops {
namespace {

using namespace cuda;

// Of some scores: their maximum, and the sum of e^(score - maximum).
struct Partial {
  float largest = -INFINITY;
  float sum = 0;

  __device__ float weight_against(float greater) const {
    return exp_nonpositive(largest - softmax_shift(greater));
  }
};

// Combines the values of `lanes` adjacent lanes, a power of two.
__device__ __forceinline__ Partial combine_lanes(Partial mine, int lanes) {
  float largest = mine.largest;
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) {
    if (offset < lanes) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, offset));
  }
  return {largest, reduce_lanes<false>({mine.sum * mine.weight_against(largest)}, lanes).sum};
}

__device__ __forceinline__ Partial combine_row(Partial mine, ReductionBuffer& buffer) {
  if (blockDim.x < 32) return combine_lanes(mine, blockDim.x);
  mine = combine_lanes(mine, 32);
  if (blockDim.x == 32) return mine;

  const int lane = threadIdx.x % 32;
  if (lane == 0) buffer[threadIdx.x / 32] = {mine.largest, mine.sum};
  __syncthreads();
  return combine_lanes(lane < blockDim.x / 32 ? Partial{buffer[lane].x, buffer[lane].y} : Partial{}, 32);
}

// One row's scores: x * scale, and -inf for what is masked. What `causal` rules out is never read.
template <typename T>
class Scores {
 public:
  __device__ __forceinline__ Scores(const SoftmaxParams& p, int64_t row, int64_t offset)
      : x_(static_cast<const T*>(p.x) + offset), scale_(p.scale), visible_(p.causal_cols(row)) {
    if (p.mask && row < p.rows) {
      const uint8_t* mask = p.mask + p.mask_runs.offset_of(row);
      if (p.mask_has_cols) {
        mask_ = mask;
      } else if (!*mask) {
        visible_ = 0;
      }
    }
  }

  template <int N>
  __device__ __forceinline__ Pack<T, N> read(Place<N> place) const {
    return load(x_, seen(place));
  }

  template <int N>
  __device__ __forceinline__ Floats<N> from(const Pack<T, N>& x, Place<N> place) const {
    Floats<N> scores = to_floats(x);
    const int count = place.inside ? visible_ - place.first - place.step : 0;
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = i < count ? scores[i] * scale_ : -INFINITY;
    if (mask_) {
      const Pack<uint8_t, N> kept = read_mask(seen(place));
#pragma unroll
      for (int i = 0; i < N; ++i)
        scores[i] = kept.words[i / 4] & (0xffu << i % 4 * 8) ? scores[i] : -INFINITY;
    }
    return scores;
  }

  __device__ void prefetch(const SoftmaxParams& p, int64_t row) const {
    if (row + p.rows_ahead < p.rows)
      prefetch_row(x_ + int64_t{p.rows_ahead} * p.cols, p.causal_cols(row + p.rows_ahead));
  }

 private:
  template <int N>
  __device__ Place<N> seen(Place<N> place) const {
    place.inside &= place.first + place.step < visible_;
    return place;
  }

  // A broadcast mask's row need not be aligned where x's is.
  template <int N>
  __device__ __forceinline__ Pack<uint8_t, N> read_mask(Place<N> place) const {
    if (reinterpret_cast<uintptr_t>(mask_ + place.first) % N == 0) return load(mask_, place);
    Pack<uint8_t, N> bytes{};
    if (place.inside) {
#pragma unroll
      for (int i = 0; i < N; ++i) bytes.words[i / 4] |= mask_[place.first + place.step + i] << i % 4 * 8;
    }
    return bytes;
  }

  const T* x_;
  const uint8_t* mask_ = nullptr;
  float scale_;
  int visible_;
};

template <int N>
__device__ __forceinline__ float largest_of(const Floats<N>& scores, float largest) {
#pragma unroll
  for (int i = 0; i < N; ++i) largest = fmaxf(largest, scores[i]);
  return largest;
}

// e^(score - mine.largest), which join mine.sum.
template <int N>
__device__ __forceinline__ Floats<N> weigh(Floats<N> scores, Partial& mine) {
  const float shift = softmax_shift(mine.largest);
#pragma unroll
  for (int i = 0; i < N; ++i) mine.sum += scores[i] = exp_nonpositive(scores[i] - shift);
  return scores;
}

template <typename T, typename Share>
__global__ void __launch_bounds__(kMaxRowThreads, 1) softmax_kernel(const SoftmaxParams p) {
  __shared__ ReductionBuffer buffer;
  const Share share(p.rows, p.cols);
  const Scores<T> scores(p, share.row, share.offset);
  const auto write = [&](auto place, auto weights, float factor) {
#pragma unroll
    for (int i = 0; i < place.kWidth; ++i) weights[i] *= factor;
    store(static_cast<T*>(p.y) + share.offset, place, to_pack<T>(weights));
  };

  Partial mine;
  if constexpr (Share::kHeld > 0) {
    Held<T, Share> x;
    Held<float, Share> held;
    share.for_each([&](auto place) { x[place] = scores.read(place); });
    scores.prefetch(p, share.row);
    share.for_each([&](auto place) {
      held[place] = to_pack<float>(scores.from(x[place], place));
      mine.largest = largest_of(to_floats(held[place]), mine.largest);
    });
    share.for_each([&](auto place) { held[place] = to_pack<float>(weigh(to_floats(held[place]), mine)); });
    const Partial row = combine_row(mine, buffer);
    const float factor = mine.weight_against(row.largest) * softmax_factor(row.sum);
    share.for_each([&](auto place) { write(place, to_floats(held[place]), factor); });
  } else {  // the row is too long for registers, and is read twice
    share.for_each([&](auto place) {
      const Floats some = scores.from(scores.read(place), place);
      const float largest = largest_of(some, mine.largest);
      mine = {largest, mine.sum * mine.weight_against(largest)};
      weigh(some, mine);
    });
    Partial row = combine_row(mine, buffer);
    const float factor = softmax_factor(row.sum);
    share.for_each(
        [&](auto place) { write(place, weigh(scores.from(scores.read(place), place), row), factor); });
  }
}

}  // namespace

void softmax_cuda(const SoftmaxParams& params, Context& context) {
  dispatch_float(params.dtype, [&]<typename T>() {
    SoftmaxParams p = params;
    p.rows_ahead = rows_to_prefetch(p.cols * sizeof(T));
    dispatch_rows<T>(p.rows, p.cols, aligned_to_16(p.x, p.y), [&]<typename Share>() {
      launch_rows<Share>(softmax_kernel<T, Share>, stream_of(context), p);
    });
  });
}

}  // namespace ortops
