// Chooses how a row is spread over threads.
#include <algorithm>
#include <bit>

#include "core/cuda/launch.cuh"
#include "ops/norm/kernel.cuh"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 1024;

template <typename T, typename W, typename Share>
void launch_rows(const NormParams& p, cudaStream_t stream) {
  const int packs = std::max(Share::packs_in(p.cols), 1);
  const unsigned needed = Share::kHeld > 0 ? ceil_div(packs, Share::kHeld) : kMaxThreads;
  const unsigned per_row =
      Share::kHeld == 1 && needed < 32 ? std::bit_ceil(needed) : ceil_div(needed, 32) * 32;
  const dim3 threads(per_row, per_row <= 32 ? 128 / per_row : 1);
  launch(p.q_max ? norm_quant_kernel<T, W, Share> : norm_kernel<T, W, Share>, ceil_div(p.rows, threads.y),
         threads, stream, p);
}

template <typename T, typename W, bool kRagged>
void launch_packed_rows(const NormParams& p, cudaStream_t stream) {
  constexpr int kWidth = kFullPack<T>;
  const int packs = RowShare<kWidth, 0, kRagged>::packs_in(p.cols);
  if (packs > 4 * kMaxThreads) return launch_rows<T, W, RowShare<kWidth, 0, kRagged>>(p, stream);

  // An input that cannot fill the GPU is bound by latency, so it gets a thread for each pack.
  const bool small =
      p.rows * packs <= int64_t{kMaxThreads} * device_attribute(cudaDevAttrMultiProcessorCount);
  if (packs <= (small ? kMaxThreads : 32)) return launch_rows<T, W, RowShare<kWidth, 1, kRagged>>(p, stream);

  // Places past the row's end cost instructions too, so take the layout that has fewer.
  const auto places = [&](int held) { return ceil_div(packs, 32 * held) * held; };
  if (packs <= kMaxThreads && places(3) < places(4))
    return launch_rows<T, W, RowShare<kWidth, 3, kRagged>>(p, stream);
  launch_rows<T, W, RowShare<kWidth, 4, kRagged>>(p, stream);
}

template <typename T, typename W>
void choose_layout(NormParams p, cudaStream_t stream) {
  // A sixteenth of L2 ahead. At a fifth, lines are evicted before their use, and the kernel loses 15%.
  const int64_t bytes_read_per_row = std::max(p.cols, 1) * sizeof(T) * (p.residual ? 2 : 1);
  p.rows_ahead = ceil_div(device_attribute(cudaDevAttrL2CacheSize) / 16, bytes_read_per_row);

  if (aligned_to_16(p.x, p.residual, p.weight, p.bias, p.y, p.x_plus_residual)) {
    if (p.cols % kFullPack<T> == 0) return launch_packed_rows<T, W, false>(p, stream);
    if (p.cols > 16 * 32) return launch_packed_rows<T, W, true>(p, stream);  // or one warp holds it anyway
  }
  p.cols <= 16 * kMaxThreads ? launch_rows<T, W, RowShare<1, 16>>(p, stream)
                             : launch_rows<T, W, RowShare<1, 0>>(p, stream);
}

}  // namespace

void norm_cuda(const NormParams& p, Context& context) {
  const cudaStream_t stream = stream_of(context);
  dispatch_float(p.dtype, [&]<typename T>() {
    p.weight_dtype == p.dtype ? choose_layout<T, T>(p, stream) : choose_layout<T, float>(p, stream);
  });
}

}  // namespace ortops
