#include "ops/norm/cpu.h"

#include "ops/rope/rope.h"

namespace ortops {
namespace {

// Each row's token, or -1.
std::vector<int> tokens_by_row(const RopeParams& p) {
  std::vector<int> tokens(p.rows, -1);
  for (int token = 0; token < p.tokens; ++token) {
    const int row = p.places ? p.places[token] : token;
    require_value(row >= -1 && row < p.rows, "places holds ", row, ", expected -1 to ", p.rows - 1);
    if (row < 0) continue;
    require_value(tokens[row] < 0, "places holds ", row, " twice, expected one token for a row");
    tokens[row] = token;
  }
  return tokens;
}

void rotate(const RopeParams& p, const float* cos, const float* sin, std::span<float> head) {
  for (int pair = 0; pair < p.rotary_dim / 2; ++pair) {
    const int a = p.interleaved ? 2 * pair : pair;
    const Rotation first = p.rotation_of(a), second = p.rotation_of(first.partner);
    const float x_a = head[a], x_b = head[first.partner];
    head[a] = x_a * cos[first.entry] - x_b * sin[first.entry];
    head[first.partner] = x_b * cos[second.entry] + x_a * sin[second.entry];
  }
}

}  // namespace

void rope_cpu(const RopeParams& p, Context& context) {
  const std::vector<int> tokens = tokens_by_row(p);
  const cpu::RowNorm q_norm(p.q.weight, p.q.bias, p.weight_dtype, p.head_size, p.zero_centered),
      k_norm(p.k.weight, p.k.bias, p.weight_dtype, p.head_size, p.zero_centered);
  const int64_t cols = int64_t{p.all_heads} * p.head_size;
  context.parallel_for(p.rows, cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(cols), cos(p.table_cols), sin(p.table_cols);
    for (int64_t index = begin; index < end; ++index) {
      if (tokens[index] < 0) {
        std::ranges::fill(row, 0);
      } else {
        const int64_t entries = int64_t{tokens[index] % p.table_rows} * p.table_cols;
        cpu::load_floats(p.cos, p.table_dtype, entries, p.table_cols, cos.data());
        cpu::load_floats(p.sin, p.table_dtype, entries, p.table_cols, sin.data());
        cpu::load_floats(p.x, p.dtype, index * cols, cols, row.data());
        for (int head = 0; head < p.heads + p.kv_heads; ++head) {
          const std::span values = std::span(row).subspan(head * p.head_size, p.head_size);
          if (p.norm_of(head).weight)
            (head < p.heads ? q_norm : k_norm).apply(values, p.subtract_mean, p.eps);
          rotate(p, cos.data(), sin.data(), values);
        }
      }
      cpu::store_floats(row.data(), cols, p.y, p.dtype, index * cols);
    }
  });
}

}  // namespace ortops
