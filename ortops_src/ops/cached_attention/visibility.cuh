// Which slots the 16 rows of a decode block see, and from how far.
#pragma once

#include "ops/cached_attention/tree.cuh"

namespace ortops::cuda {

// The ancestor mask of a block's rows, in shared memory. Bit i is for the slot tree_start + i.
struct TreeBits {
  static constexpr int kRows = 16, kWords = kTreeWords;
  uint32_t rows[kRows][kWords];
  uint32_t any[kWords];

  // The whole block calls this. `tokens` has those of its first `count` rows, and `bits` has `size` tokens.
  __device__ __forceinline__ void read(const uint32_t* bits, int size, const int* tokens, int count) {
    const int row = threadIdx.x % kRows;
    for (int word = threadIdx.x / kRows; word < kWords; word += blockDim.x / kRows) {
      uint32_t all = rows[row][word] =
          row < count && tokens[row] < size ? bits[tokens[row] * kWords + word] : 0;
      unrolled<4>([&](int step) { all |= __shfl_xor_sync(~0u, all, 1 << step); });
      if (row == 0) any[word] = all;
    }
  }

  // These take a slot as its index from tree_start, which is negative before the tree and below kMaxTree.
  __device__ __forceinline__ bool any_row_sees(int index) const {
    return index < 0 || any[index / 32] >> index % 32 & 1;
  }

  // Bit i says whether the row sees the slot at index + i.
  __device__ __forceinline__ uint32_t seen_from(int row, int index) const {
    if (index <= -32) return ~0u;
    const int word = index >> 5;
    return __funnelshift_r(word < 0 ? ~0u : rows[row][word], word + 1 < kWords ? rows[row][word + 1] : 0,
                           index);
  }

  __device__ __forceinline__ int depth(int row) const {
    int count = 0;
    unrolled<kWords>([&](int word) { count += __popc(rows[row][word]); });
    return count;
  }

  // Negative for a slot that the row does not see.
  __device__ __forceinline__ int distance(int row, int index) const {
    const uint32_t from_it = rows[row][index / 32] >> index % 32;
    if (!(from_it & 1)) return -1;
    int count = __popc(from_it) - 1;
#pragma unroll 1
    for (int word = index / 32 + 1; word < kWords; ++word) count += __popc(rows[row][word]);
    return count;
  }
};

// One row's view of the KV cache.
struct RowView {
  int row, head;
  int last;   // the last slot that it may see, or -1
  int reach;  // the distance of slot 0, were it outside the tree

  // -inf for a slot that the row does not see, whatever its q.k. `tree` is null without ancestors.
  __device__ __forceinline__ float score(const CachedAttentionParams& p, const TreeBits* tree, int tree_start,
                                         int key, float qk) const {
    if (key > last) return -INFINITY;
    const int distance = tree && key >= tree_start ? tree->distance(row, key - tree_start) : reach - key;
    if (distance < 0 || (p.window && distance >= p.window)) return -INFINITY;
    return score_of(p, head, qk, distance);
  }
};

}  // namespace ortops::cuda
