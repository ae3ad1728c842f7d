// A team of adjacent lanes takes a head at a time, with eight columns for each lane. A block has only heads
// of q, of k or of v, and a second kernel adds up the blocks' sums for a norm's weight and bias in a fixed
// order.
#include <bit>

#include "core/cuda/fragment.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/row.cuh"
#include "ops/rope/rope.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

// The heads of q, of k or of v.
struct HeadGroup {
  int first_head, heads;
  unsigned first_block, blocks;
  HeadNormGradients gradients;
  float* parts;  // [blocks, 2, head_size], or null without gradients
};

struct GradWork : RopeGradParams {
  HeadGroup groups[3];
};

template <bool kPacked, typename T>
__device__ __forceinline__ Floats<8> read_eight(const T* from) {
  if constexpr (kPacked) return to_floats(load<8>(from));
  Floats<8> values;
  unrolled<8>([&](int i) { values[i] = float(from[i]); });
  return values;
}

// Of a table or a weight, which is in T or in fp32.
template <bool kPacked, typename T>
__device__ __forceinline__ Floats<8> read_eight(const void* data, DType dtype, int64_t first) {
  return dtype == DType::kFloat32 ? read_eight<kPacked>(static_cast<const float*>(data) + first)
                                  : read_eight<kPacked>(static_cast<const T*>(data) + first);
}

// dy times the rotation's transpose. `head` is the offset of the head, and `entries` that of its tables' row.
template <typename T, bool kPacked>
__device__ __forceinline__ Floats<8> rotated_back(const RopeGradParams& p, int64_t head, int64_t entries,
                                                  int col, bool rotates) {
  const T* const dy = static_cast<const T*>(p.dy) + head;
  Floats<8> gradient = read_eight<kPacked>(dy + col);
  if (!rotates) return gradient;
  if (kPacked && !p.interleaved && p.rotary_dim % 16 == 0) {  // the partners are adjacent too
    const Rotation own = p.rotation_of(col), other = p.rotation_of(own.partner);
    const Floats<8> partners = read_eight<true>(dy + own.partner);
    const Floats<8> cos = read_eight<true, T>(p.cos, p.table_dtype, entries + own.entry);
    const Floats<8> sin = read_eight<true, T>(p.sin, p.table_dtype, entries + other.entry);
    unrolled<8>([&](int i) { gradient[i] = gradient[i] * cos[i] + other.sign * partners[i] * sin[i]; });
    return gradient;
  }
  const auto entry_of = [&](const void* table, const Rotation& rotation) {
    const int64_t at = entries + rotation.entry;
    return p.table_dtype == DType::kFloat32 ? static_cast<const float*>(table)[at]
                                            : float(static_cast<const T*>(table)[at]);
  };
  unrolled<8>([&](int i) {
    if (col + i >= p.rotary_dim) return;
    const Rotation own = p.rotation_of(col + i), other = p.rotation_of(own.partner);
    gradient[i] =
        gradient[i] * entry_of(p.cos, own) + other.sign * float(dy[own.partner]) * entry_of(p.sin, other);
  });
  return gradient;
}

// A whole warp calls this. Lanes without work hold zeros. Overwrites x.
__device__ __forceinline__ void differentiate_norm(const RopeParams& p, bool inside, const Floats<8>& weight,
                                                   Floats<8>& x, Floats<8>& gradient, Floats<8>& dweight,
                                                   Floats<8>& dbias) {
  const auto mean_of = [&](auto term) {
    float sum = 0;
    unrolled<8>([&](int i) { sum += term(i); });
    return reduce_lanes<false>({sum}, blockDim.x).sum * reciprocal(p.head_size);
  };
  if (p.subtract_mean) {
    const float mean = mean_of([&](int i) { return x[i]; });
    if (inside) unrolled<8>([&](int i) { x[i] -= mean; });
  }
  const float variance = mean_of([&](int i) { return x[i] * x[i]; });
  const float inverse_std = inside ? rsqrtf(variance + p.eps) : 0;
  unrolled<8>([&](int i) {
    x[i] *= inverse_std;
    dweight[i] += gradient[i] * x[i], dbias[i] += gradient[i];
    gradient[i] *= weight[i];
  });
  const float shared = p.subtract_mean ? mean_of([&](int i) { return gradient[i]; }) : 0;
  const float along_x = mean_of([&](int i) { return gradient[i] * x[i]; });
  unrolled<8>([&](int i) { gradient[i] = (gradient[i] - shared - x[i] * along_x) * inverse_std; });
}

// A block is blockDim.y teams of blockDim.x lanes, a power of two.
template <typename T, bool kPacked, bool kHasNorms>
__global__ void __launch_bounds__(kThreads, kHasNorms ? 2 : 4)
    rope_grad_kernel(const __grid_constant__ GradWork p) {
  const HeadGroup& group =
      p.groups[(blockIdx.x >= p.groups[1].first_block) + (blockIdx.x >= p.groups[2].first_block)];
  const unsigned block = blockIdx.x - group.first_block, count = p.tokens * group.heads;
  const int col = threadIdx.x * 8;
  const void* const weights = kHasNorms ? p.norm_of(group.first_head).weight : nullptr;
  take_turn();
  Floats<8> weight{}, dweight{}, dbias{};
  if (weights && col < p.head_size) weight = read_eight<kPacked, T>(weights, p.weight_dtype, col);
  if (p.zero_centered) unrolled<8>([&](int i) { weight[i] += 1; });

  for (unsigned first = block * blockDim.y; first < count; first += group.blocks * blockDim.y) {
    const unsigned index = first + threadIdx.y, token = index / group.heads;
    const int head = group.first_head + index % group.heads;
    const int64_t offset = (int64_t{token} * p.all_heads + head) * p.head_size;
    const bool inside = index < count && col < p.head_size;
    Floats<8> x{}, gradient{};
    if (inside && weights) x = read_eight<kPacked>(static_cast<const T*>(p.x) + offset + col);
    if (inside)
      gradient = rotated_back<T, kPacked>(p, offset, int64_t{token % p.table_rows} * p.table_cols, col,
                                          p.rotates(head, col));
    if (weights) differentiate_norm(p, inside, weight, x, gradient, dweight, dbias);
    if (!inside) continue;
    T* const dx = static_cast<T*>(p.y) + offset + col;
    if constexpr (kPacked) {
      store(dx, to_pack<T>(gradient));
    } else {
      unrolled<8>([&](int i) { dx[i] = T(gradient[i]); });
    }
  }

  if (!kHasNorms || !group.parts) return;
  __shared__ float of_teams[2][kThreads * 8];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  unrolled<8>(
      [&](int i) { of_teams[0][8 * thread + i] = dweight[i], of_teams[1][8 * thread + i] = dbias[i]; });
  __syncthreads();
  for (int i = thread; i < 2 * p.head_size; i += kThreads) {
    float sum = 0;
    for (unsigned team = 0; team < blockDim.y; ++team)
      sum += of_teams[i / p.head_size][team * 8 * blockDim.x + i % p.head_size];
    group.parts[2 * block * p.head_size + i] = sum;
  }
}

// A warp for each element of [q or k, weight or bias, column].
__global__ void __launch_bounds__(kThreads) add_rope_parts_kernel(const __grid_constant__ GradWork p) {
  take_turn();
  const int index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, own = index % (2 * p.head_size);
  const HeadGroup& group = p.groups[index / (2 * p.head_size)];
  float* const to = own < p.head_size ? group.gradients.weight : group.gradients.bias;
  if (!to) return;
  float sum = 0;
  for (unsigned block = threadIdx.x % 32; block < group.blocks; block += 32)
    sum += group.parts[2 * block * p.head_size + own];
  sum = reduce_lanes<false>({sum}, 32).sum;
  if (threadIdx.x % 32 == 0) to[own % p.head_size] = sum;
}

template <typename T, bool kPacked>
void launch_groups(const RopeGradParams& p, Context& context) {
  const bool has_norms = p.q.weight || p.k.weight;
  const auto kernel = has_norms ? rope_grad_kernel<T, kPacked, true> : rope_grad_kernel<T, kPacked, false>;
  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(p.head_size / 8));
  const dim3 threads(lanes, kThreads / lanes);
  const int64_t resident = resident_blocks(kernel, threads);

  GradWork work{p};
  const int heads[] = {p.heads, p.kv_heads, p.all_heads - p.heads - p.kv_heads};
  const HeadNormGradients gradients[] = {p.dq, p.dk, {}};
  unsigned blocks = 0;
  bool has_sums = false;
  for (int i = 0, first_head = 0; i < 3; first_head += heads[i++]) {
    const unsigned own = std::min(ceil_div(int64_t{p.tokens} * heads[i], threads.y),
                                  std::max<int64_t>(resident * heads[i] / p.all_heads, 1));
    work.groups[i] = {first_head, heads[i], blocks, own, gradients[i]};
    blocks += own;
    if (!gradients[i].weight && !gradients[i].bias) continue;
    work.groups[i].parts = static_cast<float*>(context.scratch(2 * own * p.head_size * sizeof(float)));
    has_sums = true;
  }
  if (blocks) launch(kernel, blocks, threads, stream_of(context), work, 0, Start::kEarly);
  if (has_sums)
    launch(add_rope_parts_kernel, 4 * p.head_size / (kThreads / 32), kThreads, stream_of(context), work, 0,
           Start::kEarly);
}

}  // namespace

void rope_grad_cuda(const RopeGradParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    aligned_to_16(p.x, p.dy, p.y, p.cos, p.sin, p.q.weight, p.k.weight) ? launch_groups<T, true>(p, context)
                                                                        : launch_groups<T, false>(p, context);
  });
}

}  // namespace ortops
