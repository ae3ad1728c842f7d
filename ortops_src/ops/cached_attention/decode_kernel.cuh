// Decode (few tokens). A block takes one kv head, 16 of the rows that share it (a row is one head of one
// token), and a split of the slots. It writes the new tokens in its split, unless they are a tree or the
// cache has 8 bits, and each warp then streams its own tiles of keys. Blocks of other rows may write the same
// slots meanwhile, with the same bits.
#pragma once

#include <cooperative_groups.h>

#include "core/cuda/async_copy.cuh"
#include "core/cuda/cluster.cuh"
#include "core/cuda/shared_memory.cuh"
#include "ops/attention/scores.cuh"
#include "ops/attention/sm80_mma.cuh"
#include "ops/cached_attention/balance.cuh"
#include "ops/cached_attention/coded_tile.cuh"
#include "ops/cached_attention/codes.h"
#include "ops/cached_attention/heads.cuh"
#include "ops/cached_attention/partial.cuh"
#include "ops/cached_attention/visibility.cuh"

namespace ortops::cuda {

// Who adds up a row's splits. Their blocks can, if they are one cluster, or if the whole grid runs at once.
enum class Merge { kNone, kInCluster, kInGrid, kByKernel };

struct DecodeWork : CachedAttentionParams {
  int most_tokens;  // of a sequence; prefill takes the longer ones
  int group;        // GQA: query heads to a kv head
  int row_tiles;    // of a kv head
  int stages;       // of a warp
  Splits splits;
  Balance balance;              // in place of splits.count, where it has shares
  int short_shift, long_shift;  // log2 of the splits that have keys: up to kShortSlots in use, and beyond
  Merge merge;
  int prefetch_bytes;   // of each cache, for each block; with a block table, any but 0
  float evicted_first;  // from L2, as a share of what it has read
  PlacedTree placed;    // with ancestors, or with an 8-bit cache
};

constexpr int kShortSlots = 4096;

template <typename Element, int kPaddedDim, int kMostWarps = 4>
struct DecodeTiling {
  using T = Element;
  using Stored = T;  // in the KV cache
  static constexpr bool kHasCodes = false;
  static constexpr int kDim = kPaddedDim;
  static constexpr int kRowBytes = kDim * sizeof(T), kKeys = 16, kRows = 16, kMostStages = 3;
  static constexpr int kWarps = kRowBytes <= 256 ? kMostWarps : kRowBytes <= 512 ? 2 : 1;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kRound = kWarps * kKeys;  // a split's length is a multiple of this
  static constexpr int kPacks = kDim / 4;        // of a row's result
  using Warp = Tiling<T, kDim, 1, 1, kKeys, 1, 1>;

  union Stage {
    struct {
      T k[kKeys][Warp::kPitch], v[kKeys][Warp::kPitch];
    };
    float result[kRows][kDim + 8];  // a warp's share, in its first stage
  };

  // A warp's two GEMMs.
  struct Mma {
    const T* q;
    __device__ __forceinline__ Mma(const T* q, float*) : q(q) {}
    __device__ __forceinline__ void add_scores(const Stage& tile, Fragment<kKeys> (&scores)[1]) const {
      WarpMma<Warp>::add_scores(q, tile.k[0], scores);
    }
    __device__ __forceinline__ void add_values(Fragment<kKeys> (&weights)[1], const Stage& tile,
                                               Fragment<kDim> (&result)[1]) const {
      WarpMma<Warp>::add_values(weights, tile.v[0], result);
    }
    static __device__ __forceinline__ void store_row(float* row, Fragment<kDim>& result, int half) {
      unrolled<kDim / 8>([&](int eight) {
        *reinterpret_cast<float2*>(row + WarpMma<Warp>::result_col(eight)) = {result.at(half, eight, 0),
                                                                              result.at(half, eight, 1)};
      });
    }
  };

  // After this come the stages, [stages, kWarps], and then a cluster's shares.
  struct alignas(16) Shared {
    T q[kRows][Warp::kPitch];
    float2 levels_and_sums[kWarps][kRows];
    int tokens[kRows], heads[kRows];
    int unread[32];  // what prefetch_indices copies
    Inbox inbox;
    TreeBits tree;
  };

  // A block adds up the shares of every splits-th pack.
  static __host__ __device__ int received_shares(int rows) { return rows * kPacks; }

  static constexpr int shared_bytes(int stages, int shares) {
    return sizeof(Shared) + stages * kWarps * sizeof(Stage) + shares * (sizeof(float4) + sizeof(float2));
  }
};

// For an 8-bit cache. Its tiles are half as large, so a Stage holds those of two stages. More warps hide
// the time that the codes take to widen.
template <typename T, int kDim, typename Plain = DecodeTiling<T, kDim, sizeof(T) == 2 ? 6 : 4>>
struct CodedTiling : Plain {
  using Stored = uint8_t;
  using Mma = CodedMma<typename Plain::Warp>;
  static constexpr bool kHasCodes = true;
  static constexpr int kMostStages = sizeof(T) == 2 ? 4 : 2;

  union Overlaid {
    CodedTile<T, kDim> tiles[2];
    float result[Plain::kRows][kDim + 8];
  };
  struct Apart {  // fp32 widens each tile into the result's memory
    CodedTile<T, kDim> tiles[2];
    float result[Plain::kRows][kDim + 8];
  };
  using Stage = std::conditional_t<sizeof(T) == 2, Overlaid, Apart>;

  static constexpr int shared_bytes(int stages, int shares) {
    return Plain::shared_bytes(0, shares) + (stages + 1) / 2 * Plain::kWarps * sizeof(Stage);
  }
};

// The first two have no soft cap and no bias. A tree's window then spans all of it, so only marks count
// there.
enum class Scores { kOfChain, kOfTree, kOfAny };

template <typename Tile, Scores kScores>
class DecodeBlock {
  static constexpr int kDim = Tile::kDim;
  using T = typename Tile::T;
  using Stored = typename Tile::Stored;
  using Warp = typename Tile::Warp;
  using Part = HeadPart<T, kDim>;
  static constexpr int kKeys = Tile::kKeys, kRows = Tile::kRows, kPacks = Tile::kPacks;

 public:
  __device__ DecodeBlock(const DecodeWork& p, typename Tile::Shared& shared) : p(p), shared(shared) {
    unsigned index = blockIdx.x;
    split = index % p.splits.count, index /= p.splits.count;
    kv_head = index % p.kv_heads, index /= p.kv_heads;
    first_row = index % p.row_tiles * kRows, batch = index / p.row_tiles;
    rows = pinned(min(kRows, p.most_tokens * p.group - first_row));
    batch = pinned(batch), kv_head = pinned(kv_head), split = pinned(split);
    keys = pinned(static_cast<Stored*>(p.k.data) + kv_head * p.head_size);
    values = pinned(static_cast<Stored*>(p.v.data) + kv_head * p.head_size);
  }

  // What needs no input.
  __device__ __forceinline__ void prepare() const {
    if (threadIdx.x < kRows) {
      shared.tokens[threadIdx.x] = (first_row + threadIdx.x) / p.group;
      shared.heads[threadIdx.x] = kv_head * p.group + (first_row + threadIdx.x) % p.group;
    }
    if (p.prefetch_bytes) prefetch_caches();
    for (int at = rows * Warp::kPitch + threadIdx.x * kFullPack<T>; at < kRows * Warp::kPitch;
         at += Tile::kThreads * kFullPack<T>)
      store(shared.q[0] + at, Pack<T, kFullPack<T>>{});
    if (p.merge == Merge::kInCluster)
      shared.inbox.open(Tile::received_shares(rows) * (sizeof(float4) + sizeof(float2)));
    __syncthreads();
  }

  __device__ __forceinline__ void compute() {
    if (p.balance.shares) {
      const Share share = p.balance.shares[batch];
      item = batch, batch = share.row, split = share.split, share_count = share.count;
    }
    if (p.paging.table) prefetch_indices();
    const bool is_sound = has_sound_bounds(p);
    if constexpr (Tile::kHasCodes) {
      start_on_codes(is_sound);
      if (!share_count) return;
    } else {
      if (p.row_starts) fill_rowless(is_sound);
      if (!share_count) return;
      find_slots(is_sound);
      start_stages();
      if (begin < end) has_tree() ? read_queries() : place_heads();
    }
    __syncthreads();
    attend();
    __syncthreads();
    combine_warps();
    if (p.merge == Merge::kInCluster || p.merge == Merge::kInGrid) combine_splits();
  }

 private:
  __device__ __forceinline__ void find_slots(bool is_sound) {
    run = find_run(p, batch, 0, is_sound ? p.most_tokens : 0);
    if (has_tree()) {
      shared.tree.read(p.placed.bits + int64_t{run.start} * kTreeWords, run.size, shared.tokens, rows);
      __syncthreads();
    }
    choose_slots();
  }

  __device__ __forceinline__ void start_stages() const {
#pragma unroll 1
    for (int stage = 0; stage < p.stages; ++stage) {
      const int key = first_key() + stage * Tile::kRound;
      fetch(key, block_of(key), stage);
    }
  }

  // The kernel before this one writes the queries, a tree's mask and the new slots. All else is read beside
  // it.
  __device__ __forceinline__ void start_on_codes(bool is_sound) {
    if (has_tree()) wait_for_earlier_kernel();
    if (share_count) {
      find_slots(is_sound);
      if (min(end, begin + p.stages * Tile::kRound) > run.slot) wait_for_earlier_kernel();
      start_stages();
    }
    wait_for_earlier_kernel();
    if (begin < end) read_queries();
    fill_rowless(is_sound);
  }

  __device__ __forceinline__ void fill_rowless(bool is_sound) const {
    fill_tokens_from(is_sound ? p.row_starts[p.batch] : 0, is_sound ? 0 : ~0u);
  }

  // A prefetch to L2 does no harm, whatever the earlier kernel writes. So the lengths and the block table
  // that steer it may be stale.
  __device__ __forceinline__ void prefetch_caches() const {
    const auto prefetch = [&](int64_t start, int bytes) {
#if __CUDA_ARCH__ >= 900
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                       static_cast<char*>((threadIdx.x % 2 ? p.v : p.k).data) + start),
                   "r"(bytes));
#endif
    };
    if (!p.paging.table) {
      const int64_t start = int64_t{p.prefetch_bytes} * blockIdx.x;
      const int bytes = min(int64_t{p.prefetch_bytes}, p.cache_bytes - start);
      if (threadIdx.x < 2 && bytes > 0) prefetch(start, bytes);
      return;
    }
    const int peers = gridDim.x / p.batch, slot_bytes = p.k.token_stride * sizeof(Stored);
    const int slot = (blockIdx.x - batch * peers + threadIdx.x / 2 * peers) * kKeys;
    if (threadIdx.x >= 32 || slot >= p.keys) return;
    const int place = p.paging.place_in(__ldcg(p.paging.entry_of(batch, slot)), slot);
    if ((slot < __ldcg(p.cache_lengths + batch)) & (place >= 0))
      prefetch(int64_t{place} * slot_bytes, kKeys * slot_bytes);
  }

  // Or their latencies would follow that of the row's bounds. Rows of equal sizes have their positions here.
  __device__ __forceinline__ void prefetch_indices() const {
    const int entry = 8 * (threadIdx.x - 2);  // one in each 32 bytes
    const int32_t* from = p.cache_lengths + batch;
    if (threadIdx.x == 1) from = p.positions + min(int64_t{batch} * p.most_tokens, int64_t{p.tokens - 1});
    if (threadIdx.x > 1) from = p.paging.entry_of(batch, 0) + min(entry, p.paging.width - 1);
    if (threadIdx.x < 32 && entry < p.paging.width + 7 && p.paging.width)
      asm volatile(
          "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared.unread + threadIdx.x)),
          "l"(from));
  }

  // For the tokens that no row has. All blocks share them.
  __device__ __forceinline__ void fill_tokens_from(int first, uint32_t word) const {
    constexpr int kWidth = kFullPack<T>;
    const int64_t thread = int64_t{blockIdx.x} * Tile::kThreads + threadIdx.x;
#pragma unroll 1
    for (int64_t at = first * p.y.token_stride + thread * kWidth; at < p.tokens * p.y.token_stride;
         at += int64_t{gridDim.x} * Tile::kThreads * kWidth)
      *reinterpret_cast<uint4*>(static_cast<T*>(p.y.data) + at) = {word, word, word, word};
  }

  __device__ __forceinline__ auto& stage_of(int of_warp, int stage) const {
    return reinterpret_cast<typename Tile::Stage*>(&shared + 1)[stage * Tile::kWarps + of_warp];
  }
  __device__ __forceinline__ auto& tile_of(int stage) const {
    if constexpr (Tile::kHasCodes) {
      return stage_of(warp, stage / 2).tiles[stage % 2];
    } else {
      return stage_of(warp, stage);
    }
  }
  __device__ __forceinline__ float4* received_values() const {
    return reinterpret_cast<float4*>(&stage_of(0, Tile::kHasCodes ? (p.stages + 1) / 2 : p.stages));
  }
  __device__ __forceinline__ float2* received_levels_and_sums() const {
    return reinterpret_cast<float2*>(received_values() + Tile::received_shares(rows));
  }
  __device__ __forceinline__ int64_t y_row(int row) const {
    return int64_t{run.start + token_of(row)} * p.heads + head_of(row);
  }
  __device__ __forceinline__ int share_in_grid(int row, int of_split) const {
    return (blockIdx.x - split) * kRows + row * p.splits.count + of_split;
  }
  __device__ __forceinline__ T* y_at(int row, int pack) const {
    return static_cast<T*>(p.y.data) + y_row(row) * p.head_size + 4 * pack;
  }
  __device__ __forceinline__ int token_of(int row) const { return shared.tokens[row]; }
  __device__ __forceinline__ int head_of(int row) const { return shared.heads[row]; }
  __device__ __forceinline__ bool has_tree() const {
    return kScores == Scores::kOfTree || (kScores == Scores::kOfAny && p.ancestors);
  }
  __device__ __forceinline__ int first_key() const { return begin + warp * kKeys; }

  // The split depends on the slots in use, and not on the cache's size, and so does the result.
  __device__ __forceinline__ void choose_slots() {
    const int first = max(token_of(0), run.first), last = min(token_of(kRows - 1), run.first + run.count - 1);
    if (first > last) return;
    first_seen = run.first_seen(p, first);
    const int all_begin = first_seen & -kKeys, all_end = run.end_seen(p, last);  // a tile is in one block
    const unsigned last_round = unsigned(all_end - all_begin - 1) / Tile::kRound;
    const int shift = all_end - all_begin <= kShortSlots ? p.short_shift : p.long_shift;
    const int span = ((share_count > 1 ? last_round / share_count : last_round >> shift) + 1) * Tile::kRound;
    begin = all_begin + split * span, end = min(begin + span, all_end);
  }

  __device__ __forceinline__ void read_queries() const {
    constexpr int kWidth = kFullPack<T>, kRowPacks = kDim / kWidth;
#pragma unroll 2
    for (unsigned index = threadIdx.x; index < rows * kRowPacks; index += Tile::kThreads) {
      const int row = index / kRowPacks, col = index % kRowPacks * kWidth;
      const T* from = static_cast<const T*>(p.placed.q) + y_row(row) * p.head_size + col;
      const bool exists = col < p.head_size && token_of(row) < run.size;
      store(shared.q[row] + col, exists ? load<kWidth>(from) : Pack<T, kWidth>{});
    }
  }

  // The queries go to shared memory, and the split's new keys and values to the KV cache. The first fetches
  // did not wait for those, so they also replace what these brought.
  __device__ __forceinline__ void place_heads() const {
    const int first_new = max(begin, run.slot), parts = rows + 2 * max(end - first_new, 0);
#pragma unroll 1
    for (int done = 0; done < parts; done += Tile::kThreads / Part::kLanes) {
      const int mine = done + threadIdx.x / Part::kLanes, is_value = (mine - rows) % 2;
      const int slot = first_new + (mine - rows) / 2;
      const bool is_query = mine < rows;
      const Part part(p, is_query ? run.has(token_of(mine)) : mine < parts,
                      run.start + (is_query ? token_of(mine) : run.first + slot - run.slot),
                      is_query ? head_of(mine) : p.heads + is_value * p.kv_heads + kv_head);
      if (done == 0 && parts > rows && first_new - begin < p.stages * Tile::kRound) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
      }
      if (is_query) part.store_padded(shared.q[mine]);
      if (is_query || mine >= parts) continue;
      if (const int stored = place_of(p, batch, slot); stored >= 0)
        part.store_to((is_value ? values : keys) + stored * p.k.token_stride);
      const int place = slot - begin;
      if (place >= p.stages * Tile::kRound) continue;
      auto& tiles = stage_of(place / kKeys % Tile::kWarps, place / Tile::kRound);
      part.store_to((is_value ? tiles.v : tiles.k)[place % kKeys]);
    }
  }

  __device__ __forceinline__ void wait_for_oldest_fetch() const {
    wait_for_copies<Tile::kMostStages - 1, 0>(p.stages - 1);
    __syncwarp();
  }

  // An 8-bit cache's entry in its block table, which can then be read a tile's MMAs before the fetch.
  // The same would slow the loop of a large 16-bit cache by 7%.
  __device__ __forceinline__ int block_of(int key) const {
    return Tile::kHasCodes && key < end ? *p.paging.entry_of(batch, key) : 0;
  }

  // Only what is seen: other slots may hold NaN, which a weight of 0 would not remove.
  __device__ __forceinline__ void fetch(int key, int block, int stage) const {
    if (key < end) {
      Bits wanted = Bits<kKeys>::below(end - key);
      if (const int mine = key + threadIdx.x % 32; has_tree())
        wanted.words[0] =
            __ballot_sync(~0u, mine < end && shared.tree.any_row_sees(mine - run.tree_start(p)));
      const int place = Tile::kHasCodes ? p.paging.place_in(block, key) : place_of(p, batch, key);
      wanted = wanted.from(place < 0 ? kKeys : first_seen - key);
      start_tile(tile_of(stage), max(place, 0), wanted.words[0]);
    }
    commit_copies();
  }

  // From the slot at `place` on. Those without a bit in `wanted` become zeros.
  template <typename Tiles>
  __device__ __forceinline__ void start_tile(Tiles& tiles, int place, uint32_t wanted) const {
    if constexpr (Tile::kHasCodes) {
      // The other kv heads' blocks read the same sectors, so the scales stay in L2.
      if (const int key = threadIdx.x % 32; key < kKeys) {
        start_small_copy<2 * sizeof(T)>(
            tiles.scales + key, static_cast<const T*>(p.codes.scales) + scales_at(p, place + key, kv_head),
            wanted >> key & 1);
      }
      if (p.head_size % 16) return start_narrow_tile(tiles, place, wanted);
    }
    using Rows = Tiling<Stored, kDim, 1, 1, kKeys, 1, 1>;
    const RowCover<Rows, 32> cover;
    const uint32_t to = shared_address(tiles.k[cover.row] + cover.col);
    const int64_t from = (place + cover.row) * p.k.token_stride + cover.col;
    uint64_t policy;
    if (p.evicted_first > 0) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, %1;" : "=l"(policy) : "f"(p.evicted_first));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    unrolled<2 * kKeys / cover.kRowStep>([&](int i) {
      const int row = i * cover.kRowStep;  // of the keys' tile and the values' together
      unrolled<kDim / cover.kColStep>([&](int part) {
        const int col = part * cover.kColStep;
        const uint32_t reads = cover.col + col < p.head_size ? wanted >> cover.row & 1 << row % kKeys : 0;
        asm volatile(
            "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B "
            "[%0], [%1], 16, skip, %3; }" ::"r"(to + uint32_t((row * Rows::kPitch + col) * sizeof(Stored))),
            "l"((row < kKeys ? keys : values) + from + row % kKeys * p.k.token_stride + col), "r"(reads),
            "l"(policy));
      });
    });
  }

  // For heads of codes that start off 16-byte boundaries.
  template <typename Tiles>
  __device__ __forceinline__ void start_narrow_tile(Tiles& tiles, int place, uint32_t wanted) const {
    const int key = threadIdx.x % kKeys, is_value = threadIdx.x % 32 / kKeys;
    const Stored* from = (is_value ? values : keys) + (place + key) * p.k.token_stride;
#pragma unroll 1
    for (int col = 0; col < kDim; col += 8)
      start_small_copy<8>((is_value ? tiles.v : tiles.k)[key] + col, from + col,
                          col < p.head_size && wanted >> key & 1);
  }

  __device__ __forceinline__ RowView view_of(int row) const {
    const int slot = run.slot_of(token_of(row));
    return {row, head_of(row), run.has(token_of(row)) ? min(slot, end - 1) : -1,
            has_tree() && run.is_tree(p) ? run.tree_start(p) - 1 + shared.tree.depth(row) : slot};
  }

  // Leaves the warp's share in the memory of its stages.
  __device__ __forceinline__ void attend() const {
    const RowView views[2] = {view_of(fragment_row(0)), view_of(fragment_row(1))};
    const typename Tile::Mma mma(shared.q[0], stage_of(warp, 0).result[0]);
    Fragment<kDim> result[1] = {};
    OnlineSoftmax<false> softmax;
    float sums[2] = {};
    const int window = p.window ? p.window : INT_MAX;
    for (int key = first_key(), stage = 0; key < end;
         key += Tile::kRound, stage = stage + 1 == p.stages ? 0 : stage + 1) {
      const int later = key + p.stages * Tile::kRound, block = block_of(later);
      wait_for_oldest_fetch();
      Fragment<kKeys> scores[1] = {};
      mma.add_scores(tile_of(stage), scores);
      uint32_t marks[2] = {~0u, ~0u};
      if constexpr (kScores == Scores::kOfTree)
        unrolled<2>(
            [&](int half) { marks[half] = shared.tree.seen_from(views[half].row, key - run.tree_start(p)); });
      scores[0].for_all([&](float& score, int half, int eight, int odd) {
        const RowView& view = views[half];
        const int place = 8 * eight + fragment_col() + odd, slot = key + place;
        if constexpr (kScores == Scores::kOfAny) {
          score = view.score(p, has_tree() ? &shared.tree : nullptr, run.tree_start(p), slot, score);
        } else {
          const bool is_marked = kScores == Scores::kOfChain || marks[half] >> place & 1;
          score =
              (slot <= view.last) & (view.reach - slot < window) & is_marked ? score * p.scale : -INFINITY;
        }
      });
      if (__any_sync(~0u, softmax.raise(p, scores[0]))) softmax.rescale(result[0]);
      unrolled<2>([&](int half) { sums[half] = softmax.weigh(p, half, softmax.shift(half), scores[0]); });
      mma.add_values(scores, tile_of(stage), result);
      __syncwarp();
      fetch(later, block, stage);
    }

    unrolled<2>([&](int half) {
      float sum = sums[half];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      const int row = fragment_row(half);
      if (fragment_col() == 0)
        shared.levels_and_sums[warp][row] = {sum == 0 ? -INFINITY : softmax.shift(half), sum};
      mma.store_row(stage_of(warp, 0).result[row], result[0], half);
    });
  }

  __device__ __forceinline__ void combine_warps() const {
    const int packs = p.head_size / 4;
    for (unsigned index = threadIdx.x; index < rows * kPacks; index += Tile::kThreads) {
      const int row = index / kPacks, pack = index % kPacks;
      Partial total;
      if (run.has(token_of(row))) {  // or a NaN in another row's values would reach this one
        unrolled<Tile::kWarps>([&](int each) {
          total.add(reinterpret_cast<const float4*>(stage_of(each, 0).result[row])[pack],
                    shared.levels_and_sums[each][row]);
        });
        if (p.sinks && split == 0) total.add({}, {p.sinks[head_of(row)], 1});
      }
      if (p.merge == Merge::kInCluster) {
        const unsigned owner = index & (p.splits.count - 1), place = index - owner + split;
        shared.inbox.send(owner, received_values() + place, total.values);
        shared.inbox.send(owner, received_levels_and_sums() + place, float2{total.level, total.sum});
      } else if (pack >= packs || token_of(row) >= run.size) {
        continue;
      } else if (p.merge == Merge::kNone && share_count == 1) {
        total.finish(y_at(row, pack));
      } else {
        const int64_t share = share_count > 1
                                  ? (int64_t{item} * p.most_tokens + token_of(row)) * p.heads + head_of(row)
                              : p.merge == Merge::kInGrid ? share_in_grid(row, split)
                                                          : y_row(row) * p.splits.count + split;
        p.splits.values[share * packs + pack] = total.values;
        if (pack == 0) p.splits.levels_and_sums[share] = {total.level, total.sum};
      }
    }
  }

  // A lane for each split of the block's packs.
  __device__ __forceinline__ void combine_splits() const {
    p.merge == Merge::kInCluster ? shared.inbox.wait() : cooperative_groups::this_grid().sync();
    const unsigned sender = threadIdx.x & (p.splits.count - 1);
    for (unsigned place = threadIdx.x; place - threadIdx.x % 32 < rows * kPacks; place += Tile::kThreads) {
      const unsigned index = place - sender + split, row = index / kPacks, pack = index % kPacks;
      const bool exists = row < rows && pack < p.head_size / 4 && token_of(row) < run.size;
      Partial total;
      if (exists && p.merge == Merge::kInCluster) {
        total = Partial::of(received_values()[place], received_levels_and_sums()[place]);
      } else if (exists) {
        const int share = share_in_grid(row, sender);
        total = Partial::of(__ldcg(p.splits.values + share * (p.head_size / 4) + pack),
                            __ldcg(p.splits.levels_and_sums + share));
      }
      total.add_lanes(p.splits.count);
      if (exists && sender == 0) total.finish(y_at(row, pack));
    }
  }

  const DecodeWork& p;
  typename Tile::Shared& shared;
  const int warp = threadIdx.x / 32;
  int batch, kv_head, first_row, rows, split;
  int item = 0, share_count = 1;  // with a balance: the block's share, and how many its sequence has
  Stored *keys, *values;          // of the kv head, in the cache's first slot
  Run run;
  int first_seen = 0;
  int begin = 0, end = 0;  // of the block's slots
};

template <typename Tile, Scores kScores>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kWarps > 4 ? 2 : 0)
    decode_attention_kernel(const __grid_constant__ DecodeWork p) {
  extern __shared__ uint4 decode_memory[];
  DecodeBlock<Tile, kScores> block(p, *reinterpret_cast<typename Tile::Shared*>(decode_memory));
  allow_early_start();
  block.prepare();
  Tile::kHasCodes ? see_ended_kernels() : wait_for_earlier_kernel();
  block.compute();
}

}  // namespace ortops::cuda
