// One pass over x and dy gives all three gradients. Blocks stay resident and take row after row, so that a
// thread keeps its columns, and their sums for dweight and dbias in registers. A second kernel adds those up
// in a fixed order.
#include "core/cuda/row_layout.cuh"
#include "ops/norm/norm.h"

namespace ortops {
namespace {

using namespace cuda;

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
__global__ void __launch_bounds__(kMostThreads, 1) norm_grad_kernel(const Work p) {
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

constexpr int kTotalThreads = 512;

// A block takes blockDim.x packs of columns, of dweight or of dbias.
template <typename W, int kWidth>
__global__ void __launch_bounds__(kTotalThreads) add_parts_kernel(const Work p) {
  __shared__ float of_warps[kTotalThreads / 32][32];
  const int width = blockDim.x * kWidth, blocks = ceil_div(p.cols, width),
            parts = min(int64_t{p.stride}, p.rows);
  const int first = blockIdx.x % blocks * width, mine = threadIdx.y * blockDim.x + threadIdx.x;
  const bool of_bias = blockIdx.x >= blocks || !p.dweight;
  const float* column =
      (of_bias ? p.dbias_parts : p.dweight_parts) + min(first + int(threadIdx.x) * kWidth, p.cols - kWidth);
  wait_for_earlier_kernel();

  Floats<kWidth> sums{};
#pragma unroll 4
  for (int part = threadIdx.y; part < parts; part += blockDim.y)
    sums += to_floats(*reinterpret_cast<const Pack<float, kWidth>*>(column + int64_t{part} * p.cols));
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
#pragma unroll
    for (int offset = 16; offset >= 2; offset /= 2) {
      if (offset >= blockDim.x) sums[i] += __shfl_xor_sync(~0u, sums[i], offset);
    }
    if (mine % 32 < blockDim.x) of_warps[mine / 32][threadIdx.x * kWidth + i] = sums[i];
  }
  __syncthreads();
  if (mine >= width || first + mine >= p.cols) return;
  float total = 0;
#pragma unroll
  for (const auto& of_warp : of_warps) total += of_warp[mine];
  static_cast<W*>(of_bias ? p.dbias : p.dweight)[first + mine] = total;
}

template <typename T, typename W, typename Share>
void launch_grad(const NormGradParams& p, Context& context) {
  const auto kernel =
      p.subtract_mean ? norm_grad_kernel<T, W, Share, true> : norm_grad_kernel<T, W, Share, false>;
  const dim3 threads = block_for_rows<Share>(p.cols, kMostThreads);
  const int64_t blocks =
      std::min(std::max<int64_t>(resident_blocks(kernel, threads) / 8, 1) * 8, ceil_div(p.rows, threads.y));
  Work work{p, static_cast<int>(blocks * threads.y)};
  const size_t bytes = std::min<int64_t>(work.stride, p.rows) * p.cols * sizeof(float);
  if (p.dweight) work.dweight_parts = static_cast<float*>(context.scratch(bytes));
  if (p.dbias) work.dbias_parts = static_cast<float*>(context.scratch(bytes));
  if (blocks) launch(kernel, blocks, threads, stream_of(context), work);

  if (const int outputs = bool(p.dweight) + bool(p.dbias)) {
    const bool packed = p.cols % 4 == 0;
    const unsigned width = p.cols >= 2048 || work.stride <= 64 ? 32 : 8;  // narrow rows come in many parts
    const unsigned lanes = packed ? width / 4 : width;
    launch(packed ? add_parts_kernel<W, 4> : add_parts_kernel<W, 1>, outputs * ceil_div(p.cols, width),
           {lanes, kTotalThreads / lanes}, stream_of(context), work, 0, Start::kEarly);
  }
}

template <typename T, typename W>
void choose_share(const NormGradParams& p, Context& context) {
  constexpr int kWidth = kFullPack<T>;
  const int packs = p.cols / kWidth;
  if (!aligned_to_16(p.x, p.dy, p.weight, p.dx_plus_residual, p.dx))
    return launch_grad<T, W, RowShare<1, 0>>(p, context);
  if (p.cols % kWidth) {
    return packs <= 2 * kMostThreads ? launch_grad<T, W, RowShare<kWidth, 2, true>>(p, context)
                                     : launch_grad<T, W, RowShare<kWidth, 0, true>>(p, context);
  }
  if (packs <= 32) return launch_grad<T, W, RowShare<kWidth, 1>>(p, context);
  if (packs <= 2 * kMostThreads) return launch_grad<T, W, RowShare<kWidth, 2>>(p, context);
  if (packs <= 4 * kMostThreads) return launch_grad<T, W, RowShare<kWidth, 4>>(p, context);
  launch_grad<T, W, RowShare<kWidth, 0>>(p, context);
}

}  // namespace

void norm_grad_cuda(const NormGradParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? choose_share<T, T>(p, context) : choose_share<T, float>(p, context);
  });
}

}  // namespace ortops
