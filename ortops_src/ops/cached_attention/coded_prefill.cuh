// Prefill over an 8-bit KV cache. The slots that a row sees are widened into scratch memory for Attention's
// kernel, for as many rows at a time as kWidenedBytes hold, and at least one.
#pragma once

#include "ops/cached_attention/coded_tile.cuh"
#include "ops/cached_attention/codes.h"
#include "ops/cached_attention/heads.cuh"

namespace ortops::cuda {

constexpr int64_t kWidenedBytes = 256 << 20;
constexpr int kWidenThreads = 256, kWidenedSlots = 8;  // by a block

struct CodedRows : CachedAttentionParams {
  int least_tokens;     // of a row for prefill; decode takes the shorter ones
  int count;            // of such rows, at most
  int at_once;          // of them
  int slots_each;       // that one of them may see
  Run* runs;            // [batch]
  Sequence* sequences;  // [count], with keys that count from the first one seen
  void* widened;        // [2, at_once, slots_each, kv_heads, head_size]
};

// A warp for each row. The rows for prefill come first among the sequences, and the others are empty there.
static __global__ void __launch_bounds__(32) list_rows_kernel(const CodedRows p) {
  const int batch = blockIdx.x;
  take_turn();
  const Run run = find_run<16>(p, batch, 0, has_sound_bounds(p) ? INT_MAX : 0);
  int earlier = 0, all = 0;
  for (int row = threadIdx.x; row < p.batch; row += 32) {
    const bool is_long = span_of(p, row).size >= p.least_tokens;
    earlier += is_long && row < batch, all += is_long;
  }
  earlier = __reduce_add_sync(~0u, earlier), all = __reduce_add_sync(~0u, all);
  const bool is_long = span_of(p, batch).size >= p.least_tokens;
  const int rank = is_long ? earlier : all + batch - earlier;
  if (is_long && rank >= p.count) {  // max_prefills was wrong: NaN
    const int64_t packs = p.y.token_stride / (p.dtype == DType::kFloat32 ? 4 : 8);
    for (int64_t pack = threadIdx.x; pack < run.size * packs; pack += 32)
      static_cast<uint4*>(p.y.data)[run.start * packs + pack] = {~0u, ~0u, ~0u, ~0u};
  }
  if (threadIdx.x) return;
  p.runs[batch] = run;
  if (rank >= p.count) return;
  Sequence sequence{batch, 0, 0, 0, 0, 0};
  if (is_long && run.count) {
    const int skipped = run.first_seen(p, run.first), slot = run.slot - skipped;
    sequence = {batch,     run.start + run.first, rank % p.at_once * p.slots_each,
                run.count, slot + run.count,      slot};
  }
  p.sequences[rank] = sequence;
}

template <typename T>
__global__ void __launch_bounds__(kWidenThreads) widen_rows_kernel(const CodedRows p) {
  const unsigned blocks_each = ceil_div(p.slots_each, kWidenedSlots);
  take_turn();
  const Sequence sequence = p.sequences[blockIdx.x / blocks_each];
  const int key = blockIdx.x % blocks_each * kWidenedSlots + threadIdx.x / 32;
  if (key >= sequence.keys) return;
  const int place = place_of(p, sequence.index, p.runs[sequence.index].slot - sequence.row_offset + key);
  const int width = p.k.token_stride;
#pragma unroll 2
  for (int col = threadIdx.x % 32 * 8; col < width; col += 32 * 8) {
    unrolled<2>([&](int is_value) {
      uint2 codes{};
      float scale = 0;
      if (place >= 0) {
        codes = *reinterpret_cast<const uint2*>(static_cast<const uint8_t*>((is_value ? p.v : p.k).data) +
                                                int64_t{place} * width + col);
        scale = static_cast<const T*>(p.codes.scales)[scales_at(p, place, col / p.head_size) + is_value];
      }
      const Floats low = scaled_codes(codes.x, scale, is_value),
                   high = scaled_codes(codes.y, scale, is_value);
      const int64_t row = int64_t{is_value} * p.at_once * p.slots_each + sequence.first_key + key;
      store(static_cast<T*>(p.widened) + row * width + col,
            to_pack<T>(Floats<8>{{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}}));
    });
  }
}

// Finds every row's run, and lists those of more than `most_decoded` tokens.
inline CodedRows list_rows(const CachedAttentionParams& p, int most_decoded, Context& context) {
  CodedRows rows{p, most_decoded + 1};
  if (most_decoded < p.queries)
    rows.count = std::min({most_decoded ? p.codes.most_prefills : 1, p.batch, p.tokens / rows.least_tokens});
  rows.slots_each = p.window ? std::min(p.keys, p.window + p.queries) : p.keys;
  const int64_t bytes_each = 2 * p.k.token_stride * rows.slots_each * float_bytes(p.dtype);
  rows.at_once =
      std::max<int64_t>(std::min<int64_t>(kWidenedBytes / std::max<int64_t>(bytes_each, 1), rows.count), 1);
  rows.runs = static_cast<Run*>(context.scratch(p.batch * sizeof(Run) + rows.count * sizeof(Sequence)));
  rows.sequences = reinterpret_cast<Sequence*>(rows.runs + p.batch);
  if (rows.count) rows.widened = context.scratch(rows.at_once * bytes_each);
  launch(list_rows_kernel, p.batch, 32, stream_of(context), rows, 0, Start::kEarly);
  return rows;
}

template <typename T>
void launch_coded_prefill(CodedRows rows, void* placed_q, Context& context) {
  AttentionParams whole = rows;
  whole.paging = {}, whole.q = {placed_q, 0, rows.y.token_stride};
  whole.queries = rows.tokens, whole.keys = rows.at_once * rows.slots_each;
  whole.k.data = rows.widened,
  whole.v.data = static_cast<T*>(rows.widened) + whole.keys * rows.k.token_stride;
  for (int left = rows.count; left > 0; left -= rows.at_once, rows.sequences += rows.at_once) {
    whole.listed = rows.sequences, whole.batch = std::min(left, rows.at_once);
    launch(widen_rows_kernel<T>, whole.batch * ceil_div(rows.slots_each, kWidenedSlots), kWidenThreads,
           stream_of(context), rows, 0, Start::kEarly);
    attention_cuda(whole, context);
  }
}

}  // namespace ortops::cuda
