// The norms' gradients. Resident blocks share the rows, and a second kernel adds up their column sums in a
// fixed order. A small input takes one launch instead.
#include "core/cuda/row_layout.cuh"
#include "ops/norm/grad_rows.cuh"
#include "ops/norm/grad_small.cuh"

namespace ortops {
namespace {

using namespace cuda;
using namespace cuda::norm_grad;

template <typename T, typename W, typename Share, bool kLayerNorm>
__global__ void __launch_bounds__(kMostThreads, 1) norm_grad_kernel(const Work p) {
  take_rows<T, W, Share, kLayerNorm>(p);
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
  if (takes_one_launch(p)) return launch_small<T, W>(p, stream_of(context));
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
