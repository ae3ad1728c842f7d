// The RowFacts of a fragment whose rows are queries, and which starts at `query`.
#pragma once

#include "ops/attention/grad_work.cuh"

namespace ortops::cuda {

// Of a thread's two rows. Rows past the sequence's end get weights of 0.
struct RowFacts {
  float values[2][3];
  __device__ __forceinline__ float& operator()(int half, RowFact fact) { return values[half][fact]; }
};

__device__ __forceinline__ float sum_fragment_row(float part) {
  part += __shfl_xor_sync(~0u, part, 1);
  return part + __shfl_xor_sync(~0u, part, 2);
}

// Computes kShift and kMean, and writes them for the later kernels.
template <typename T, int kDim, bool kPlain>
__device__ __forceinline__ RowFacts find_facts(const GradWork& p, const QueryTile& tile, int query) {
  constexpr int kWidth = kFullPack<T>;
  RowFacts facts{};
  unrolled<2>([&](int half) {
    const int mine = min(query + fragment_row(half), tile.sequence.queries - 1),
              first = threadIdx.x % 4 * kWidth;
    const int64_t row = row_index(p, tile.sequence, tile.head) + mine;
    const T* y = head_at<T>(p.y, p, tile.sequence, tile.sequence.first_query + mine, tile.head);
    const T* dy = head_at<T>(p.dy, p, tile.sequence, tile.sequence.first_query + mine, tile.head);
    float mean = 0;
    unrolled<kDim / (4 * kWidth)>([&](int step) {
      const int col = first + 4 * kWidth * step;
      Pack<T, kWidth> of_y{}, of_dy{};
      if (col < p.head_size) of_y = load<kWidth>(y + col), of_dy = load<kWidth>(dy + col);
      const Floats a = to_floats(of_y), b = to_floats(of_dy);
      unrolled<kWidth>([&](int i) { mean += a[i] * b[i]; });
    });
    mean = sum_fragment_row(mean) - (p.dlse ? __ldg(p.dlse + row) : 0);
    const float lse = __ldg(p.lse + row);
    const bool has_weights = query + fragment_row(half) == mine && lse != -INFINITY;
    facts(half, kShift) = has_weights ? lse * (kPlain ? kLog2E : 1) : INFINITY;
    facts(half, kMean) = has_weights ? mean : 0;
    if (!kPlain) facts(half, kExcess) = p.facts[kExcess * p.rows + row];
  });
  unrolled<2>([&](int half) {
    const int mine = query + fragment_row(half);
    if (fragment_col() || mine >= tile.sequence.queries) return;
    float* to = p.facts + row_index(p, tile.sequence, tile.head) + mine;
    to[kShift * p.rows] = facts(half, kShift), to[kMean * p.rows] = facts(half, kMean);
  });
  return facts;
}

// What an earlier kernel has found.
__device__ __forceinline__ RowFacts read_facts(const GradWork& p, const QueryTile& tile, int query) {
  RowFacts facts{{{INFINITY}, {INFINITY}}};
  unrolled<2>([&](int half) {
    const int mine = query + fragment_row(half);
    if (mine >= tile.sequence.queries) return;
    const float* from = p.facts + row_index(p, tile.sequence, tile.head) + mine;
    unrolled<3>([&](int fact) { facts.values[half][fact] = __ldg(from + fact * p.rows); });
  });
  return facts;
}

}  // namespace ortops::cuda
