// A block has only heads of q, of k or of v. A second kernel adds up the blocks' sums for a norm's weight and
// bias in a fixed order.
#include <bit>

#include "ops/rope/teams.cuh"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 128;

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

// A lane's part of a team's heads.
struct Share {
  int64_t offset, entries;  // of its first element, and of its token's row of the tables
  int col, count;           // count is 0 for a lane without work
  bool rotates;
};

// These give x, if there is a norm, and dy times the rotation's transpose. A whole warp calls this one.
template <typename T, int kHeads>
__device__ __forceinline__ void read_packs(const RopeGradParams& p, const Share& share, bool has_norm,
                                           Floats<8> (&x)[kHeads], Floats<8> (&gradients)[kHeads]) {
  Pack<T, 8> of_x[kHeads] = {}, of_dy[kHeads] = {};
  unrolled<kHeads>([&](int i) {
    const int64_t at = share.offset + i * p.head_size;
    if (i < share.count) of_dy[i] = load<8>(static_cast<const T*>(p.dy) + at);
    if (i < share.count && has_norm) of_x[i] = load<8>(static_cast<const T*>(p.x) + at);
  });
  const Rotation own = p.rotation_of(share.col), other = p.rotation_of(own.partner);
  Entries<T> cos(p.cos, p.table_dtype, share.entries + (own.entry & ~7), share.rotates);
  Entries<T> sin(p.sin, p.table_dtype, share.entries + (other.entry & ~7), share.rotates);
  cos.read(), sin.read();
  unrolled<kHeads>([&](int i) { gradients[i] = to_floats(of_dy[i]); });
  if (p.rotary_dim) {  // the transpose is the rotation by the partners' sines, negated
    const Floats<8> given = sin.floats();
    const bool swaps = p.interleaved && p.table_cols == p.rotary_dim;
    Floats<8> negated;
    unrolled<8>([&](int i) { negated[i] = -(swaps ? given[i ^ 1] : given[i]); });
    rotate(p, share.rotates, share.col, own, cos.floats(), negated, gradients);
  }
  unrolled<kHeads>([&](int i) { x[i] = to_floats(of_x[i]); });
}

// For any alignment and rotary_dim.
template <typename T>
__device__ __forceinline__ void read_elements(const RopeGradParams& p, const Share& share, bool has_norm,
                                              Floats<8>& x, Floats<8>& gradient) {
  x = gradient = {};
  if (!share.count) return;
  const T* const dy = static_cast<const T*>(p.dy) + share.offset - share.col;
  unrolled<8>([&](int i) {
    if (has_norm) x[i] = static_cast<const T*>(p.x)[share.offset + i];
    gradient[i] = dy[share.col + i];
    if (!share.rotates || share.col + i >= p.rotary_dim) return;
    const Rotation own = p.rotation_of(share.col + i), other = p.rotation_of(own.partner);
    gradient[i] = gradient[i] * element_of<T>(p.cos, p.table_dtype, share.entries + own.entry) +
                  other.sign * float(dy[own.partner]) *
                      element_of<T>(p.sin, p.table_dtype, share.entries + other.entry);
  });
}

// A whole warp calls this. Heads from `count` on hold zeros. Overwrites x.
template <int kHeads>
__device__ __forceinline__ void differentiate_norm(const RopeParams& p, int count, const Floats<8>& weight,
                                                   Floats<8> (&x)[kHeads], Floats<8> (&gradients)[kHeads],
                                                   Floats<8>& dweight, Floats<8>& dbias) {
  const auto for_all = [](auto visit) { unrolled<8 * kHeads>([&](int i) { visit(i / 8, i % 8); }); };
  const auto means_of = [&](auto term) {
    Floats<kHeads> sums{};
    for_all([&](int head, int i) { sums[head] += term(head, i); });
    average_over_team(p, sums.values);
    return sums;
  };
  if (p.subtract_mean) {
    const Floats means = means_of([&](int head, int i) { return x[head][i]; });
    if (count) for_all([&](int head, int i) { x[head][i] -= means[head]; });
  }
  Floats inverse_stds = means_of([&](int head, int i) { return x[head][i] * x[head][i]; });
  unrolled<kHeads>(
      [&](int head) { inverse_stds[head] = head < count ? rsqrtf(inverse_stds[head] + p.eps) : 0; });
  for_all([&](int head, int i) {
    x[head][i] *= inverse_stds[head];
    dweight[i] += gradients[head][i] * x[head][i], dbias[i] += gradients[head][i];
    gradients[head][i] *= weight[i];
  });
  const Floats along_x = means_of([&](int head, int i) { return gradients[head][i] * x[head][i]; });
  if (p.subtract_mean) {
    const Floats means = means_of([&](int head, int i) { return gradients[head][i]; });
    for_all([&](int head, int i) { gradients[head][i] -= means[head]; });
  }
  for_all([&](int head, int i) {
    gradients[head][i] = (gradients[head][i] - x[head][i] * along_x[head]) * inverse_stds[head];
  });
}

// That a team takes at a time.
template <typename T, bool kPacked>
constexpr int kTeamHeads = kPacked ? 8 / sizeof(T) : 1;

template <typename T, bool kPacked, bool kHasNorms>
__global__ void __launch_bounds__(kThreads, kHasNorms ? 3 : 5)
    rope_grad_kernel(const __grid_constant__ GradWork p) {
  constexpr int kHeads = kTeamHeads<T, kPacked>;
  const HeadGroup& group =
      p.groups[(blockIdx.x >= p.groups[1].first_block) + (blockIdx.x >= p.groups[2].first_block)];
  const unsigned block = blockIdx.x - group.first_block, teams = (group.heads + kHeads - 1) / kHeads;
  const int col = threadIdx.x * 8;
  const void* const weights = kHasNorms ? p.norm_of(group.first_head).weight : nullptr;
  take_turn();
  Floats<8> weight{}, dweight{}, dbias{};
  if (weights && col < p.head_size)
    unrolled<8>(
        [&](int i) { weight[i] = element_of<T>(weights, p.weight_dtype, col + i) + p.zero_centered; });

  for (unsigned first = block * blockDim.y; first < p.tokens * teams; first += group.blocks * blockDim.y) {
    const unsigned token = (first + threadIdx.y) / teams;
    const int own = (first + threadIdx.y) % teams * kHeads, head = group.first_head + own;
    const bool is_inside = token < p.tokens && col < p.head_size;
    const Share share{(int64_t{token} * p.all_heads + head) * p.head_size + col,
                      int64_t{token % p.table_rows} * p.table_cols, col, is_inside ? group.heads - own : 0,
                      is_inside && p.rotates(head, col)};
    Floats<8> x[kHeads], gradients[kHeads];
    if constexpr (kPacked) {
      read_packs<T>(p, share, weights, x, gradients);
    } else {
      read_elements<T>(p, share, weights, x[0], gradients[0]);
    }
    if (weights) differentiate_norm(p, share.count, weight, x, gradients, dweight, dbias);
    T* const dx = static_cast<T*>(p.y) + share.offset;
    if constexpr (kPacked) {
      unrolled<kHeads>([&](int i) {
        if (i < share.count) store(dx + i * p.head_size, to_pack<T>(gradients[i]));
      });
    } else if (share.count) {
      unrolled<8>([&](int i) { dx[i] = T(gradients[0][i]); });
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
#pragma unroll 4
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
    const unsigned own = std::min(ceil_div(p.tokens * ceil_div(heads[i], kTeamHeads<T, kPacked>), threads.y),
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
    fits_packs(p) && aligned_to_16(p.dy) ? launch_groups<T, true>(p, context)
                                         : launch_groups<T, false>(p, context);
  });
}

}  // namespace ortops
