// A token's experts and their weights.
#pragma once

#include "core/cuda/fragment.cuh"
#include "core/cuda/row.cuh"
#include "ops/moe/moe.h"

namespace ortops::cuda::moe {

// A pair's expert, and its weight in the token's sum.
struct alignas(8) Choice {
  int expert;
  float weight;
};

__device__ __forceinline__ float logit_of(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// A lane holds kEach of the logits. Each round takes the largest that is left.
template <typename T, int kEach>
__device__ __forceinline__ Choice choose_among(const MoEParams& p, int token) {
  const int lane = threadIdx.x % 32, left = p.experts - lane;
  uint32_t keys[kEach], my_key = 0;
  const auto read = [&](const auto* logits) {
    logits += int64_t{token} * p.experts + lane;
    unrolled<kEach>([&](int i) { keys[i] = __float_as_uint(32 * i < left ? float(logits[32 * i]) : 0); });
  };
  p.logits_dtype == DType::kFloat32 ? read(static_cast<const float*>(p.logits))
                                    : read(static_cast<const T*>(p.logits));
  unrolled<kEach>([&](int i) { keys[i] = 32 * i < left ? key_of(__uint_as_float(keys[i])) : 0; });
  int my_expert = 0;
#pragma unroll 1
  for (int rank = 0; rank < p.top_k; ++rank) {
    uint32_t best = 0;
    int slot = 0;
    unrolled<kEach>([&](int i) {
      if (keys[i] > best) best = keys[i], slot = i;
    });
    const uint32_t largest = __reduce_max_sync(~0u, best);
    const int expert = __reduce_min_sync(~0u, best == largest ? 32 * slot + lane : kMaxExperts);
    unrolled<kEach>([&](int i) { keys[i] = 32 * i == expert - lane ? 0 : keys[i]; });
    if (lane == rank) my_key = largest, my_expert = expert;
  }
  const float top = logit_of(__shfl_sync(~0u, my_key, 0));
  const auto share_of = [&](uint32_t key) { return key ? exp_nonpositive(logit_of(key) - top) : 0; };
  float sum = share_of(my_key);
  if (!p.normalize) unrolled<kEach>([&](int i) { sum += share_of(keys[i]); });
  return {my_expert, share_of(my_key) / reduce_lanes<false>({sum}, 32).sum};
}

// A whole warp calls this, and lane i gets the token's choice of rank i. Whatever the logits hold, the
// experts exist and differ.
template <typename T>
__device__ __forceinline__ Choice choose(const MoEParams& p, int token) {
  return p.experts <= 128 ? choose_among<T, 4>(p, token) : choose_among<T, kMaxExperts / 32>(p, token);
}

}  // namespace ortops::cuda::moe
