// fp32 on Hopper: the generic kernels, with five of their seven GEMMs on tensor cores. On most other GPUs,
// three TF32 MMAs take longer than the FMAs that they would replace.
#include "ops/attention/dispatch.cuh"
#include "ops/attention/grad_launch.cuh"
#include "ops/attention/sm90.h"
#include "ops/attention/sm90_split_mma.cuh"

namespace ortops::cuda {

void attention_grad_fp32_sm90(const AttentionGradParams& p, Context& context) {
  // Chosen by timing on an H200.
  dispatch_head_size<32, 64, kMostSplitHeadSize>(p.head_size, [&]<int kDim>() {
    constexpr int kSlices = kDim <= 64 ? 2 : 1;
    using ByQuery = SplitTiling<kDim, 4, kSlices, 32, 2, kDim <= 32 ? 2 : 1>;
    using ByKey = SplitTiling<kDim, 4, kSlices, kDim <= 32 ? 32 : 16, 2, kDim <= 32 ? 1 : 2>;
    launch_grad<ByQuery, ByKey, false>(p, context);
  });
}

}  // namespace ortops::cuda
