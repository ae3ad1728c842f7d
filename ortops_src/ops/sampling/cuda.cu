// A block for each row, which it reads from L2 once for the best token, and a few more times for a draw.
// Nothing is sorted: top-k and top-p each find their lowest logit digit by digit.
#include <cub/block/block_scan.cuh>

#include "core/cuda/fragment.cuh"
#include "core/cuda/launch.cuh"
#include "ops/eagle/rules.h"
#include "ops/sampling/sampling.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kWarps = 32, kThreads = 32 * kWarps;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
using Scan = cub::BlockScan<uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Shared {
  Scan::TempStorage scan;
  uint32_t low[kBins], high[kBins];  // the halves of 64-bit sums, for which shared memory has no fast atomics
  uint64_t of_warp[kWarps];
  uint64_t remaining;
  uint32_t prefix;
};

// Each warp reads one segment of the row. Segments start on 16-byte boundaries, the first perhaps before it.
template <typename T>
class Row {
  static constexpr int kWidth = kFullPack<T>, kStep = 32 * kWidth, kAtOnce = 4;

 public:
  __device__ Row(const SamplingParams& p, int64_t row)
      : logits_(static_cast<const T*>(p.logits) + row * p.vocabulary),
        vocabulary_(p.vocabulary),
        lead_(reinterpret_cast<uintptr_t>(logits_) % 16 / sizeof(T)),
        segment_((vocabulary_ + lead_ + kWarps * kStep - 1) / (kWarps * kStep) * kStep) {}

  __device__ int start_of(int warp) const { return warp * segment_ - lead_; }
  __device__ float at(int token) const {
    return token >= 0 && token < vocabulary_ ? float(logits_[token]) : -INFINITY;
  }

  // Calls visit(logit, token) for the thread's tokens that are not below `lowest`, in order. Outside the row
  // the logit is -inf.
  template <typename Visit>
  __device__ __forceinline__ void for_each(float lowest, Visit visit) const {
    const int start = start_of(threadIdx.x / 32), end = min(start + segment_, vocabulary_);
    int first = start + threadIdx.x % 32 * kWidth;
    const auto visit_all = [&](const Floats<kWidth>& logits, int from) {
      float highest = logits[0];
      unrolled<kWidth - 1>([&](int i) { highest = fmaxf(highest, logits[i + 1]); });
      if (highest < lowest) return;  // as most packs are, after top-k
      unrolled<kWidth>([&](int i) {
        if (!(logits[i] < lowest)) visit(logits[i], from + i);
      });
    };
    while (first < end) {
      if (first >= 0 && first + (kAtOnce - 1) * kStep + kWidth <= end) {
        Pack<T, kWidth> packs[kAtOnce];
        unrolled<kAtOnce>([&](int i) { packs[i] = load<kWidth>(logits_ + first + i * kStep); });
        unrolled<kAtOnce>([&](int i) { visit_all(to_floats(packs[i]), first + i * kStep); });
        first += kAtOnce * kStep;
      } else {
        visit_all(read(first), first);
        first += kStep;
      }
    }
  }

 private:
  __device__ __forceinline__ Floats<kWidth> read(int first) const {
    if (first >= 0 && first + kWidth <= vocabulary_) return to_floats(load<kWidth>(logits_ + first));
    Floats<kWidth> some;
    unrolled<kWidth>([&](int i) { some[i] = at(first + i); });
    return some;
  }

  const T* logits_;
  int vocabulary_, lead_, segment_;
};

// Gives every thread the values of all warps, one to a lane, each combined over its warp.
template <typename Combine>
__device__ __forceinline__ uint64_t by_warp(Shared& shared, uint64_t value, Combine combine) {
  unrolled<5>([&](int bit) { value = combine(value, __shfl_xor_sync(~0u, value, 1 << bit)); });
  __syncthreads();
  if (threadIdx.x % 32 == 0) shared.of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return shared.of_warp[threadIdx.x % 32];
}

// The highest logit at which the weights from the top reach goal_of(their total), which is 1 to that total.
// for_each(add) calls add(logit, weight). 16-bit logits differ within the first two digits of score_order.
template <typename T, typename ForEach, typename GoalOf>
__device__ __forceinline__ float find_bar(Shared& shared, ForEach for_each, GoalOf goal_of) {
  static_assert(kBins == 2 * kThreads);
  uint32_t prefix = 0, known = 0;
  uint64_t remaining = 0;
#pragma unroll 1
  for (int digit = 0; digit < (sizeof(T) == 2 ? 2 : 3); ++digit) {
    const int shift = max(32 - kDigitBits * (digit + 1), 0), upper = kBins - 1 - 2 * threadIdx.x;
    unrolled<2>([&](int i) { shared.low[upper - i] = shared.high[upper - i] = 0; });
    __syncthreads();
    for_each([&](float logit, uint32_t weight) {
      const uint32_t order = score_order(logit);
      if ((order & known) != prefix || !weight) return;
      const int bin = (order >> shift) % kBins;
      if (atomicAdd(&shared.low[bin], weight) > ~weight) atomicAdd(&shared.high[bin], 1);
    });
    __syncthreads();
    uint64_t sums[2], above[2], total;
    unrolled<2>([&](int i) { sums[i] = uint64_t{shared.high[upper - i]} << 32 | shared.low[upper - i]; });
    Scan(shared.scan).ExclusiveSum(sums, above, total);
    if (digit == 0) remaining = goal_of(total);
    unrolled<2>([&](int i) {
      if (above[i] < remaining && remaining <= above[i] + sums[i])
        shared.prefix = prefix | uint32_t(upper - i) << shift, shared.remaining = remaining - above[i];
    });
    __syncthreads();
    prefix = shared.prefix, remaining = shared.remaining, known = ~0u << shift;
  }
  return __uint_as_float((prefix >> 31 ? prefix ^ 0x80000000 : ~prefix) & known);
}

// The lowest logit that top-k and then top-p keep. `own_best` is the best of the thread's logits.
template <typename T, typename Weigh>
__device__ __forceinline__ float lowest_kept(Shared& shared, const Row<T>& row, const Draw& draw,
                                             int vocabulary, float own_best, Weigh weigh) {
  float bar = -INFINITY;
  const auto above_bar = [&](auto weight_of) {
    return [&, weight_of](auto add) {
      row.for_each(bar, [&](float logit, int) { add(logit, weight_of(logit)); });
    };
  };
  if (draw.top_k && draw.top_k < vocabulary) {
    const auto count = [&](uint64_t) { return uint64_t(draw.top_k); };
    // The k-th of the threads' bests is a first bar, which spares most of the atomics.
    if (draw.top_k <= kThreads) bar = find_bar<T>(shared, [&](auto add) { add(own_best, 1); }, count);
    bar = find_bar<T>(shared, above_bar([](float) { return 1u; }), count);
  }
  if (draw.top_p < 1)
    bar = find_bar<T>(shared, above_bar(weigh), [&](uint64_t total) { return draw.nucleus_of(total); });
  return bar;
}

// Writes the first token at which the weights' running sum passes the draw's share of their total.
template <typename T, typename Weigh>
__device__ __forceinline__ void draw_token(Shared& shared, const Row<T>& row, const Draw& draw, float lowest,
                                           Weigh weigh, int32_t* token) {
  uint64_t sum = 0;
  row.for_each(lowest, [&](float logit, int) { sum += weigh(logit); });
  sum = by_warp(shared, sum, [](uint64_t a, uint64_t b) { return a + b; });
  uint64_t through = sum;
  unrolled<5>([&](int bit) {
    const uint64_t earlier = __shfl_up_sync(~0u, through, 1 << bit);
    if (threadIdx.x % 32 >= 1 << bit) through += earlier;
  });
  const uint64_t target = draw.target_in(__shfl_sync(~0u, through, 31));
  const int segment = __popc(__ballot_sync(~0u, through <= target));

  uint64_t before = __shfl_sync(~0u, through - sum, segment);
  for (int first = row.start_of(segment); before <= target && first < row.start_of(kWarps);
       first += kThreads) {
    const float logit = row.at(first + threadIdx.x);
    const uint64_t weight = logit < lowest ? 0 : weigh(logit);
    uint64_t earlier, total;
    Scan(shared.scan).ExclusiveSum(weight, earlier, total);
    if (before + earlier <= target && target < before + earlier + weight) *token = first + threadIdx.x;
    before += total;
    __syncthreads();
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) sample_tokens_kernel(const SamplingParams p) {
  __shared__ Shared shared;
  take_turn();
  const Row<T> row(p, blockIdx.x);
  const Draw draw(p, blockIdx.x);
  int32_t* token = p.tokens + blockIdx.x;

  float own_best = -INFINITY;  // a NaN stays
  int own_token = 0;
  row.for_each(-INFINITY, [&](float logit, int index) {
    if (logit > own_best) own_token = index;
    own_best = max_or_nan(own_best, logit);
  });
  const auto higher = [](uint64_t a, uint64_t b) { return max(a, b); };
  uint64_t rank =
      by_warp(shared, token_rank(score_order(isnan(own_best) ? INFINITY : own_best), own_token), higher);
  unrolled<5>([&](int bit) { rank = higher(rank, __shfl_xor_sync(~0u, rank, 1 << bit)); });
  const bool is_sound =
      rank >> 32 > score_order(-INFINITY) && rank >> 32 < score_order(INFINITY) && !draw.fault();
  if (!is_sound || draw.temperature == 0) {
    if (threadIdx.x == 0) *token = is_sound ? token_of(rank) : -1;
    return;
  }

  const float best = row.at(token_of(rank)), sharpness = draw.sharpness();
  const auto weigh = [&](float logit) { return token_weight(logit, best, sharpness); };
  const float lowest = lowest_kept(shared, row, draw, p.vocabulary, own_best, weigh);
  draw_token(shared, row, draw, draw.after_min_p(lowest, best), weigh, token);
}

}  // namespace

void sample_tokens_cuda(const SamplingParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    launch(sample_tokens_kernel<T>, p.rows, kThreads, stream_of(context), p, 0, Start::kEarly);
  });
}

}  // namespace ortops
