// Under GQA there may be too few tiles of keys to fill the GPU. Each group of heads is then split into parts,
// whose dk and dv are written in fp32, and added up by a further kernel.
#pragma once

#include "ops/attention/sm90_grad_work.cuh"

namespace ortops::cuda::sm90 {

// The fewest that give each multiprocessor a few tiles, as causal ones differ in their work.
inline int parts_of_group(const AttentionParams& p, int tile_keys) {
  const int64_t tiles = stored_batch(p) * p.kv_heads * ceil_div(p.keys, tile_keys);
  const int group = p.heads / p.kv_heads, wanted = 5 * device_attribute(cudaDevAttrMultiProcessorCount) / 2;
  int parts = std::min<int64_t>(ceil_div(wanted, tiles), group);
  while (group % parts) ++parts;
  return parts;
}

inline Tokens room_for_parts(const GradPipeline& p, Context& context) {
  const int64_t token_stride = int64_t{p.by_key.heads} * p.head_size, batch_stride = p.keys * token_stride;
  void* const parts = context.scratch(stored_batch(p) * batch_stride * sizeof(float));
  return {parts, p.query_starts.data ? 0 : batch_stride, token_stride};
}

constexpr int kPartThreads = 256;

// Of dk, or of dv. A thread takes one of each.
inline __host__ __device__ int64_t key_packs(const AttentionParams& p) {
  return stored_batch(p) * p.keys * p.kv_heads * (p.head_size / 8);
}

template <typename T>
__global__ void __launch_bounds__(kPartThreads) add_key_parts_kernel(const __grid_constant__ GradPipeline p) {
  take_turn();
  // There are few enough to count in 32 bits.
  const unsigned index = blockIdx.x * kPartThreads + threadIdx.x, packs = p.head_size / 8;
  if (index >= key_packs(p)) return;
  const int col = index % packs * 8, head = index / packs % p.kv_heads, row = index / packs / p.kv_heads;
  const auto add_up = [&](const Tokens& parts, const Tokens& to) {
    const auto first_of = [&](const Tokens& tokens, int own) {
      return offset_in(tokens, p, row / p.keys, row % p.keys, own) + col;
    };
    Floats<8> sum{};
#pragma unroll 4
    for (int part = 0; part < p.parts; ++part)
      sum +=
          to_floats(load<8>(static_cast<const float*>(parts.data) + first_of(parts, head * p.parts + part)));
    store(static_cast<T*>(to.data) + first_of(to, head), to_pack<T>(sum));
  };
  add_up(p.dk_parts, p.dk), add_up(p.dv_parts, p.dv);
}

}  // namespace ortops::cuda::sm90
