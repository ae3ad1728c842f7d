// Chooses among WeightOnlyLinear's kernels.
#include "core/cuda/launch.cuh"
#include "ops/few_rows/few_rows.h"
#include "ops/weight_only/tiled_gemm.h"

namespace ortops {
namespace {

using namespace cuda;
using namespace cuda::weight_only;

constexpr int kThreads = 256;

struct Reordering {
  const void* x;
  const int32_t* order;
  void* to;
  int64_t count;
  int cols;
};

template <typename Bits>
__global__ void __launch_bounds__(kThreads) reorder_columns_kernel(const Reordering p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int col = index % p.cols;
  take_turn();
  if (index >= p.count) return;
  const unsigned source = __ldcg(p.order + col);
  static_cast<Bits*>(p.to)[index] =
      source < p.cols ? __ldcg(static_cast<const Bits*>(p.x) + index - col + source) : 0;
}

WeightOnlyParams after_reordering(WeightOnlyParams p, Context& context) {
  MatmulParams& matmul = p.linear.matmul;
  if (!p.order || matmul.k == 0) return p;
  const int64_t count = matmul.m * matmul.k;
  const Reordering work{matmul.a, p.order, context.scratch(count * float_bytes(matmul.dtype)), count,
                        int(matmul.k)};
  const auto kernel =
      matmul.dtype == DType::kFloat32 ? reorder_columns_kernel<uint32_t> : reorder_columns_kernel<uint16_t>;
  prefer_shared_memory_to_l1(kernel);
  launch(kernel, ceil_div(count, kThreads), kThreads, stream_of(context), work, 0, Start::kEarly);
  matmul.a = work.to;
  if (p.linear.norm) p.linear.norm->x = work.to;
  return p;
}

TiledGemm tiled_gemm_of(const MatmulParams& p, const QuantizedWeight& weight) {
  return {.x = p.a,
          .weight = weight,
          .bias = p.bias,
          .residual = p.residual,
          .y = p.y,
          .row_count = p.row_count,
          .experts = 1,
          .rows = int(p.m),
          .most_rows = int(p.m),
          .dtype = p.dtype,
          .gated = p.gated,
          .gate = {p.activation, 1, 0, INFINITY},
          .starts_early = p.b_is_constant && !p.row_count};
}

}  // namespace

void weight_only_linear_cuda(const WeightOnlyParams& given, Context& context) {
  const WeightOnlyParams p = after_reordering(given, context);
  if (p.linear.norm && try_few_rows(p, context)) return;
  MatmulParams rest = p.linear.after_norm(norm_cuda, context);
  if (try_few_rows(WeightOnlyParams{{rest}, p.weight}, context)) return;
  if (rest.m <= 1 << 30 && try_tiles(tiled_gemm_of(rest, p.weight), context)) return;
  rest.b = dequantized(p.weight, 1, rest.dtype, context), rest.b_is_constant = false;
  matmul_cuda(rest, context);
}

}  // namespace ortops
