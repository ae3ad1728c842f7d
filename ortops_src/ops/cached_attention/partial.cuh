// Attention over a share of the keys, and how shares add up: between a block's warps, and between blocks.
#pragma once

#include "core/cuda/fragment.cuh"
#include "core/cuda/launch.cuh"
#include "ops/cached_attention/rules.h"

namespace ortops::cuda {

// Four columns of a result that is not yet divided by its sum. Both count from the score `level`.
struct Partial {
  float4 values{};
  float level = -INFINITY, sum = 0;

  // A share without keys changes no bit.
  __device__ __forceinline__ void add(float4 more, float2 level_and_sum) {
    const float raised = fmaxf(level, level_and_sum.x), shift = softmax_shift(raised);
    const float mine = exp_nonpositive(level - shift), other = exp_nonpositive(level_and_sum.x - shift);
    const auto mix = [&](float& value, float added) { value = fmaf(added, other, value * mine); };
    mix(values.x, more.x), mix(values.y, more.y), mix(values.z, more.z), mix(values.w, more.w);
    mix(sum, level_and_sum.y);
    level = raised;
  }

  template <typename T>
  __device__ __forceinline__ void finish(T* y) const {
    const float factor = softmax_factor(sum);
    store(y, to_pack<T>(
                 Floats<4>{{values.x * factor, values.y * factor, values.z * factor, values.w * factor}}));
  }
};

// Each block's share. A row is one head of one token, in y's order.
struct Splits {
  int count;
  float4* values;           // [rows, count, head_size / 4]
  float2* levels_and_sums;  // [rows, count]
};

struct MergeWork {
  Splits splits;
  void* y;
  int64_t rows;
  int packs;  // head_size / 4
};

constexpr int kMergeThreads = 64;

template <typename T>
__global__ void __launch_bounds__(kMergeThreads) merge_splits_kernel(const MergeWork p) {
  take_turn();
  const int64_t index = int64_t{blockIdx.x} * kMergeThreads + threadIdx.x, row = index / p.packs;
  if (row >= p.rows) return;
  const int64_t first = row * p.splits.count;
  const float4* values = p.splits.values + first * p.packs + (index - row * p.packs);
  Partial total;
  constexpr int kAtOnce = 16;  // the time is that of the loads' latency
  for (int done = 0; done < p.splits.count; done += kAtOnce) {
    float4 held[kAtOnce];
    float2 weights[kAtOnce];
    unrolled<kAtOnce>([&](int i) {
      const bool exists = done + i < p.splits.count;
      held[i] = exists ? values[(done + i) * p.packs] : float4{};
      weights[i] = exists ? p.splits.levels_and_sums[first + done + i] : float2{-INFINITY, 0};
    });
    unrolled<kAtOnce>([&](int i) { total.add(held[i], weights[i]); });
  }
  total.finish(static_cast<T*>(p.y) + 4 * index);
}

}  // namespace ortops::cuda
