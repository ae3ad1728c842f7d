// Which tiles of keys a block visits, and which of their scores count. Sets of keys are words of bits.
#pragma once

#include "core/cuda/fragment.cuh"
#include "ops/attention/schedule.cuh"

namespace ortops::cuda {

// The mask as the kernels read it.
struct TileMask {
  Broadcast any;   // bytes [batch, head, tile of queries, key]: whether a query of the tile sees the key
  Broadcast rows;  // bits [batch, head, query, word of 32 keys]; only where queries differ
};

// A mask that differs between queries takes a launch and scratch memory, an eighth of its own size.
TileMask prepare_mask(const AttentionParams& p, int tile_queries, Context& context);

// The lowest `count` bits, for any count.
__device__ __forceinline__ uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

template <int kCount>
struct Bits {
  static constexpr int kWords = (kCount + 31) / 32;
  uint32_t words[kWords];

  static __device__ __forceinline__ Bits below(int count) {
    Bits bits;
    unrolled<kWords>([&](int i) { bits.words[i] = low_bits(count - 32 * i); });
    return bits;
  }

  // Without those below `first`.
  __device__ __forceinline__ Bits from(int first) const {
    Bits bits;
    unrolled<kWords>([&](int i) { bits.words[i] = words[i] & ~low_bits(first - 32 * i); });
    return bits;
  }

  __device__ __forceinline__ bool all() const {
    uint32_t common = ~0u;
    unrolled<kWords>([&](int i) { common &= words[i]; });
    return common == ~0u;
  }
};

// What the masks leave to one tile of queries.
struct TileKeys {
  KeyRange some;         // all that any of its queries may see
  KeyRange every;        // what each of them sees, unless `any` rules it out
  const uint8_t* any;    // this tile's row of TileMask::any, or null
  int last_of_any;       // the highest index to read there
  const uint32_t* rows;  // this head's part of TileMask::rows, or null
  int words;             // of each of those rows

  static __device__ __forceinline__ TileKeys of(const AttentionParams& p, const TileMask& mask,
                                                const QueryTile& tile, int tile_queries) {
    const Sequence& sequence = tile.sequence;
    const KeyRange first = sequence.keys_of(p, tile.first);
    const KeyRange last = sequence.keys_of(p, min(tile.first + tile_queries, sequence.queries) - 1);
    TileKeys keys{{first.begin, last.end}, {last.begin, first.end}};
    if (mask.any.data) {
      keys.any = static_cast<const uint8_t*>(mask.any.data) +
                 mask.any.offset(sequence.index, tile.head, tile.first / tile_queries);
      keys.last_of_any = min(last.end, mask.any.keys) - 1;
    }
    if (mask.rows.data) {
      keys.rows =
          static_cast<const uint32_t*>(mask.rows.data) + mask.rows.offset(sequence.index, tile.head, 0);
      keys.words = mask.rows.keys;
      keys.every = {};
    }
    return keys;
  }

  // Most tiles of keys need no masking.
  template <int kKeys>
  __device__ __forceinline__ bool all_count(int key, const Bits<kKeys>& seen) const {
    return seen.all() & (every.begin <= key) & (key + kKeys <= every.end);
  }
};

// Walks over the tiles of kKeys keys that some query of the block sees. Every warp has its own copy, in which
// each lane holds 32 bits of the mask: so the walk seldom waits for memory.
template <int kKeys>
class KeyWalk {
 public:
  __device__ explicit KeyWalk(const TileKeys& keys) : keys_(keys) {}

  // These give a tile's first key, or at least some.end.
  __device__ __forceinline__ int first() {
    return keys_.some.begin < keys_.some.end ? from(keys_.some.begin / kKeys * kKeys) : keys_.some.end;
  }
  __device__ __forceinline__ int after(int key) { return from(key + kKeys); }

  // For the tile that first() or after() gave last.
  __device__ __forceinline__ Bits<kKeys> seen_in(int key) const {
    Bits bits = Bits<kKeys>::below(keys_.some.end - key);
    if (keys_.any)
      unrolled<bits.kWords>(
          [&](int i) { bits.words[i] &= __shfl_sync(~0u, word_, ((key - base_) >> 5) + i); });
    return bits;
  }

 private:
  static constexpr int kSpan = 32 * 32;

  __device__ __forceinline__ int from(int key) {
    if (!keys_.any) return key;
    for (; key < keys_.some.end; key = base_ + kSpan) {
      if (key >= base_ + kSpan) read_span(key);
      const uint32_t live = __ballot_sync(~0u, word_) >> ((key - base_) >> 5);
      if (live) return key + (__ffs(live) - 1) * 32 / kKeys * kKeys;
    }
    return key;
  }

  __device__ __forceinline__ void read_span(int first) {
    const int lane = threadIdx.x % 32;
    base_ = first, word_ = 0;
#pragma unroll 1
    for (int word = 0; word < 32 && first + 32 * word < keys_.some.end; word += 8) {
      uint8_t seen[8];
      unrolled<8>([&](int i) {
        seen[i] = __ldg(keys_.any + min(first + 32 * (word + i) + lane, keys_.last_of_any));
      });
      unrolled<8>([&](int i) {
        const uint32_t bits = __ballot_sync(~0u, seen[i]);
        if (lane == word + i) word_ = bits;
      });
    }
  }

  const TileKeys& keys_;
  int base_ = -kSpan;
  uint32_t word_ = 0;
};

// Sets a row's scores to -inf but for those of `counts`, which is shifted to the thread's first column.
template <int kKeys>
__device__ __forceinline__ void keep_only(const Bits<kKeys>& counts, int half, Fragment<kKeys>& scores) {
  scores.for_row(half, [&](float& score, int eight, int odd) {
    if (!(counts.words[eight / 4] & 1u << (eight % 4 * 8 + odd))) score = -INFINITY;
  });
}

// For a tile in which every query sees the same keys.
template <int kKeys>
__device__ __forceinline__ void hide_keys(Bits<kKeys> seen, Fragment<kKeys>& scores) {
  unrolled<seen.kWords>([&](int i) { seen.words[i] >>= fragment_col(); });
  unrolled<2>([&](int half) { keep_only(seen, half, scores); });
}

// Sets the scores that do not count to -inf. The fragment starts at `query` and `key`.
template <bool kMayHaveRows = true, int kKeys>
__device__ __forceinline__ void apply_masks(const AttentionParams& p, const Sequence& sequence,
                                            const TileKeys& keys, int query, int key, const Bits<kKeys>& seen,
                                            Fragment<kKeys>& scores) {
  unrolled<2>([&](int half) {
    const int mine = min(query + fragment_row(half), sequence.queries - 1);
    const KeyRange range = sequence.keys_of(p, mine);
    Bits<kKeys> counts;
    unrolled<counts.kWords>([&](int i) {
      const int first = key + 32 * i;
      uint32_t bits = seen.words[i] & low_bits(range.end - first) & ~low_bits(range.begin - first);
      if (kMayHaveRows && keys.rows)
        bits &= __ldg(keys.rows + int64_t{mine} * keys.words + min(first >> 5, keys.words - 1));
      counts.words[i] = bits >> fragment_col();
    });
    keep_only(counts, half, scores);
  });
}

}  // namespace ortops::cuda
