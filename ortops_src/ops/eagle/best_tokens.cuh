// A row's best tokens, in two launches. The first finds the maximum of each chunk of the row. The k best
// tokens all lie in the k best chunks, so the second reads only those.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "ops/eagle/rules.h"

namespace ortops::cuda {

constexpr int kSurveyWarps = 8, kSurveyThreads = 32 * kSurveyWarps;
constexpr int kChooseWarps = 16, kChooseThreads = 32 * kChooseWarps;
constexpr int kMaxChunks = 256;  // of a row
constexpr int kChunkStep = 512;  // a chunk's length is a multiple of this

// How a row is divided. In the first launch, each warp takes a chunk.
struct Chunks {
  int count, length;

  template <typename T>
  static Chunks of(int vocabulary) {
    const int64_t span = int64_t{vocabulary} + kFullPack<T> - 1;  // with the longest lead
    const int length = ceil_div(span, kMaxChunks * kChunkStep) * kChunkStep;
    return {int(ceil_div(span, length)), length};
  }

  // For each row.
  __host__ __device__ unsigned blocks() const { return (count + kSurveyWarps - 1) / kSurveyWarps; }

  // The row and the chunk, which may be past the last.
  __device__ int2 of_warp(unsigned block) const {
    return make_int2(block / blocks(), block % blocks() * kSurveyWarps + threadIdx.x / 32);
  }
};

// One row's scores, for a warp to read a chunk at a time.
template <typename T, bool kDraws>
class ScoreRow {
 public:
  static constexpr int kWidth = kFullPack<T>;

  // Chunks start on 16-byte boundaries, and so perhaps before the row. Noise needs them on multiples of 4.
  __device__ ScoreRow(const void* logits, int vocabulary, Chunks chunks, int row,
                      const float* rand_sample = nullptr)
      : logits_(static_cast<const T*>(logits) + int64_t{row} * vocabulary),
        vocabulary_(vocabulary),
        chunks_(chunks),
        lead_(kDraws ? 0 : reinterpret_cast<uintptr_t>(logits_) % 16 / sizeof(T)),
        rand_sample_(kDraws ? rand_sample[row] : 0) {}

  // What choose_tokens takes, from the score_order of a chunk's maximum.
  __device__ uint64_t rank_of(int chunk, uint32_t order) const {
    return chunk < chunks_.count && start_of(chunk) < vocabulary_ ? token_rank(order, chunk) : 0;
  }

  __device__ bool has(int token) const { return token >= 0 && token < vocabulary_; }

  // Calls visit(score, token) for this lane's tokens of the chunk. Outside the row the score is NaN.
  template <typename Visit>
  __device__ __forceinline__ void for_each(int chunk, Visit visit) const {
    constexpr int kPacks = kChunkStep / 32 / kWidth;
    for (int step = 0; step < chunks_.length; step += kChunkStep) {
      const int first = start_of(chunk) + step + threadIdx.x % 32 * kWidth;
      Pack<T, kWidth> packs[kPacks];
#pragma unroll
      for (int i = 0; i < kPacks; ++i) packs[i] = read(first + i * 32 * kWidth);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        Floats scores = to_floats(packs[i]);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          const int token = first + i * 32 * kWidth + j;
          if (kDraws && j % 4 == 0) add_gumbel_noise(&scores[j], token, rand_sample_);
          visit(scores[j], token);
        }
      }
    }
  }

 private:
  __device__ int start_of(int chunk) const { return chunk * chunks_.length - lead_; }

  __device__ __forceinline__ Pack<T, kWidth> read(int first) const {
    const T* from = logits_ + first;
    if (first >= 0 && first + kWidth <= vocabulary_ && reinterpret_cast<uintptr_t>(from) % 16 == 0)
      return load<kWidth>(from);
    Floats<kWidth> some;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) some[i] = has(first + i) ? static_cast<float>(from[i]) : NAN;
    return to_pack<T>(some);
  }

  const T* logits_;
  int vocabulary_;
  Chunks chunks_;
  int lead_;
  float rand_sample_;
};

__device__ __forceinline__ uint64_t warp_max(uint64_t rank) {
  const uint32_t high = __reduce_max_sync(~0u, static_cast<uint32_t>(rank >> 32));
  const uint32_t low = __reduce_max_sync(~0u, rank >> 32 == high ? static_cast<uint32_t>(rank) : 0);
  return uint64_t{high} << 32 | low;
}

// The rank of a chunk's best token below `ceiling`, or 0.
template <typename Row>
__device__ __forceinline__ uint64_t best_below(const Row& row, int chunk, uint64_t ceiling) {
  uint64_t best = 0;
  row.for_each(chunk, [&](float score, int token) {
    const uint64_t rank = token_rank(score_order(score), token);
    if (row.has(token) && rank < ceiling) best = max(best, rank);
  });
  return warp_max(best);
}

// Up to one rank for each thread, gathered in any order. Ranks differ, so each then finds its place by
// counting.
struct Pool {
  uint64_t ranks[kMaxChunks];
  int count;

  __device__ void add(uint64_t rank) { ranks[atomicAdd(&count, 1)] = rank; }

  // Calls take(place, rank) for the `wanted` highest.
  template <typename Take>
  __device__ __forceinline__ void for_highest(int wanted, Take take) const {
    if (threadIdx.x >= count) return;
    const uint64_t mine = ranks[threadIdx.x];
    int place = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) place += ranks[i] > mine;
    if (place < wanted) take(place, mine);
  }
};

// The `wanted`-th highest of the warps' best ranks, and at least 1: no lower rank is among the `wanted`
// highest.
__device__ __forceinline__ uint64_t bar_from(const uint64_t (&warp_bests)[kChooseWarps], int wanted) {
  const uint64_t mine = warp_bests[threadIdx.x % kChooseWarps];
  int place = 0;
#pragma unroll
  for (uint64_t other : warp_bests) place += other > mine;
  return max(warp_max(place == wanted - 1 ? mine : 0), uint64_t{1});
}

// Chunks are dealt out to the warps in turn. Half of the threads get none.
__device__ inline int chunk_of_thread() { return threadIdx.x % 32 * kChooseWarps + threadIdx.x / 32; }

// Writes the row's `count` best tokens, up to kChooseWarps a round: each warp reads one of the best chunks.
// `chunk_rank` is token_rank(order, chunk) for the best token that is left in this thread's chunk, or 0.
template <typename Row>
__device__ __forceinline__ void choose_tokens(const Row& row, uint64_t chunk_rank, int32_t* tokens,
                                              int count) {
  static_assert(kChooseWarps * kChooseWarps <= kMaxChunks && kMaxChunks <= kChooseThreads);
  __shared__ uint64_t warp_bests[kChooseWarps], best_chunks[kChooseWarps], chunk_ranks[kChooseThreads],
      last_written;
  __shared__ Pool chunks, candidates;
  const int warp = threadIdx.x / 32;
  const bool leads_warp = threadIdx.x % 32 == 0;

  uint64_t ceiling = ~uint64_t{0};
  for (int done = 0;; done += kChooseWarps) {
    const int wanted = min(count - done, kChooseWarps);
    if (const uint64_t best = warp_max(chunk_rank); leads_warp)
      warp_bests[warp] = best, best_chunks[warp] = 0;
    if (threadIdx.x == 0) chunks.count = candidates.count = 0;
    chunk_ranks[chunk_of_thread()] = chunk_rank;
    __syncthreads();
    if (chunk_rank >= bar_from(warp_bests, wanted)) chunks.add(chunk_rank);
    __syncthreads();
    chunks.for_highest(wanted, [&](int place, uint64_t rank) { best_chunks[place] = rank; });
    __syncthreads();

    // The chunks before this warp's hold a better token each. So do all of them, below the last one's score.
    const bool has_chunk = best_chunks[warp];
    const int chunk = token_of(best_chunks[warp]);
    const uint64_t floor = max(best_chunks[wanted - 1] >> 32 << 32, uint64_t{1});
    uint64_t rank = ceiling;
    for (int place = warp; has_chunk && place < wanted; ++place) {
      rank = best_below(row, chunk, rank);
      if (rank < floor) break;
      if (leads_warp) candidates.add(rank);
    }
    __syncthreads();
    candidates.for_highest(wanted, [&](int place, uint64_t chosen) {
      tokens[done + place] = token_of(chosen);
      if (place == wanted - 1) last_written = chosen;
    });
    if (done + wanted == count) return;
    __syncthreads();

    ceiling = last_written;
    if (has_chunk) {
      rank = best_below(row, chunk, ceiling);
      if (leads_warp) chunk_ranks[chunk] = rank ? token_rank(rank >> 32, chunk) : 0;
    }
    __syncthreads();
    chunk_rank = chunk_ranks[chunk_of_thread()];
  }
}

}  // namespace ortops::cuda
