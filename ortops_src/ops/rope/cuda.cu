#include <bit>

#include "ops/rope/teams.cuh"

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
    const float weight = element_of<T>(norm.weight, p.weight_dtype, col) + p.zero_centered;
    return (float(x[col]) - mean) * inverse_std * weight +
           (norm.bias ? element_of<T>(norm.bias, p.weight_dtype, col) : 0);
  };
  const int64_t entries = int64_t{token % p.table_rows} * p.table_cols;
  for (int col = threadIdx.x; col < p.head_size; col += 32) {
    float value = normalised(col);
    if (p.rotates(head, col)) {
      const auto [partner, entry, sign] = p.rotation_of(col);
      value = value * element_of<T>(p.cos, p.table_dtype, entries + entry) +
              sign * normalised(partner) * element_of<T>(p.sin, p.table_dtype, entries + entry);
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
