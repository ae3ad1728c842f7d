// A block holds one tile of a row's vocabulary in shared memory. It reads all of the row's rules and tokens,
// and acts on those that fall in its tile.
#include "core/cuda/launch.cuh"
#include "ops/logits/rules.h"
#include "ops/logits/whole_row.cuh"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 512, kTile = 4096;
constexpr int kUnmarked = INT_MAX;

// Every thread of the block calls each step, and a step's writes are visible to all when it returns.
struct Tile {
  float* logits;  // [size]
  int* marks;     // [size]: all kUnmarked between the steps
  int first, size;

  // -1 for a token of another tile.
  __device__ int place_of(int token) const {
    return token >= first && token < first + size ? token - first : -1;
  }

  // Rules that share a token take turns, the earliest first, so that their sum has one order.
  __device__ void add_biases(const AdjustParams& p, Span rules, const Sequence& sequence) const {
    for (int start = rules.begin; start < rules.end; start += kThreads) {
      const int rule = start + threadIdx.x, place = rule < rules.end ? place_of(*rule_token(p, rule)) : -1;
      bool waits = place >= 0 && rule_applies(p, rule, sequence);
      while (__syncthreads_or(waits)) {
        if (waits) atomicMin(&marks[place], rule);
        __syncthreads();
        const bool is_next = waits && marks[place] == rule;
        __syncthreads();
        if (is_next) logits[place] += p.rule_bias[rule], marks[place] = kUnmarked, waits = false;
      }
    }
  }

  __device__ void penalise(const Penalties& penalties, const Sequence& sequence) const {
    for (int index = threadIdx.x; index < sequence.length; index += kThreads) {
      if (const int place = place_of(sequence[index]); place >= 0) atomicMin(&marks[place], 0);
    }
    __syncthreads();
    for (int index = sequence.prompt + threadIdx.x; index < sequence.length; index += kThreads) {
      if (const int place = place_of(sequence[index]); place >= 0) atomicAdd(&marks[place], 1);
    }
    __syncthreads();
    for (int place = threadIdx.x; place < size; place += kThreads) {
      if (marks[place] != kUnmarked) logits[place] = penalties.applied(logits[place], marks[place]);
      marks[place] = kUnmarked;
    }
    __syncthreads();
  }

  __device__ void ban_repeats(int ngram_size, const Sequence& sequence) const {
    for (int index = threadIdx.x; index < sequence.length; index += kThreads) {
      const int place = place_of(sequence[index]);
      if (place >= 0 && sequence.would_repeat(index, ngram_size)) atomicExch(&logits[place], -INFINITY);
    }
    __syncthreads();
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) adjust_logits_kernel(const AdjustParams p) {
  __shared__ float logits[kTile];
  __shared__ int marks[kTile];
  __shared__ Path path;
  const int tiles = ceil_div(p.vocabulary, kTile), row = blockIdx.x / tiles, request = row / p.rows_each;
  const int first = blockIdx.x % tiles * kTile;
  const Tile tile{logits, marks, first, min(kTile, p.vocabulary - first)};
  const int64_t offset = int64_t{row} * p.vocabulary + first;
  take_turn();
  for (int place = threadIdx.x; place < tile.size; place += kThreads)
    logits[place] = float(static_cast<const T*>(p.logits)[offset + place]), marks[place] = kUnmarked;
  if (threadIdx.x == 0) path.read(p, row);
  __syncthreads();

  const Sequence sequence(p, request, path);
  const Penalties penalties(p, request);
  tile.add_biases(p, rules_of(p, request), sequence);
  if (!penalties.are_neutral()) tile.penalise(penalties, sequence);
  if (penalties.ngram_size > 0) tile.ban_repeats(penalties.ngram_size, sequence);
  const TokenMask mask(p, row);
  for (int place = threadIdx.x; place < tile.size; place += kThreads)
    p.adjusted[offset + place] = mask.allows(first + place) ? logits[place] : -INFINITY;
}

// The last rule compares all of a row's logits, so this kernel follows the tiles, with a block for each row.
__global__ void __launch_bounds__(whole_row::kThreads) timestamp_rules_kernel(const AdjustParams p) {
  __shared__ float of_warp[whole_row::kWarps];
  __shared__ Path path;
  const int row = blockIdx.x, request = row / p.rows_each;
  float* logits = p.adjusted + int64_t{row} * p.vocabulary;
  if (!has_timestamps(p, request)) return;
  if (threadIdx.x == 0) path.read(p, row);
  __syncthreads();

  // A thread reads and writes only its own tokens.
  const TimestampRules rules(p, request, Sequence(p, request, path));
  float best_word = -INFINITY, best_timestamp = -INFINITY, sum = 0;
  for (int token = threadIdx.x; token < p.vocabulary; token += whole_row::kThreads) {
    if (!rules.allows(token)) {
      logits[token] = -INFINITY;
    } else if (token < rules.first) {
      best_word = fmaxf(best_word, nan_as_largest(logits[token]));
    } else {
      best_timestamp = fmaxf(best_timestamp, nan_as_largest(logits[token]));
    }
  }
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  best_word = whole_row::over_block(of_warp, best_word, larger);
  best_timestamp = whole_row::over_block(of_warp, best_timestamp, larger);
  for (int token = threadIdx.x; token < p.vocabulary; token += whole_row::kThreads) {
    if (token >= rules.first) sum += exp_nonpositive(logits[token] - best_timestamp);
  }
  sum = whole_row::over_block(of_warp, sum, [](float a, float b) { return a + b; });
  if (!timestamps_win(best_word, best_timestamp, sum)) return;
  for (int token = threadIdx.x; token < min(rules.first, p.vocabulary); token += whole_row::kThreads)
    logits[token] = -INFINITY;
}

}  // namespace

void adjust_logits_cuda(const AdjustParams& p, Context& context) {
  const int64_t blocks = int64_t{p.batch} * p.rows_each * ceil_div(p.vocabulary, kTile);
  dispatch_float(p.dtype, [&]<typename T>() {
    launch(adjust_logits_kernel<T>, blocks, kThreads, stream_of(context), p, 0, Start::kEarly);
  });
  if (p.timestamp_ids)
    launch(timestamp_rules_kernel, p.batch * p.rows_each, whole_row::kThreads, stream_of(context), p);
}

}  // namespace ortops
