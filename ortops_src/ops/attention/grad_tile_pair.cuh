// The scores of one tile of queries and one of keys, for the kernels that keep no operand between pairs. A
// head passes through shared memory 128 bytes at a time, so that one kernel takes every head size.
#pragma once

#include "ops/attention/grad_work.cuh"
#include "ops/attention/sm80_mma.cuh"

namespace ortops::cuda {

// All threads of a block call these together.
template <typename T>
class TilePair {
 public:
  using Tile = Tiling<T, 128 / sizeof(T), 4, 1, 64, 3, 1>;
  using Scores = typename WarpMma<Tile>::Scores;
  static constexpr int kQueries = Tile::kRows, kKeys = Tile::kCols;

  // The mask's `any` is by the other kernels' tiles of queries, so it serves only where those are all alike.
  __device__ TilePair(const GradWork& work, const QueryTile& tile)
      : p(work),
        tile_(tile),
        keys_(TileKeys::of(p, p.tile_mask.rows.data ? TileMask{{}, p.tile_mask.rows} : p.tile_mask, tile,
                           kQueries)) {}

  __device__ __forceinline__ KeyRange keys() const { return keys_.some; }

  // The warp's first.
  __device__ __forceinline__ int query() const { return tile_.first + threadIdx.x / 32 * 16; }

  // Adds q.k to `scores`, and dy.v to `gradients` if they are given.
  __device__ __forceinline__ void multiply(int key, Scores& scores, Scores* gradients = nullptr) const {
    extern __shared__ uint4 tiles[];
    T* const q = reinterpret_cast<T*>(tiles);
    T *const k = q + kQueries * Tile::kPitch, *const dy = k + kKeys * Tile::kPitch;
    T* const v = dy + kQueries * Tile::kPitch;
    const Sequence& sequence = tile_.sequence;
    const int kv_head = p.heads == p.kv_heads ? tile_.head : tile_.head / (p.heads / p.kv_heads);
    const int mine = threadIdx.x / 32 * 16 * Tile::kPitch;
    for (int col = 0; col < p.head_size; col += Tile::kDim) {
      const auto start = [&](T* to, const Tokens& from, int token, int head, const auto& rows) {
        start_copy<Tile>(to, head_at<T>(from, p, sequence, token, head) + col, from.token_stride,
                         min(p.head_size - col, Tile::kDim), rows);
      };
      const auto start_both = [&](T* by_query, const Tokens& queries, T* by_key, const Tokens& keys) {
        start(by_query, queries, sequence.first_query + tile_.first, tile_.head,
              Bits<kQueries>::below(sequence.queries - tile_.first));
        start(by_key, keys, sequence.first_key + key, kv_head, Bits<kKeys>::below(sequence.keys - key));
      };
      __syncthreads();
      start_both(q, p.q, k, p.k);
      if (gradients) start_both(dy, p.dy, v, p.v);
      finish_copies();
      WarpMma<Tile>::add_scores(q + mine, k, scores);
      if (gradients) WarpMma<Tile>::add_scores(dy + mine, v, *gradients);
    }
  }

  // Sets the scores that do not count to -inf, unless all count.
  __device__ __forceinline__ bool hide(int key, Fragment<kKeys>& scores) const {
    Bits seen = Bits<kKeys>::below(keys_.some.end - key);
    if (keys_.any) {
      unrolled<seen.kWords>([&](int i) {
        const int mine = min(key + 32 * i + int(threadIdx.x % 32), keys_.last_of_any);
        seen.words[i] &= __ballot_sync(~0u, __ldg(keys_.any + mine));
      });
    }
    if (keys_.all_count(key, seen)) return false;
    apply_masks(p, tile_.sequence, keys_, query(), key, seen, scores);
    return true;
  }

 private:
  const GradWork& p;
  const QueryTile& tile_;
  const TileKeys keys_;
};

}  // namespace ortops::cuda
