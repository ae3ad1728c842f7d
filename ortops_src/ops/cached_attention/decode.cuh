// Few tokens. A block takes one kv head, 16 of the rows that share it (a row is one head of one token), and a
// split of the slots. It writes the new tokens in its split, and each warp then streams its own tiles of
// keys. Blocks of other rows may write the same slots meanwhile, with the same bits.
#pragma once

#include "ops/attention/scores.cuh"
#include "ops/attention/sm80_products.cuh"
#include "ops/cached_attention/heads.cuh"
#include "ops/cached_attention/partial.cuh"
#include "ops/cached_attention/visibility.cuh"

namespace ortops::cuda {

struct DecodeWork : CachedAttentionParams {
  int group;      // query heads to a kv head
  int row_tiles;  // of a kv head
  Splits splits;
};

template <typename T, int kDim>
struct DecodeTiling {
  static constexpr int kRowBytes = kDim * sizeof(T), kKeys = 16, kRows = 16;
  static constexpr int kWarps = kRowBytes <= 256 ? 4 : kRowBytes <= 512 ? 2 : 1, kThreads = 32 * kWarps;
  static constexpr int kStages = kRowBytes <= 128 ? 3 : 2;
  static constexpr int kRound = kWarps * kKeys;  // a split's length is a multiple of this
  using Warp = Tiling<T, kDim, 1, 1, kKeys, 1, kStages>;

  struct Shared {
    T q[kRows][Warp::kPitch];
    union {
      struct {
        T k[kKeys][Warp::kPitch], v[kKeys][Warp::kPitch];
      } stages[kStages];
      struct {
        float values[kRows][kDim + 8];
        float2 levels_and_sums[kRows];
      } result;
    } warps[kWarps];
    TreeBits tree;
  };
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
};

template <typename T, int kDim>
class DecodeBlock {
  using Tile = DecodeTiling<T, kDim>;
  using Warp = typename Tile::Warp;
  using Part = HeadPart<T, kDim>;
  static constexpr int kKeys = Tile::kKeys, kRows = Tile::kRows, kStages = Tile::kStages;

 public:
  // Blocks that read adjacent memory are adjacent: the kv heads of the same slots.
  __device__ DecodeBlock(const DecodeWork& p, typename Tile::Shared& shared) : p(p), shared(shared) {
    unsigned index = blockIdx.x;
    kv_head = index % p.kv_heads, index /= p.kv_heads;
    first_row = index % p.row_tiles * kRows, index /= p.row_tiles;
    split = index % p.splits.count, batch = index / p.splits.count;
  }

  __device__ __forceinline__ void compute() {
    run = find_run(p, batch);
    choose_slots();
    if (p.ancestors) shared.tree.read(p, run, batch, [&](int row) { return token_of(row); });
    const bool writes = max(begin, run.slot) < end;
    if (writes) write_new_tokens();
    if (writes || p.ancestors) __syncthreads();
    unrolled<kStages - 1>([&](int stage) { fetch(first_key() + stage * Tile::kRound, stage); });
    read_queries();
    __syncthreads();
    attend();
    __syncthreads();
    combine_warps();
  }

 private:
  __device__ __forceinline__ int token_of(int row) const { return (first_row + row) / p.group; }
  __device__ __forceinline__ int head_of(int row) const {
    return kv_head * p.group + (first_row + row) % p.group;
  }
  __device__ __forceinline__ int first_key() const { return begin + warp * kKeys; }

  // The split depends on the slots in use, and not on the cache's size, and so does the result.
  __device__ __forceinline__ void choose_slots() {
    const int first = max(token_of(0), run.first), last = min(token_of(kRows - 1), run.first + run.count - 1);
    if (first > last) return;
    const int all_end = run.slot_of(last) + 1;
    const int all_begin =
        p.window ? max((p.ancestors ? run.tree_start(p) : run.slot_of(first)) + 1 - p.window, 0) : 0;
    const int rounds = (all_end - all_begin + Tile::kRound - 1) / Tile::kRound;
    const int span = (rounds + p.splits.count - 1) / p.splits.count * Tile::kRound;
    begin = all_begin + split * span, end = min(begin + span, all_end);
  }

  __device__ __forceinline__ void write_new_tokens() const {
    const int first = max(begin, run.slot), parts = 2 * (end - first);  // a key and a value for each slot
    for (int done = 0; done < parts; done += Tile::kThreads / Part::kLanes) {
      const int mine = done + threadIdx.x / Part::kLanes, slot = first + mine / 2, is_value = mine % 2;
      const Part part(p, mine < parts, batch, run.first + slot - run.slot,
                      p.heads + is_value * p.kv_heads + kv_head);
      if (mine < parts) part.store_to(slot_in<T>(is_value ? p.v : p.k, p, batch, slot, kv_head));
    }
  }

  __device__ __forceinline__ void read_queries() const {
    if (begin >= end) return;
#pragma unroll 2
    for (int row = threadIdx.x / Part::kLanes; row < kRows; row += Tile::kThreads / Part::kLanes)
      Part(p, run.has(token_of(row)), batch, token_of(row), head_of(row)).store_padded(shared.q[row]);
  }

  // Only what is seen: other slots may hold NaN, which a weight of 0 would not remove.
  __device__ __forceinline__ void fetch(int key, int stage) const {
    if (key < end) {
      Bits wanted = Bits<kKeys>::below(end - key);
      if (const int mine = key + threadIdx.x % 32; p.ancestors)
        wanted.words[0] =
            __ballot_sync(~0u, mine < end && shared.tree.any_row_sees(mine - run.tree_start(p)));
      auto& tiles = shared.warps[warp].stages[stage];
      start_copy<Warp>(tiles.k[0], slot_in<T>(p.k, p, batch, key, kv_head), p.k.token_stride, p.head_size,
                       wanted);
      start_copy<Warp>(tiles.v[0], slot_in<T>(p.v, p, batch, key, kv_head), p.v.token_stride, p.head_size,
                       wanted);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ __forceinline__ RowView view_of(int row) const {
    const int slot = run.slot_of(token_of(row));
    return {row, head_of(row), run.has(token_of(row)) ? min(slot, end - 1) : -1,
            p.ancestors ? run.tree_start(p) - 1 + shared.tree.depth(row) : slot};
  }

  // Leaves the warp's share in the memory of its stages.
  __device__ __forceinline__ void attend() const {
    const RowView views[2] = {view_of(fragment_row(0)), view_of(fragment_row(1))};
    const bool is_plain = !p.ancestors && !p.softcap && !p.alibi_slopes && !p.distance_bias;
    auto& mine = shared.warps[warp];
    Fragment<kDim> result[1] = {};
    RunningSoftmax<false> softmax;
    float sums[2] = {};
    for (int key = first_key(), stage = 0; key < end; key += Tile::kRound, stage = (stage + 1) % kStages) {
      fetch(key + (kStages - 1) * Tile::kRound, (stage + kStages - 1) % kStages);
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      __syncwarp();
      Fragment<kKeys> scores[1] = {};
      Products<Warp>::add_scores(shared.q[0], mine.stages[stage].k[0], scores);
      const auto rescore = [&](auto score_of) {
        scores[0].for_all([&](float& score, int half, int eight, int odd) {
          score = score_of(views[half], key + 8 * eight + fragment_col() + odd, score);
        });
      };
      if (is_plain) {
        rescore([&](const RowView& view, int slot, float product) {
          return slot <= view.last && (!p.window || view.reach - slot < p.window) ? product * p.scale
                                                                                  : -INFINITY;
        });
      } else {
        rescore([&](const RowView& view, int slot, float product) {
          return view.score(p, p.ancestors ? &shared.tree : nullptr, run.tree_start(p), slot, product);
        });
      }
      if (__any_sync(~0u, softmax.raise(p, scores[0]))) softmax.rescale(result[0]);
      unrolled<2>([&](int half) { sums[half] = softmax.weigh(p, half, softmax.shift(half), scores[0]); });
      Products<Warp>::add_values(scores, mine.stages[stage].v[0], result);
      __syncwarp();
    }

    unrolled<2>([&](int half) {
      float sum = sums[half];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      const int row = fragment_row(half);
      if (fragment_col() == 0)
        mine.result.levels_and_sums[row] = {sum == 0 ? -INFINITY : softmax.shift(half), sum};
      unrolled<kDim / 8>([&](int eight) {
        *reinterpret_cast<float2*>(&mine.result.values[row][Products<Warp>::result_col(eight)]) = {
            result[0].at(half, eight, 0), result[0].at(half, eight, 1)};
      });
    });
  }

  __device__ __forceinline__ void combine_warps() const {
    constexpr int kPacks = kDim / 4;
    const int rows = min(kRows, p.queries * p.group - first_row), packs = p.head_size / 4;
    for (int index = threadIdx.x; index < rows * kPacks; index += Tile::kThreads) {
      const int row = index / kPacks, pack = index % kPacks;
      if (pack >= packs) continue;
      Partial total;
      if (run.has(token_of(row))) {  // or a NaN in another row's values would reach this one
        for (const auto& each : shared.warps)
          total.add(reinterpret_cast<const float4*>(each.result.values[row])[pack],
                    each.result.levels_and_sums[row]);
      }
      const int64_t y_row = (int64_t{batch} * p.queries + token_of(row)) * p.heads + head_of(row);
      if (p.splits.count == 1) {
        total.finish(static_cast<T*>(p.y.data) + y_row * p.head_size + 4 * pack);
      } else {
        const int64_t share = y_row * p.splits.count + split;
        p.splits.values[share * packs + pack] = total.values;
        if (pack == 0) p.splits.levels_and_sums[share] = {total.level, total.sum};
      }
    }
  }

  const DecodeWork& p;
  typename Tile::Shared& shared;
  const int warp = threadIdx.x / 32;
  int batch, kv_head, first_row, split;
  Run run;
  int begin = 0, end = 0;  // of the block's slots
};

template <typename T, int kDim>
__global__ void __launch_bounds__(DecodeTiling<T, kDim>::kThreads)
    decode_attention_kernel(const __grid_constant__ DecodeWork p) {
  extern __shared__ uint4 decode_memory[];
  DecodeBlock<T, kDim> block(p, *reinterpret_cast<typename DecodeTiling<T, kDim>::Shared*>(decode_memory));
  take_turn();
  block.compute();
}

template <typename T, int kDim>
void launch_decode(const CachedAttentionParams& p, Context& context) {
  using Tile = DecodeTiling<T, kDim>;
  constexpr int kBlocksEach = 2;  // of a multiprocessor
  DecodeWork work{p, p.heads / p.kv_heads};
  work.row_tiles = ceil_div(int64_t{p.queries} * work.group, Tile::kRows);
  const int64_t unsplit = int64_t{p.batch} * p.kv_heads * work.row_tiles;
  const int64_t most_slots = p.window ? std::min(p.keys, p.window + p.queries + p.tree) : p.keys;
  const int64_t room = kBlocksEach * device_attribute(cudaDevAttrMultiProcessorCount) / unsplit;
  Splits& splits = work.splits;
  splits.count = std::clamp<int64_t>(std::min(room, ceil_div(most_slots, Tile::kRound)), 1, kMostSplits);

  const int64_t rows = int64_t{p.batch} * p.queries * p.heads, packs = p.head_size / 4;
  if (const int64_t shares = rows * splits.count; splits.count > 1) {
    splits.values = static_cast<float4*>(context.scratch(shares * (packs * sizeof(float4) + sizeof(float2))));
    splits.levels_and_sums = reinterpret_cast<float2*>(splits.values + shares * packs);
  }
  launch(decode_attention_kernel<T, kDim>, unsplit * splits.count, Tile::kThreads, stream_of(context), work,
         sizeof(typename Tile::Shared), Start::kEarly);
  if (splits.count > 1) launch_merge<T>(splits, p.y.data, rows, packs, stream_of(context));
}

}  // namespace ortops::cuda
