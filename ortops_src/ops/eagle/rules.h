// What makes a tree sound and a token good, for both devices.
#pragma once

#include <cstring>

#include "core/philox.h"

namespace ortops {

// Why `id` cannot follow `previous` in a path, or null. A path's first entry has no previous one.
ORTOPS_ANY_DEVICE const char* path_fault(int id, int previous, int column, int nodes) {
  if (id < -1 || id >= nodes) return "an id is out of range";
  if (id == -1) return nullptr;
  if (column == 0) return id == 0 ? nullptr : "a path does not start at the root, 0";
  if (previous == -1) return "an id follows the padding";
  return id > previous ? nullptr : "a node's id is not above its parent's";
}

// Breadth-first ids have no gaps, and their parents ascend. `parents` has -1 for the root and for unused ids.
ORTOPS_ANY_DEVICE bool is_breadth_first_at(const int* parents, int node) {
  return node < 2 || parents[node] < 0 || (parents[node - 1] >= 0 && parents[node - 1] <= parents[node]);
}

// Orders as the scores do, with NaN below all.
ORTOPS_ANY_DEVICE uint32_t score_order(float score) {
  uint32_t bits;
  memcpy(&bits, &score, sizeof(bits));
  return score != score ? 0 : score < 0 ? ~bits : bits | 0x80000000;
}

// The better token has the greater rank. No two are equal, and none is 0.
ORTOPS_ANY_DEVICE uint64_t token_rank(uint32_t order, int token) {
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(token);
}

ORTOPS_ANY_DEVICE int token_of(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// The k best of logit + Gumbel noise are a draw from the softmax without replacement.
// Adds the noise of four tokens, from `first` on, which is a multiple of 4.
ORTOPS_ANY_DEVICE void add_gumbel_noise(float* logits, int first, float rand_sample) {
  uint32_t seed;
  memcpy(&seed, &rand_sample, sizeof(seed));
  const Words4 random = philox(seed, {{static_cast<uint32_t>(first) / 4, 0, 0, 0}});
  for (int i = 0; i < 4; ++i) {
    // The winners come from near 0, where floats are dense.
    const float uniform = fminf((static_cast<float>(random.words[i]) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    logits[i] -= logf(-log1pf(-uniform));
  }
}

}  // namespace ortops
