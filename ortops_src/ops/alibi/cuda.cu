#include "core/cuda/launch.cuh"
#include "ops/alibi/alibi.h"

namespace ortops {
namespace {

constexpr int kThreads = 256, kKeysPerBlock = 8 * kThreads;

__global__ void __launch_bounds__(kThreads) alibi_bias_kernel(const AlibiParams p) {
  const unsigned blocks_per_head = cuda::ceil_div(p.keys, kKeysPerBlock);
  const unsigned head = blockIdx.x / blocks_per_head;
  const int64_t first = int64_t{blockIdx.x % blocks_per_head} * kKeysPerBlock + threadIdx.x;
  const float slope = p.slopes[head];
#pragma unroll
  for (int step = 0; step < kKeysPerBlock; step += kThreads) {
    if (const int64_t key = first + step; key < p.keys) p.bias[head * p.keys + key] = slope * key;
  }
}

}  // namespace

void alibi_bias_cuda(const AlibiParams& p, Context& context) {
  cuda::launch(alibi_bias_kernel, p.heads * cuda::ceil_div(p.keys, kKeysPerBlock), kThreads,
               cuda::stream_of(context), p);
}

}  // namespace ortops
