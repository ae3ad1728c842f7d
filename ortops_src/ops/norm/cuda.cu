// Chooses how a row is spread over threads.
#include <algorithm>
#include <bit>

#include "core/cuda/launch.cuh"
#include "ops/norm/kernel.cuh"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 1024;

template <typename T, typename W, int kWidth, int kHeld>
void launch_rows(const NormParams& p, cudaStream_t stream) {
  const unsigned needed = kHeld > 0 ? std::max<int64_t>(ceil_div(p.cols, kWidth * kHeld), 1) : kMaxThreads;
  const unsigned per_row = kHeld == 1 && needed < 32 ? std::bit_ceil(needed) : ceil_div(needed, 32) * 32;
  const dim3 threads(per_row, per_row <= 32 ? 128 / per_row : 1);
  launch(p.q_max ? norm_quant_kernel<T, W, kWidth, kHeld> : norm_kernel<T, W, kWidth, kHeld>,
         ceil_div(p.rows, threads.y), threads, stream, p);
}

template <typename T, typename W>
void choose_layout(NormParams p, cudaStream_t stream) {
  // A sixteenth of L2 ahead. At a fifth, lines are evicted before their use, and the kernel loses 15%.
  const int64_t bytes_read_per_row = std::max(p.cols, 1) * sizeof(T) * (p.residual ? 2 : 1);
  p.rows_ahead = ceil_div(device_attribute(cudaDevAttrL2CacheSize) / 16, bytes_read_per_row);

  constexpr int kWidth = kFullPack<T>;
  if (p.cols % kWidth != 0 || !aligned_to_16(p.x, p.residual, p.weight, p.bias, p.y, p.x_plus_residual)) {
    return p.cols <= 16 * kMaxThreads ? launch_rows<T, W, 1, 16>(p, stream)
                                      : launch_rows<T, W, 1, 0>(p, stream);
  }
  const int packs = p.cols / kWidth;
  if (packs > 4 * kMaxThreads) return launch_rows<T, W, kWidth, 0>(p, stream);

  // An input that cannot fill the GPU is bound by latency, so it gets a thread for each pack.
  const bool small =
      p.rows * packs <= int64_t{kMaxThreads} * device_attribute(cudaDevAttrMultiProcessorCount);
  if (packs <= (small ? kMaxThreads : 32)) return launch_rows<T, W, kWidth, 1>(p, stream);

  // Places past the row's end cost instructions too, so take the layout that has fewer.
  const auto places = [&](int held) { return ceil_div(packs, 32 * held) * held; };
  if (packs <= kMaxThreads && places(3) < places(4)) return launch_rows<T, W, kWidth, 3>(p, stream);
  launch_rows<T, W, kWidth, 4>(p, stream);
}

}  // namespace

void norm_cuda(const NormParams& p, Context& context) {
  const cudaStream_t stream = stream_of(context);
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? choose_layout<T, T>(p, stream) : choose_layout<T, float>(p, stream);
  });
}

}  // namespace ortops
