#include "ops/norm/cpu.h"

#include "ops/moe/moe.h"
#include "ops/weight_only/cpu.h"

namespace ortops {
namespace {

// A token that an expert takes.
struct Taken {
  int64_t token;
  float weight;
};

// Each expert's tokens.
std::vector<std::vector<Taken>> route(const MoEParams& p) {
  std::vector<std::vector<Taken>> taken(p.experts);
  std::vector<float> logits(p.experts);
  std::vector<int> order(p.experts);
  for (int64_t token = 0; token < p.tokens; ++token) {
    cpu::load_floats(p.logits, p.logits_dtype, token * p.experts, p.experts, logits.data());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + p.top_k, {},
                              [&](int expert) { return std::pair(~key_of(logits[expert]), expert); });
    const auto share = [&](int rank) { return std::exp(double{logits[order[rank]]} - logits[order[0]]); };
    double sum = 0;
    for (int rank = 0; rank < (p.normalize ? p.top_k : p.experts); ++rank) sum += share(rank);
    for (int rank = 0; rank < p.top_k; ++rank)
      taken[order[rank]].push_back({token, float(share(rank) / sum)});
  }
  return taken;
}

void round_to(DType dtype, std::span<float> values) {
  cpu::dispatch_float(dtype, [&]<typename T>() {
    for (float& value : values) value = T(value);
  });
}

// [tokens, hidden], as the experts read it.
std::vector<float> input_of(const MoEParams& p, Context& context) {
  std::vector<float> x(int64_t{p.tokens} * p.hidden);
  const cpu::RowNorm norm(p.norm_weight, nullptr, p.norm_dtype, p.hidden, false);
  context.parallel_for(p.tokens, p.hidden, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const std::span row(&x[token * p.hidden], p.hidden);
      cpu::load_floats(p.x, p.dtype, token * p.hidden, p.hidden, row.data());
      if (p.norm_weight) norm.apply(row, false, p.eps), round_to(p.dtype, row);
    }
  });
  return x;
}

void dequantize_expert(const MoEParams& p, const Experts& layer, int expert, std::span<float> to,
                       Context& context) {
  std::vector<uint16_t> narrow(p.dtype == DType::kFloat32 ? 0 : to.size());
  void* rounded = narrow.empty() ? static_cast<void*>(to.data()) : narrow.data();
  dequantize_cpu(layer.in_groups, int64_t{expert} * layer.rows, layer.rows, rounded, p.dtype, context);
  context.parallel_for(narrow.size(), 1, [&](int64_t begin, int64_t end) {
    cpu::load_floats(rounded, p.dtype, begin, end - begin, to.data() + begin);
  });
}

// An expert's weight in fp32, without its rows' scales: itself, or a copy in `room`.
const float* weight_of(const MoEParams& p, const Experts& layer, int expert, std::vector<float>& room,
                       Context& context) {
  const int64_t count = int64_t{layer.rows} * layer.terms, first = expert * count;
  if (p.weight_dtype == DType::kFloat32) return static_cast<const float*>(layer.weight) + first;
  room.resize(count);
  if (layer.in_groups.codes) {
    dequantize_expert(p, layer, expert, room, context);
    return room.data();
  }
  context.parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    if (!layer.scale)
      return cpu::load_floats(layer.weight, p.dtype, first + begin, end - begin, &room[begin]);
    const int8_t* codes = static_cast<const int8_t*>(layer.weight) + first;
    const bool is_int8 = p.weight_dtype == DType::kInt8;
    for (int64_t i = begin; i < end; ++i) room[i] = is_int8 ? codes[i] : cpu::from_float8_e4m3(codes[i]);
  });
  return room.data();
}

// From [tokens, terms] to [tokens, rows].
std::vector<float> apply(const MoEParams& p, const Experts& layer, int expert, std::span<const float> x,
                         std::vector<float>& room, Context& context) {
  const int64_t tokens = x.size() / layer.terms, first = int64_t{expert} * layer.rows;
  std::vector<float> y(tokens * layer.rows), bias(layer.rows);
  context.gemm({x.data(), weight_of(p, layer, expert, room, context), y.data(), tokens, layer.rows,
                layer.terms, false, true});
  if (layer.bias) cpu::load_floats(layer.bias, p.dtype, first, layer.rows, bias.data());
  for (int64_t token = 0; (layer.scale || layer.bias) && token < tokens; ++token) {
    float* sums = &y[token * layer.rows];
    for (int row = 0; row < layer.rows; ++row)
      sums[row] = sums[row] * (layer.scale ? layer.scale[first + row] : 1) + bias[row];
  }
  return y;
}

// From [tokens, 2 * inner] to [tokens, inner].
std::vector<float> gated(const MoEParams& p, std::span<const float> sums, Context& context) {
  std::vector<float> hidden(sums.size() / 2);
  context.parallel_for(hidden.size() / p.inner, 2 * p.inner, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const float* gates = &sums[2 * token * p.inner];
      const std::span row(&hidden[token * p.inner], p.inner);
      p.gate.with_function(
          [&](auto gate) { std::transform(gates, gates + p.inner, gates + p.inner, row.data(), gate); });
      round_to(p.dtype, row);
    }
  });
  return hidden;
}

}  // namespace

void moe_cpu(const MoEParams& p, Context& context) {
  const std::vector<std::vector<Taken>> taken = route(p);
  const std::vector<float> x = input_of(p, context);
  std::vector<float> y(x.size()), rows, room;
  for (int expert = 0; expert < p.experts; ++expert) {
    if (taken[expert].empty()) continue;
    rows.clear();
    for (const Taken& own : taken[expert])
      rows.insert(rows.end(), x.begin() + own.token * p.hidden, x.begin() + (own.token + 1) * p.hidden);
    const std::vector<float> hidden = gated(p, apply(p, p.up, expert, rows, room, context), context);
    rows = apply(p, p.down, expert, hidden, room, context);
    const float* result = rows.data();
    for (const auto& [token, weight] : taken[expert]) {
      for (int col = 0; col < p.hidden; ++col) y[token * p.hidden + col] += weight * *result++;
    }
  }
  if (p.residual) {
    cpu::dispatch_float(p.dtype, [&]<typename T>() {
      for (size_t i = 0; i < y.size(); ++i) y[i] += static_cast<const T*>(p.residual)[i];
    });
  }
  cpu::store_floats(y.data(), y.size(), p.y, p.dtype, 0);
}

}  // namespace ortops
