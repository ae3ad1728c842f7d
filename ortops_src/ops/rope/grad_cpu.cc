#include "ops/norm/cpu.h"
#include "ops/rope/rope.h"

namespace ortops {
namespace {

// The rotation's transpose.
void rotate_back(const RopeParams& p, const float* cos, const float* sin, std::span<float> head) {
  for (int pair = 0; pair < p.rotary_dim / 2; ++pair) {
    const int a = p.interleaved ? 2 * pair : pair;
    const Rotation first = p.rotation_of(a), second = p.rotation_of(first.partner);
    const float dy_a = head[a], dy_b = head[first.partner];
    head[a] = dy_a * cos[first.entry] + dy_b * sin[second.entry];
    head[first.partner] = dy_b * cos[second.entry] - dy_a * sin[first.entry];
  }
}

// Of q's heads, or of k's.
struct NormSums {
  NormSums(const RopeParams& p, const HeadNorm& given)
      : norm(given.weight, nullptr, p.weight_dtype, p.head_size, p.zero_centered),
        weight(cpu::kMostParts * p.head_size),
        bias(weight) {}

  void store(const HeadNormGradients& to, int size) const {
    cpu::store_total(weight, size, to.weight, DType::kFloat32);
    cpu::store_total(bias, size, to.bias, DType::kFloat32);
  }

  cpu::RowNorm norm;
  std::vector<double> weight, bias;  // [parts, head size]
};

}  // namespace

void rope_grad_cpu(const RopeGradParams& p, Context& context) {
  NormSums of_q(p, p.q), of_k(p, p.k);
  const int64_t size = p.head_size, cols = p.all_heads * size;
  context.parallel_for(cpu::kMostParts, p.rows / cpu::kMostParts * cols, [&](int64_t begin, int64_t end) {
    std::vector<float> row(cols), x(size), cos(p.table_cols), sin(p.table_cols);
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t token = part; token < p.rows; token += cpu::kMostParts) {
        const int64_t entries = token % p.table_rows * p.table_cols;
        cpu::load_floats(p.cos, p.table_dtype, entries, p.table_cols, cos.data());
        cpu::load_floats(p.sin, p.table_dtype, entries, p.table_cols, sin.data());
        cpu::load_floats(p.dy, p.dtype, token * cols, cols, row.data());
        for (int head = 0; head < p.heads + p.kv_heads; ++head) {
          const std::span gradient = std::span(row).subspan(head * size, size);
          rotate_back(p, cos.data(), sin.data(), gradient);
          if (!p.norm_of(head).weight) continue;
          NormSums& sums = head < p.heads ? of_q : of_k;
          cpu::load_floats(p.x, p.dtype, token * cols + head * size, size, x.data());
          sums.norm.differentiate(x, gradient, p.subtract_mean, p.eps, &sums.weight[part * size],
                                  &sums.bias[part * size]);
        }
        cpu::store_floats(row.data(), cols, p.y, p.dtype, token * cols);
      }
    }
  });
  of_q.store(p.dq, size), of_k.store(p.dk, size);
}

}  // namespace ortops
