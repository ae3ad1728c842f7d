#include "core/cpu_numeric.h"
#include "ops/cached_attention/rules.h"

namespace ortops {
namespace {

using Params = CachedAttentionParams;

Run checked_run(const Params& p, int batch) {
  const int32_t* positions = p.positions + int64_t{batch} * p.queries;
  Run run{};
  for (int token = 0; token < p.queries; ++token) {
    const int position = positions[token];
    if (position == -1) continue;
    const auto require = [&](bool holds, const auto&... expected) {
      require_value(holds, "positions[", batch, ", ", token, "] is ", position, expected...);
    };
    require(position >= 0, ", expected -1 for padding");
    require(position < p.position_limit, ", and the rotary table has ", p.position_limit,
            " rows (RoPE's cos and sin)");
    if (!run.count) run = {token, 0, p.cache_lengths ? p.cache_lengths[batch] : position};
    require(token == run.first + run.count, ", and follows padding that follows other tokens");
    ++run.count;
  }
  require_value(run.slot >= 0 && run.slot <= p.keys - run.count, "row ", batch, " writes ", run.count,
                " slots from ", run.slot, " on, and the cache has ", p.keys);
  return run;
}

void normalise(const Params& p, std::span<float> head, const void* weight) {
  float gains[kMaxHeadSize];
  cpu::load_floats(weight, p.dtype, 0, p.head_size, gains);
  const float factor = 1 / std::sqrt(cpu::dot(head, head) / p.head_size + p.eps);
  for (int col = 0; col < p.head_size; ++col) head[col] *= factor * gains[col];
}

void rotate(const Params& p, std::span<float> head, int64_t position) {
  const int half = p.head_size / 2;
  for (int col = 0; col < half; ++col) {
    const float cos = p.cos[position * half + col], sin = p.sin[position * half + col];
    const float low = head[col], high = head[half + col];
    head[col] = low * cos - high * sin, head[half + col] = high * cos + low * sin;
  }
}

// Writes a token's queries to `q`, which is laid out as y, and its keys and values to the KV cache.
void place_token(const Params& p, int batch, int token, int slot, void* q) {
  float values[kMaxHeadSize];
  const std::span<float> head(values, p.head_size);
  for (int index = 0; index < p.heads + 2 * p.kv_heads; ++index) {
    const bool is_query = index < p.heads, is_value = index >= p.heads + p.kv_heads;
    cpu::load_floats(p.q.data, p.dtype, offset_in(p.q, p, batch, token, index), p.head_size, values);
    if (p.q_norm && !is_value) normalise(p, head, is_query ? p.q_norm : p.k_norm);
    if (p.cos && !is_value) rotate(p, head, p.positions[int64_t{batch} * p.queries + token]);
    const int64_t offset = is_query ? offset_in(p.y, p, batch, token, index)
                                    : offset_in(p.k, p, batch, slot, (index - p.heads) % p.kv_heads);
    cpu::store_floats(values, p.head_size, is_query ? q : is_value ? p.v.data : p.k.data, p.dtype, offset);
  }
}

// One head of one token. Padding sees no key, and gives zeros.
void attend(const Params& p, const Run& run, int batch, int token, int head, const void* q) {
  std::vector<int> slots;  // by distance
  for (int key = run.has(token) ? run.slot_of(token) : -1; key >= 0; --key) {
    if (!p.ancestors || key < run.tree_start(p) || run.is_ancestor(p, batch, token, key))
      slots.push_back(key);
    if (p.window && std::ssize(slots) == p.window) break;
  }
  const int64_t own = offset_in(p.y, p, batch, token, head);
  std::vector<float> query(p.head_size), row(p.head_size), weights(slots.size());
  const auto read = [&](const Tokens& cache, int slot) {
    const int64_t offset = offset_in(cache, p, batch, slot, head / (p.heads / p.kv_heads));
    cpu::load_floats(cache.data, p.dtype, offset, p.head_size, row.data());
  };
  if (run.has(token)) cpu::load_floats(q, p.dtype, own, p.head_size, query.data());
  for (size_t distance = 0; distance < slots.size(); ++distance) {
    read(p.k, slots[distance]);
    weights[distance] = score_of(p, head, cpu::dot(query, row), distance);
  }
  cpu::softmax_in_place(weights);
  std::vector<double> y(p.head_size);
  for (size_t distance = 0; distance < slots.size(); ++distance) {
    read(p.v, slots[distance]);
    for (int col = 0; col < p.head_size; ++col) y[col] += weights[distance] * row[col];
  }
  std::ranges::copy(y, row.begin());
  cpu::store_floats(row.data(), p.head_size, p.y.data, p.dtype, own);
}

}  // namespace

void cached_attention_cpu(const Params& p, Context& context) {
  const PackedRows rows(p, context);
  for (int batch = 0; batch < p.batch; ++batch) rows.record(p, batch, checked_run(p, batch));
  if (p.k.data != p.old_keys)
    std::copy_n(static_cast<const char*>(p.old_keys), p.cache_bytes(), static_cast<char*>(p.k.data));
  if (p.v.data != p.old_values)
    std::copy_n(static_cast<const char*>(p.old_values), p.cache_bytes(), static_cast<char*>(p.v.data));

  const int64_t tokens = int64_t{p.batch} * p.queries;
  context.parallel_for(tokens, p.q.token_stride, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int batch = index / p.queries, token = index % p.queries;
      if (const Run& run = rows.runs[batch]; run.has(token))
        place_token(p, batch, token, run.slot_of(token), rows.q);
    }
  });
  if (is_prefill(p)) return attention_cpu(rows.attention(p), context);
  context.parallel_for(tokens * p.heads, int64_t{p.keys} * p.head_size, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int batch = index / p.heads / p.queries;
      attend(p, rows.runs[batch], batch, index / p.heads % p.queries, index % p.heads, rows.q);
    }
  });
}

}  // namespace ortops
