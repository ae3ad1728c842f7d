// A team of adjacent lanes takes a few heads of one token, with eight columns for each lane.
#include <bit>

#include "core/cuda/fragment.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/row.cuh"
#include "core/cuda/shared_memory.cuh"
#include "ops/rope/rope.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 128;

// A token's teams take q's heads, then k's, then v's. None mixes them, so it needs one weight.
struct RopeWork : RopeParams {
  unsigned first_k_team, first_v_team, teams;
};

// The token's row, or -1 for none.
__device__ __forceinline__ int row_of(const RopeParams& p, unsigned token) {
  if (token >= p.tokens) return -1;
  const int row = p.places ? p.places[token] : token;
  return row >= 0 && row < p.rows ? row : -1;
}

// Eight entries of a table or a weight, in T or in fp32. They are converted at their use, so that one load
// does not wait for another.
template <typename T>
class Entries {
 public:
  __device__ __forceinline__ Entries(const void* data, DType dtype, int64_t first, bool wanted)
      : is_fp32_(sizeof(T) == 4 || dtype == DType::kFloat32),
        wanted_(wanted),
        from_(pinned(static_cast<const uint4*>(data) + (first >> (is_fp32_ ? 2 : 3)))) {}

  __device__ __forceinline__ void prefetch() const {
    if (wanted_) prefetch_to_l2(from_);
  }

  __device__ __forceinline__ void read() {
    if (wanted_) low_ = __ldg(from_);
    if (wanted_ && is_fp32_) high_ = __ldg(from_ + 1);
  }

  __device__ __forceinline__ Floats<8> floats() const {
    if constexpr (sizeof(T) == 2) {
      if (!is_fp32_) return to_floats(Pack<T, 8>{{low_.x, low_.y, low_.z, low_.w}});
    }
    return to_floats(Pack<float, 8>{{low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w}});
  }

 private:
  bool is_fp32_, wanted_;
  const uint4* from_;
  uint4 low_{}, high_{};
};

// The means over a head of each of a team's sums.
template <int kHeads>
__device__ __forceinline__ void average_over_team(const RopeParams& p, float (&sums)[kHeads]) {
#pragma unroll 1
  for (int offset = blockDim.x / 2; offset > 0; offset /= 2)
    unrolled<kHeads>([&](int head) { sums[head] += __shfl_xor_sync(~0u, sums[head], offset); });
  const float share = reciprocal(p.head_size);
  unrolled<kHeads>([&](int head) { sums[head] *= share; });
}

// A whole warp calls this. Lanes past the head's end hold zeros, and `applies` is false for them.
template <int kHeads>
__device__ __forceinline__ void normalise(const RopeParams& p, bool applies, Floats<8> weight,
                                          const Floats<8>& bias, Floats<8> (&x)[kHeads]) {
  if (p.subtract_mean) {
    float means[kHeads] = {};
    unrolled<8 * kHeads>([&](int i) { means[i / 8] += x[i / 8][i % 8]; });
    average_over_team(p, means);
    if (applies) unrolled<8 * kHeads>([&](int i) { x[i / 8][i % 8] -= means[i / 8]; });
  }
  float squares[kHeads] = {};
  unrolled<8 * kHeads>([&](int i) { squares[i / 8] += x[i / 8][i % 8] * x[i / 8][i % 8]; });
  average_over_team(p, squares);
  if (!applies) return;
  if (p.zero_centered) unrolled<8>([&](int i) { weight[i] += 1; });
  unrolled<kHeads>([&](int head) {
    const float inverse_std = rsqrtf(squares[head] + p.eps);
    unrolled<8>([&](int i) { x[head][i] = x[head][i] * inverse_std * weight[i] + bias[i]; });
  });
}

// A whole warp calls this. `first` is the rotation of the lane's first column, `col`. The tables' values are
// the aligned eight around its entry.
template <int kHeads>
__device__ __forceinline__ void rotate(const RopeParams& p, bool applies, int col, const Rotation& first,
                                       Floats<8> cos, Floats<8> sin, Floats<8> (&x)[kHeads]) {
  if (!p.interleaved) {
    const int partner_lane = (threadIdx.y * blockDim.x + (applies ? first.partner : col) / 8) % 32;
    unrolled<8>([&](int i) { sin[i] *= first.sign; });
    return unrolled<8 * kHeads>([&](int i) {
      float& mine = x[i / 8][i % 8];
      const float partner = __shfl_sync(~0u, mine, partner_lane);
      if (applies) mine = mine * cos[i % 8] + partner * sin[i % 8];
    });
  }
  if (!applies) return;
  if (p.table_cols < p.rotary_dim) {  // four of the eight, each for a pair
    const Floats<8> all_cos = cos, all_sin = sin;
    const bool is_upper = first.entry & 4;
    unrolled<8>([&](int i) {
      cos[i] = is_upper ? all_cos[4 + i / 2] : all_cos[i / 2];
      sin[i] = is_upper ? all_sin[4 + i / 2] : all_sin[i / 2];
    });
  }
  unrolled<4 * kHeads>([&](int pair) {
    const int a = pair % 4 * 2, b = a + 1;
    Floats<8>& head = x[pair / 4];
    const float x_a = head[a], x_b = head[b];
    head[a] = x_a * cos[a] - x_b * sin[a], head[b] = x_b * cos[b] + x_a * sin[b];
  });
}

// A block is blockDim.y teams of blockDim.x lanes, a power of two. Lanes without work stay for the shuffles.
template <typename T, int kHeads>
__global__ void __launch_bounds__(kThreads, 5) rope_kernel(const RopeWork p) {
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y, token = index / p.teams,
                 team = index % p.teams;
  const bool is_q = team < p.first_k_team, is_v = team >= p.first_v_team;
  const int v_start = p.heads + p.kv_heads;
  const int head = is_q   ? team * kHeads
                   : is_v ? v_start + (team - p.first_v_team) * kHeads
                          : p.heads + (team - p.first_k_team) * kHeads;
  const int col = threadIdx.x * 8, cols = p.all_heads * p.head_size;
  const bool is_inside = token < p.tokens && col < p.head_size;
  const HeadNorm norm = p.norm_of(head);
  const bool normalises = is_inside && norm.weight, rotates = is_inside && p.rotates(head, col);
  const Rotation rotation = p.rotation_of(col);
  const int64_t entry = int64_t{token % p.table_rows} * p.table_cols + (rotation.entry & ~7);

  Entries<T> cos(p.cos, p.table_dtype, entry, rotates), sin(p.sin, p.table_dtype, entry, rotates);
  Entries<T> weight(norm.weight, p.weight_dtype, col, normalises);
  Entries<T> bias(norm.bias, p.weight_dtype, col, normalises && norm.bias);
  const int start = pinned(head * p.head_size + col);
  const int heads_left = pinned(is_inside ? (is_q ? p.heads : is_v ? p.all_heads : v_start) - head : 0);
  if constexpr (kHeads == 1) {  // x will come from L2, and these would come from memory
    if (team == 0) cos.prefetch(), sin.prefetch();
    if (token == 0) weight.prefetch(), bias.prefetch();
  }
  take_turn();

  const int row = row_of(p, token), count = row < 0 ? 0 : heads_left;
  const int64_t offset = int64_t{row} * cols + start;
  Pack<T, 8> packs[kHeads] = {};
  unrolled<kHeads>([&](int i) {
    if (i < count) packs[i] = load<8>(static_cast<const T*>(p.x) + offset + i * p.head_size);
  });
  weight.read(), bias.read(), cos.read(), sin.read();

  if (__any_sync(~0u, count > 0 && (normalises || rotates))) {
    Floats<8> x[kHeads];
    unrolled<kHeads>([&](int i) { x[i] = to_floats(packs[i]); });
    if (__any_sync(~0u, normalises)) normalise(p, normalises, weight.floats(), bias.floats(), x);
    if (p.rotary_dim) rotate(p, rotates, col, rotation, cos.floats(), sin.floats(), x);
    unrolled<kHeads>([&](int i) { packs[i] = to_pack<T>(x[i]); });
  }
  unrolled<kHeads>([&](int i) {
    if (i < count) store(static_cast<T*>(p.y) + offset + i * p.head_size, packs[i]);
  });
}

// For any alignment and rotary_dim: a warp for each head, which reads it again at each use.
template <typename T>
__global__ void __launch_bounds__(kThreads) rope_scalar_kernel(const RopeParams p) {
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y, token = index / p.all_heads;
  const int head = index % p.all_heads;
  take_turn();
  const int row = row_of(p, token);
  if (row < 0) return;
  const int64_t offset = (int64_t{row} * p.all_heads + head) * p.head_size;
  const T* x = static_cast<const T*>(p.x) + offset;
  const auto read = [](const void* data, DType dtype, int64_t at) {
    return dtype == DType::kFloat32 ? static_cast<const float*>(data)[at]
                                    : float(static_cast<const T*>(data)[at]);
  };
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for (int col = threadIdx.x; col < p.head_size; col += 32) sum += term(float(x[col]));
    return reduce_lanes<false>({sum}, 32).sum / p.head_size;
  };

  const HeadNorm norm = p.norm_of(head);
  float mean = 0, inverse_std = 1;
  if (norm.weight) {
    if (p.subtract_mean) mean = mean_of([](float value) { return value; });
    inverse_std = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + p.eps);
  }
  const auto normalised = [&](int col) {
    if (!norm.weight) return float(x[col]);
    const float weight = read(norm.weight, p.weight_dtype, col) + p.zero_centered;
    return (float(x[col]) - mean) * inverse_std * weight +
           (norm.bias ? read(norm.bias, p.weight_dtype, col) : 0);
  };
  const int64_t entries = int64_t{token % p.table_rows} * p.table_cols;
  for (int col = threadIdx.x; col < p.head_size; col += 32) {
    float value = normalised(col);
    if (p.rotates(head, col)) {
      const auto [partner, entry, sign] = p.rotation_of(col);
      value = value * read(p.cos, p.table_dtype, entries + entry) +
              sign * normalised(partner) * read(p.sin, p.table_dtype, entries + entry);
    }
    static_cast<T*>(p.y)[offset + col] = T(value);
  }
}

template <typename T, int kHeads>
void launch_teams(const RopeParams& p, unsigned lanes, cudaStream_t stream) {
  RopeWork work{p};
  work.first_k_team = ceil_div(p.heads, kHeads);
  work.first_v_team = work.first_k_team + ceil_div(p.kv_heads, kHeads);
  work.teams = work.first_v_team + ceil_div(p.all_heads - p.heads - p.kv_heads, kHeads);
  const dim3 threads(lanes, kThreads / lanes);
  launch(rope_kernel<T, kHeads>, ceil_div(int64_t{p.tokens} * work.teams, threads.y), threads, stream, work,
         0, Start::kEarly);
}

// A lane's columns are all rotated or all left, their partners lie in one lane, and a table's rows start
// on 16-byte boundaries.
bool fits_packs(const RopeParams& p) {
  return p.table_cols % 8 == 0 && p.rotary_dim % (p.interleaved ? 8 : 16) == 0 &&
         aligned_to_16(p.x, p.y, p.cos, p.sin, p.q.weight, p.q.bias, p.k.weight, p.k.bias);
}

}  // namespace

void rope_cuda(const RopeParams& p, Context& context) {
  if (p.tokens == 0) return;
  const cudaStream_t stream = stream_of(context);
  const int64_t heads = int64_t{p.tokens} * p.all_heads;
  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(p.head_size / 8));
  dispatch_float(p.dtype, [&]<typename T>() {
    if (!fits_packs(p))
      return launch(rope_scalar_kernel<T>, ceil_div(heads, kThreads / 32), {32, kThreads / 32}, stream, p, 0,
                    Start::kEarly);
    // An input that cannot fill the GPU is bound by latency. In a larger one, a thread moves 64 bytes.
    const bool is_small = heads * lanes <= int64_t{1024} * device_attribute(cudaDevAttrMultiProcessorCount);
    is_small ? launch_teams<T, 1>(p, lanes, stream) : launch_teams<T, 8 / sizeof(T)>(p, lanes, stream);
  });
}

}  // namespace ortops
