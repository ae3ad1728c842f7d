// Two launches. The first finds the maximum of each chunk of each row, which needs no tree, and reads the
// trees beside that. A row's k best tokens all lie in its k best chunks, so the second reads only those.
#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "ops/eagle/tree.cuh"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kSurveyWarps = 8, kSurveyThreads = 32 * kSurveyWarps;
constexpr int kChooseWarps = 16, kChooseThreads = 32 * kChooseWarps;
constexpr int kMaxChunks = 256;  // of a row
constexpr int kChunkStep = 512;  // a chunk's length is a multiple of this

struct Work : EagleParams {
  int chunks, chunk_length;
  uint32_t* chunk_orders;  // [rows, chunks]: the score_order of each chunk's maximum
  RequestPlan* plans;      // [batch]
  RowPlan* row_plans;      // [batch, nodes]
};

// One row's scores, for a warp to read a chunk at a time.
template <typename T, bool kDraws>
class ScoreRow {
 public:
  static constexpr int kWidth = kFullPack<T>;

  // Chunks start on 16-byte boundaries, and so perhaps before the row. Noise needs them on multiples of 4.
  __device__ ScoreRow(const Work& p, int row)
      : logits_(static_cast<const T*>(p.logits) + int64_t{row} * p.vocabulary),
        vocabulary_(p.vocabulary),
        chunk_length_(p.chunk_length),
        lead_(kDraws ? 0 : reinterpret_cast<uintptr_t>(logits_) % 16 / sizeof(T)),
        rand_sample_(kDraws ? p.rand_sample[row] : 0) {}

  __device__ int start_of(int chunk) const { return chunk * chunk_length_ - lead_; }
  __device__ bool has(int token) const { return token >= 0 && token < vocabulary_; }

  // Calls visit(score, token) for this lane's tokens of the chunk. Outside the row the score is NaN.
  template <typename Visit>
  __device__ __forceinline__ void for_each(int chunk, Visit visit) const {
    constexpr int kPacks = kChunkStep / 32 / kWidth;
    for (int step = 0; step < chunk_length_; step += kChunkStep) {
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
  int vocabulary_, chunk_length_, lead_;
  float rand_sample_;
};

// The first `batch` blocks read a tree each. In the others, each warp takes a chunk.
template <typename T, bool kDraws>
__global__ void __launch_bounds__(kSurveyThreads) eagle_survey_kernel(const Work p) {
  allow_early_start();
  if (blockIdx.x < p.batch) {
    return plan_request<kSurveyThreads>(p, blockIdx.x, p.plans + blockIdx.x,
                                        p.row_plans + blockIdx.x * p.nodes);
  }
  const unsigned block = blockIdx.x - p.batch, blocks_per_row = (p.chunks + kSurveyWarps - 1) / kSurveyWarps;
  const int row = block / blocks_per_row, chunk = block % blocks_per_row * kSurveyWarps + threadIdx.x / 32;
  if (chunk >= p.chunks) return;
  float largest = NAN;  // fmaxf takes any number over it
  ScoreRow<T, kDraws>(p, row).for_each(chunk, [&](float score, int) { largest = fmaxf(largest, score); });
  const uint32_t order = __reduce_max_sync(~0u, score_order(largest));
  if (threadIdx.x % 32 == 0) p.chunk_orders[int64_t{row} * p.chunks + chunk] = order;
}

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
__device__ int chunk_of_thread() { return threadIdx.x % 32 * kChooseWarps + threadIdx.x / 32; }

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

// Whom a row belongs to, and whether logits has all of a request's rows.
struct Owner {
  int request = -1;
  int first_row;
  RequestPlan plan;

  __device__ bool succeeds(const Work& p) const {
    return request >= 0 && plan.length >= 0 && (plan.rows == 0 || first_row + plan.rows <= p.rows);
  }
};

// The request for which is_wanted(owner) holds, if any.
template <typename Test>
__device__ Owner find_owner(const Work& p, Test is_wanted) {
  using Scan = cub::BlockScan<int, kChooseThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ cub::Uninitialized<Owner> found;
  int total = 0;
  for (int request = threadIdx.x; request - threadIdx.x < p.batch; request += kChooseThreads) {
    Owner owner{request, 0, request < p.batch ? p.plans[request] : RequestPlan{}};
    int more;
    Scan(scan).ExclusiveSum(owner.plan.rows, owner.first_row, more);
    owner.first_row += total, total += more;
    const bool is_it = is_wanted(owner);
    if (is_it) found.Alias() = owner;
    if (__syncthreads_or(is_it)) return found.Alias();
  }
  return {};
}

// Writes all of a request's results but its new tokens.
__device__ void finish_request(const Work& p, int request) {
  const Owner owner = find_owner(p, [&](const Owner& some) { return some.request == request; });
  const bool succeeds = owner.succeeds(p);
  const int slots = p.nodes - 1, kept = succeeds ? owner.plan.kept : 0,
            length = succeeds ? owner.plan.length : -1;
  for (int slot = threadIdx.x; slot < slots; slot += kChooseThreads) {
    if (slot < kept || slot >= length)
      p.new_ids[request * slots + slot] = slot < kept ? p.draft_ids[request * slots + slot] : -1;
  }
  if (threadIdx.x == 0) p.new_lens[request] = length;
}

// A block for each row, and then one for each request.
template <typename T, bool kDraws>
__global__ void __launch_bounds__(kChooseThreads, kDraws ? 1 : 2) eagle_choose_kernel(const Work p) {
  wait_for_earlier_kernel();
  const int row = blockIdx.x;
  if (row >= p.rows) return finish_request(p, row - p.rows);

  const int chunk = chunk_of_thread();
  const uint32_t order = chunk < p.chunks ? p.chunk_orders[int64_t{row} * p.chunks + chunk] : 0;
  const Owner owner = find_owner(
      p, [&](const Owner& some) { return some.first_row <= row && row < some.first_row + some.plan.rows; });
  if (!owner.succeeds(p)) return;
  const RowPlan plan = p.row_plans[owner.request * p.nodes + row - owner.first_row];

  const ScoreRow<T, kDraws> scores(p, row);
  const bool has_tokens = chunk < p.chunks && scores.start_of(chunk) < p.vocabulary;
  int32_t* tokens = p.new_ids + owner.request * (p.nodes - 1) + owner.plan.kept + plan.slot;
  choose_tokens(scores, has_tokens ? token_rank(order, chunk) : 0, tokens, plan.count);
}

template <typename T, bool kDraws>
void launch_both(const EagleParams& params, Context& context) {
  Work p{params};
  const int64_t span = p.vocabulary + kFullPack<T> - 1;  // with the longest lead
  p.chunk_length = ceil_div(span, kMaxChunks * kChunkStep) * kChunkStep;
  p.chunks = ceil_div(span, p.chunk_length);

  const size_t row_plans = size_t(p.batch) * p.nodes, orders = size_t(p.rows) * p.chunks;
  p.row_plans = static_cast<RowPlan*>(context.scratch(
      row_plans * sizeof(RowPlan) + p.batch * sizeof(RequestPlan) + orders * sizeof(uint32_t)));
  p.plans = reinterpret_cast<RequestPlan*>(p.row_plans + row_plans);
  p.chunk_orders = reinterpret_cast<uint32_t*>(p.plans + p.batch);

  const cudaStream_t stream = stream_of(context);
  launch(eagle_survey_kernel<T, kDraws>, p.batch + p.rows * ceil_div(p.chunks, kSurveyWarps), kSurveyThreads,
         stream, p, tree_shared_bytes(p.nodes));
  launch(eagle_choose_kernel<T, kDraws>, int64_t{p.rows} + p.batch, kChooseThreads, stream, p, 0,
         Start::kEarly);
}

}  // namespace

void eagle_draft_cuda(const EagleParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    p.rand_sample ? launch_both<T, true>(p, context) : launch_both<T, false>(p, context);
  });
}

}  // namespace ortops
