#include <set>
#include <unordered_map>
#include <utility>

#include "core/cpu_numeric.h"
#include "ops/cached_attention/codes.h"
#include "ops/cached_attention/rules.h"

namespace ortops {
namespace {

using Params = CachedAttentionParams;

void check_bounds(const Params& p) {
  require_value(p.row_starts[0] == 0, "query_starts begins at ", p.row_starts[0], ", expected 0");
  int prefills = 0;
  for (int batch = 0; batch < p.batch; ++batch) {
    const int start = p.row_starts[batch], end = p.row_starts[batch + 1];
    require_value(start <= end && end <= p.tokens, "query_starts[", batch + 1, "] is ", end, ", expected ",
                  start, " to ", p.tokens, " (the tokens)");
    require_value(end - start <= p.queries, "sequence ", batch, " has ", end - start,
                  " tokens, and max_queries is ", p.queries);
    prefills += end - start > 1;
  }
  require_value(!p.codes.are_used || prefills <= p.codes.most_prefills, prefills,
                " sequences have more than one token, and max_prefills is ", p.codes.most_prefills);
}

Run checked_run(const Params& p, int batch) {
  const Span span = span_of(p, batch);
  Run run{span, 0, 0, 0};
  for (int token = 0; token < span.size; ++token) {
    const int position = p.positions[span.start + token];
    if (position == -1) continue;
    const auto require = [&](bool holds, const auto&... expected) {
      if (holds) return;
      const std::string index = p.row_starts ? concat(span.start + token) : concat(batch, ", ", token);
      require_value(false, "positions[", index, "] is ", position, expected...);
    };
    require(position >= 0, ", expected -1 for padding");
    require(position < p.position_limit, ", and the rotary table has ", p.position_limit,
            " rows (RoPE's cos and sin)");
    if (!run.count) run = {span, token, 0, p.cache_lengths ? p.cache_lengths[batch] : position};
    require(token == run.first + run.count, ", and follows padding that follows other tokens");
    ++run.count;
  }
  const int written = p.is_cross ? 0 : run.count;
  require_value(run.slot >= 0 && run.slot <= p.keys - written, p.row_starts ? "sequence " : "row ", batch,
                " writes ", written, " slots from ", run.slot, " on, and the ",
                p.row_starts ? "block table" : "cache", " has ", p.keys);
  return run;
}

// The slots that a token sees, by distance.
std::vector<int> seen_slots(const Params& p, const Run& run, int token) {
  std::vector<int> slots;
  for (int key = run.end_seen(p, token) - 1; key >= 0; --key) {
    if (key < run.tree_start(p) || run.is_ancestor(p, token, key)) slots.push_back(key);
    if (p.window && std::ssize(slots) == p.window) break;
  }
  return slots;
}

// Whether each block in use is written.
using BlockUses = std::unordered_map<int, bool>;

void check_blocks(const Params& p, const Run& run, int batch, BlockUses& uses) {
  if (!run.count || !run.end_seen(p, run.first)) return;
  const int shift = p.paging.shift, last = (run.end_seen(p, run.first + run.count - 1) - 1) >> shift;
  std::set<int> entries;
  if (run.is_tree(p)) {
    for (int token = run.first; run.has(token); ++token) {
      for (int slot : seen_slots(p, run, token)) entries.insert(slot >> shift);
    }
  } else {
    for (int entry = run.first_seen(p, run.first) >> shift; entry <= last; ++entry) entries.insert(entry);
  }
  for (int entry : entries) {
    const int block = *p.paging.entry_of(batch, entry << shift);
    const auto require = [&](bool holds, const auto&... cause) {
      require_value(holds, "block_table[", batch, ", ", entry, "] is ", block, cause...);
    };
    require(block >= 0 && block < p.paging.blocks, ", and the cache has ", p.paging.blocks, " blocks");
    const bool writes = !p.is_cross && entry >= run.slot >> shift;
    const auto [use, is_first] = uses.emplace(block, writes);
    require(is_first || !(writes || use->second), ", which is written while it is shared");
  }
}

void normalise(const Params& p, std::span<float> values, const void* weight) {
  const float factor = 1 / std::sqrt(cpu::dot(values, values) / values.size() + p.eps);
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    for (size_t col = 0; col < values.size(); ++col)
      values[col] *= factor * static_cast<const T*>(weight)[col];
  });
}

// The call that is left once the norms over all heads have been applied to a copy of qkv.
Params after_whole_norms(Params p, Context& context) {
  const int64_t width = p.q.token_stride, queries = p.heads * p.head_size, keys = p.kv_heads * p.head_size;
  void* normalised = context.scratch(p.tokens * width * float_bytes(p.dtype));
  context.parallel_for(p.tokens, width, [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t token = begin; token < end; ++token) {
      cpu::load_floats(p.q.data, p.dtype, token * width, width, row.data());
      normalise(p, std::span(row).first(queries), p.q_norm);
      normalise(p, std::span(row).subspan(queries, keys), p.k_norm);
      cpu::store_floats(row.data(), width, normalised, p.dtype, token * width);
    }
  });
  p.q.data = normalised, p.q_norm = p.k_norm = nullptr, p.norms_all_heads = false;
  return p;
}

void rotate(const Params& p, std::span<float> head, int64_t position) {
  const int half = p.head_size / 2;
  for (int col = 0; col < half; ++col) {
    const float cos = p.cos[position * half + col], sin = p.sin[position * half + col];
    const float low = head[col], high = head[half + col];
    head[col] = low * cos - high * sin, head[half + col] = high * cos + low * sin;
  }
}

void round_to_dtype(const Params& p, std::span<float> values) {
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    for (float& value : values) value = T(value);
  });
}

void smooth(const Params& p, int index, std::span<float> head) {
  const float *offsets = p.codes.key_offset, *scales = p.codes.key_scale;
  round_to_dtype(p, head);
  for (int channel = first_channel(p, index); float& x : head) {
    x = smoothed(x, offsets ? offsets[channel] : 0, scales ? scales[channel] : 1, index < p.heads);
    ++channel;
  }
}

void write_head(const Params& p, bool is_value, int place, int kv_head, std::span<const float> head) {
  void* cache = (is_value ? p.v : p.k).data;
  const int64_t offset = offset_in(p.k, p, 0, place, kv_head);
  if (!p.codes.are_used) return cpu::store_floats(head.data(), p.head_size, cache, p.dtype, offset);
  float largest = 0;
  for (float value : head) largest = std::isnan(value) ? value : std::max(largest, std::fabs(value));
  float scale = scale_for(largest, is_value);
  round_to_dtype(p, {&scale, 1});
  cpu::store_floats(&scale, 1, p.codes.scales, p.dtype, scales_at(p, place, kv_head) + is_value);
  std::ranges::transform(head, static_cast<uint8_t*>(cache) + offset, [&](float value) -> uint8_t {
    return is_value ? cpu::to_float8_e4m3(value / scale)
                    : cpu::to_int8(std::max(value / scale, -kLargestKeyCode));
  });
}

void read_head(const Params& p, bool is_value, int place, int kv_head, std::span<float> head) {
  const void* cache = (is_value ? p.v : p.k).data;
  const int64_t offset = offset_in(p.k, p, 0, place, kv_head);
  if (!p.codes.are_used) return cpu::load_floats(cache, p.dtype, offset, p.head_size, head.data());
  float scale;
  cpu::load_floats(p.codes.scales, p.dtype, scales_at(p, place, kv_head) + is_value, 1, &scale);
  const uint8_t* codes = static_cast<const uint8_t*>(cache) + offset;
  std::transform(codes, codes + p.head_size, head.begin(), [&](uint8_t code) {
    return scale * (is_value ? cpu::from_float8_e4m3(code) : float(int8_t(code)));
  });
  round_to_dtype(p, head);
}

// Writes a token's queries to `q`, which is laid out as y, and its keys and values to the KV cache.
void place_token(const Params& p, const Run& run, int batch, int token, void* q) {
  float values[kMaxHeadSize];
  const std::span<float> head(values, p.head_size);
  for (int index = 0; index < p.joined_heads(); ++index) {
    const bool is_query = index < p.heads, is_value = index >= p.heads + p.kv_heads;
    cpu::load_floats(p.q.data, p.dtype, offset_in(p.q, p, 0, run.start + token, index), p.head_size, values);
    if (p.q_norm && !is_value) normalise(p, head, is_query ? p.q_norm : p.k_norm);
    if (p.cos && !is_value) rotate(p, head, p.positions[run.start + token]);
    if (p.codes.are_used && !is_value) smooth(p, index, head);
    if (is_query) {
      cpu::store_floats(values, p.head_size, q, p.dtype, offset_in(p.y, p, 0, run.start + token, index));
    } else {
      write_head(p, is_value, place_of(p, batch, run.slot_of(token)), (index - p.heads) % p.kv_heads, head);
    }
  }
}

// One head of one token.
void attend(const Params& p, const Run& run, int batch, int token, int head, const void* q) {
  const std::vector<int> slots = seen_slots(p, run, token);
  const int64_t own = offset_in(p.y, p, 0, run.start + token, head);
  std::vector<float> query(p.head_size), row(p.head_size), weights(slots.size());
  const auto read = [&](bool is_value, int slot) {
    read_head(p, is_value, place_of(p, batch, slot), head / (p.heads / p.kv_heads), row);
  };
  cpu::load_floats(q, p.dtype, own, p.head_size, query.data());
  for (size_t distance = 0; distance < slots.size(); ++distance) {
    read(false, slots[distance]);
    weights[distance] = score_of(p, head, cpu::dot(query, row), distance);
  }
  cpu::softmax_in_place(weights, sink_of(p, head));
  std::vector<double> y(p.head_size);
  for (size_t distance = 0; distance < slots.size(); ++distance) {
    read(true, slots[distance]);
    for (int col = 0; col < p.head_size; ++col) y[col] += weights[distance] * row[col];
  }
  std::ranges::copy(y, row.begin());
  cpu::store_floats(row.data(), p.head_size, p.y.data, p.dtype, own);
}

// A whole run through Attention's kernel, on a copy of the slots that it sees.
void prefill(const Params& cached, const Run& run, int batch, void* q, Context& context) {
  const int first = run.first_seen(cached, run.first), end = run.end_seen(cached, run.first + run.count - 1);
  const int64_t element = float_bytes(cached.dtype), width = int64_t{cached.kv_heads} * cached.head_size;
  const int64_t skipped = (run.start + run.first) * cached.y.token_stride * element;
  AttentionParams p = cached;
  p.batch = 1, p.queries = run.count, p.keys = end - first, p.paging = {};
  p.q = {static_cast<char*>(q) + skipped, 0, p.y.token_stride};
  p.y.data = static_cast<char*>(p.y.data) + skipped;
  std::vector<char> copies(2 * p.keys * width * element);
  std::vector<float> head(p.head_size);
  char* to = copies.data();
  for (Tokens* cache : {&p.k, &p.v}) {
    const Tokens from = std::exchange(*cache, {to, 0, width});
    for (int slot = first; slot < end; ++slot, to += width * element) {
      const int place = place_of(cached, batch, slot);
      if (!cached.codes.are_used) {
        std::copy_n(static_cast<const char*>(from.data) + place * from.token_stride * element,
                    width * element, to);
      } else {
        for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
          read_head(cached, cache == &p.v, place, kv_head, head);
          cpu::store_floats(head.data(), p.head_size, to, p.dtype, kv_head * p.head_size);
        }
      }
    }
  }
  attention_cpu(p, context);
}

}  // namespace

void cached_attention_cpu(const Params& p, Context& context) {
  if (p.norms_all_heads) return cached_attention_cpu(after_whole_norms(p, context), context);
  if (p.row_starts) check_bounds(p);
  std::vector<Run> runs;
  BlockUses uses;
  std::vector<std::pair<int, int>> placed, decoded;  // a row, and its token
  for (int batch = 0; batch < p.batch; ++batch) {
    const Run& run = runs.emplace_back(checked_run(p, batch));
    if (p.paging.table) check_blocks(p, run, batch, uses);
    for (int token = run.first; run.has(token); ++token) {
      placed.emplace_back(batch, token);
      if (!is_prefill(p, run.size)) decoded.emplace_back(batch, token);
    }
  }
  const auto keep = [](const void* old, int64_t bytes, void* to) {
    if (to != old) std::copy_n(static_cast<const char*>(old), bytes, static_cast<char*>(to));
  };
  keep(p.old_keys, p.cache_bytes, p.k.data), keep(p.old_values, p.cache_bytes, p.v.data);
  keep(p.codes.old_scales, p.codes.scale_bytes, p.codes.scales);

  const int64_t y_bytes = p.tokens * p.y.token_stride * float_bytes(p.dtype);
  std::fill_n(static_cast<char*>(p.y.data), y_bytes, 0);  // for padding
  void* q = context.scratch(y_bytes);
  context.parallel_for(placed.size(), p.q.token_stride, [&](int64_t begin, int64_t end) {
    for (const auto& [batch, token] : std::span(placed).subspan(begin, end - begin))
      place_token(p, runs[batch], batch, token, q);
  });
  for (int batch = 0; batch < p.batch; ++batch) {
    if (runs[batch].count && is_prefill(p, runs[batch].size)) prefill(p, runs[batch], batch, q, context);
  }
  context.parallel_for(decoded.size() * p.heads, int64_t{p.keys} * p.head_size,
                       [&](int64_t begin, int64_t end) {
                         for (int64_t index = begin; index < end; ++index) {
                           const auto [batch, token] = decoded[index / p.heads];
                           attend(p, runs[batch], batch, token, index % p.heads, q);
                         }
                       });
}

}  // namespace ortops
