// One pass over x and dy gives dx, and a block's part of dweight and dbias. A block takes row after row, so
// that a thread keeps its columns, and their sums, in registers.
#pragma once

#include "core/cuda/row.cuh"
#include "ops/norm/norm.h"

namespace ortops::cuda::norm_grad {

constexpr int kMostThreads = 512;  // which leaves each 128 registers

struct Work : NormGradParams {
  // The rows in flight: each thread's next row lies so many further on. A multiple of a pack, so that a
  // thread's ragged rows all start alike.
  int stride;
  float *dweight_parts, *dbias_parts;  // [min(stride, rows), cols], or null
};

// A thread's sums over its rows. For a row that is not held, they stay in memory.
template <typename Share>
class ColumnSums {
 public:
  __device__ ColumnSums(float* parts, const Share& first) : parts_(parts ? parts + first.offset : nullptr) {
    if constexpr (Share::kHeld == 0) write(first);
  }

  __device__ __forceinline__ void add(auto place, auto terms) {
    if constexpr (Share::kHeld > 0) {
      held_[place] = to_pack<float>(terms += to_floats(held_[place]));
    } else if (parts_ && place.inside) {
      auto& sums = *reinterpret_cast<Pack<float, place.kWidth>*>(parts_ + place.first);
      sums = to_pack<float>(terms += to_floats(sums));
    }
  }

  __device__ void finish(const Share& first) const {
    if constexpr (Share::kHeld > 0) write(first);
  }

 private:
  __device__ void write(const Share& first) const {
    if (parts_) first.for_each([&](auto place) { store(parts_, place, held_[place]); });
  }

  float* parts_;
  Held<float, Share> held_{};
};

template <typename T, typename W, typename Share, bool kLayerNorm>
__device__ __forceinline__ void take_rows(const Work& p) {
  // A short share leaves registers for the weight and for the next row. Otherwise that row waits in L2.
  constexpr bool kHasRoom = Share::kHeld == 1 || Share::kHeld == 2;
  __shared__ ReductionBuffer buffers[2][2];  // rows take turns, as a warp may be a barrier ahead
  allow_early_start();
  const Share first(p.rows, p.cols);
  ColumnSums<Share> dweight(p.dweight_parts, first), dbias(p.dbias_parts, first);
  const float per_col = 1.0f / p.cols;
  const auto read = [&](const void* matrix, const Share& share) {
    return RowReader<T, Share>(static_cast<const T*>(matrix) + share.offset, share);
  };
  const auto load_weight = [&](auto place) {
    return first.load_per_column(static_cast<const W*>(p.weight), place);
  };
  Held<W, Share> weight;
  if (kHasRoom) first.for_each([&](auto place) { weight[place] = load_weight(place); });
  RowReader next_x = read(p.x, first), next_dy = read(p.dy, first);

  int turn = 0;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y; row < p.rows; row += p.stride, turn ^= 1) {
    const Share share(p.rows, p.cols, row), next(p.rows, p.cols, row + p.stride);
    const auto prefetch = [&](const void* matrix) {
      prefetch_row(static_cast<const T*>(matrix) + next.offset, next.cols);
    };
    RowReader x = kHasRoom ? next_x : read(p.x, share), dy = kHasRoom ? next_dy : read(p.dy, share);
    if (kHasRoom) {
      next_x = read(p.x, next), next_dy = read(p.dy, next);
    } else {
      prefetch(p.x), prefetch(p.dy);
    }
    if (p.dx_plus_residual) prefetch(p.dx_plus_residual);
    const auto weighted = [&](auto place) {  // the gradient of the normalised x
      Floats values = to_floats(kHasRoom ? weight[place] : load_weight(place));
      const Floats upstream = dy.at(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) values[i] = upstream[i] * (values[i] + p.zero_centered);
      return values;
    };

    float2 means{};  // of x, and of the weighted dy
    if constexpr (kLayerNorm) {
      share.for_each([&](auto place) {
        const Floats values = x.at(place), terms = weighted(place);
#pragma unroll
        for (int i = 0; i < place.kWidth; ++i) means.x += values[i], means.y += terms[i];
      });
      means = sum_row(means, buffers[turn][0]);
      means = {means.x * per_col, means.y * per_col};
      x.convert_again(share), dy.convert_again(share);
    }
    const auto centred = [&](auto place) {
      Floats values = x.at(place);
      const float centre = place.inside ? means.x : 0;
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) values[i] -= centre;
      return values;
    };

    float2 sums{};  // of the centred x times itself, and times the weighted dy
    share.for_each([&](auto place) {
      const Floats values = centred(place), terms = weighted(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) sums.x += values[i] * values[i], sums.y += values[i] * terms[i];
    });
    sums = sum_row(sums, buffers[turn][1]);
    x.convert_again(share), dy.convert_again(share);
    // Past the last row, eps = 0 would put NaN into the column sums.
    const float inverse_std = share.cols ? rsqrtf(sums.x * per_col + p.eps) : 0;
    const float along_x = sums.y * per_col * inverse_std;

    share.for_each([&](auto place) {
      Floats normalised = centred(place), dx = weighted(place);
#pragma unroll
      for (int i = 0; i < place.kWidth; ++i) {
        normalised[i] *= inverse_std;
        dx[i] = (dx[i] - means.y - normalised[i] * along_x) * inverse_std;
      }
      if (p.dx_plus_residual)
        dx += to_floats(load(static_cast<const T*>(p.dx_plus_residual) + share.offset, place));
      store(static_cast<T*>(p.dx) + share.offset, place, to_pack<T>(dx));
      dweight.add(place, normalised *= dy.at(place));
      if (kLayerNorm) dbias.add(place, dy.at(place));
    });
  }
  dweight.finish(first);
  if (kLayerNorm) dbias.finish(first);
}

}  // namespace ortops::cuda::norm_grad
