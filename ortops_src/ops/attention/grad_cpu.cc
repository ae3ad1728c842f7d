#include "ops/attention/cpu_head.h"

namespace ortops {
namespace {

// The sums over the heads that share k and v: [keys, head size].
struct KeyGradients {
  std::vector<float> dk, dv;
};

class HeadGradient {
 public:
  HeadGradient(const AttentionGradParams& params, const Sequence& sequence, int index, Context& context)
      : p(params), sequence_(sequence), index_(index), head_(params, sequence, index), context_(context) {}

  // Writes dq for `count` queries from `first` on, and adds their parts of dk, dv and dbias.
  void add_block(int first, int count, KeyGradients& sums) {
    const KeyRange range = head_.keys_of(first, count);
    const int64_t keys = range.end - range.begin, size = p.head_size, skipped = range.begin * size;
    std::vector<float> dq(count * size);
    if (keys) {
      const std::vector<float> q = head_.queries_in(p.q, first, count),
                               dy = head_.queries_in(p.dy, first, count),
                               y = head_.queries_in(p.y, first, count);
      std::vector<float> weights(count * keys), gradients(count * keys), part(keys * size);
      head_.multiply_keys(q, range, weights, context_);
      context_.gemm({dy.data(), &head_.v[skipped], gradients.data(), count, keys, size, false, true});
      const auto rows = [&](int64_t from, int64_t to) {
        for (int64_t row = from; row < to; ++row) {
          const float mean = cpu::dot({&dy[row * size], size_t(size)}, {&y[row * size], size_t(size)});
          differentiate(first + row, range.begin, mean, {&weights[row * keys], size_t(keys)},
                        &gradients[row * keys]);
        }
      };
      // Without a query axis, all rows add to the same values of dbias.
      p.dbias && !p.bias.query_stride ? rows(0, count) : context_.parallel_for(count, keys, rows);

      context_.gemm({gradients.data(), &head_.k[skipped], dq.data(), count, size, keys, false, false});
      const auto add_gemm = [&](const std::vector<float>& by_key, const std::vector<float>& by_query,
                                float* to) {
        context_.gemm({by_key.data(), by_query.data(), part.data(), keys, size, count, true, false});
        std::transform(part.begin(), part.end(), to, to, std::plus<>());
      };
      add_gemm(gradients, q, &sums.dk[skipped]);
      add_gemm(weights, dy, &sums.dv[skipped]);
    }
    cpu::scatter(p, dq, p.dq, sequence_.index, sequence_.first_query + first, index_);
  }

 private:
  // Turns a query's q.k into its weights after dropout, and its dy.v into the gradient of q.k. `mean` is
  // dy.y.
  void differentiate(int query, int begin, float mean, std::span<float> weights, float* gradients) const {
    const int keys = weights.size();
    const int64_t row = row_index(p, sequence_, index_) + query;
    head_.scale_scores(weights);
    const std::vector<float> capped(weights.begin(), p.softcap ? weights.end() : weights.begin());
    head_.add_biases_and_mask(query, begin, weights);
    if (has_lost_its_sum(p.lse[row])) {
      cpu::softmax_in_place(weights);
    } else {
      for (float& score : weights) score = exp_nonpositive(std::min(score - softmax_shift(p.lse[row]), 0.0f));
    }

    if (p.dlse) mean -= p.dlse[row];
    const auto through_softmax = [&](int key, float kept) {
      gradients[key] = weights[key] ? weights[key] * (gradients[key] * kept - mean) : 0;
      weights[key] *= kept;
    };
    if (p.seed) head_.for_dropout(query, begin, keys, through_softmax);
    for (int key = 0; !p.seed && key < keys; ++key) through_softmax(key, 1);

    float* dbias = p.dbias ? p.dbias + p.bias.offset(sequence_.index, index_, query) : nullptr;
    for (int key = 0; dbias && key < keys; ++key)
      dbias[(begin + key) * p.bias.key_stride] += p.bias_scale * gradients[key];
    for (int key = 0; key < keys; ++key)
      gradients[key] *= p.softcap ? p.scale * cap_slope(p, capped[key]) : p.scale;
  }

  const AttentionGradParams& p;
  const Sequence& sequence_;
  int index_;
  cpu::Head head_;
  Context& context_;
};

}  // namespace

void attention_grad_cpu(const AttentionGradParams& p, Context& context) {
  cpu::check_values(p);
  if (p.dbias) std::fill_n(p.dbias, p.bias_elements, 0);
  const AttentionParams by_key = mirrored(p);
  for (int index = 0; index < p.batch + bool(p.query_starts.data); ++index) {
    const Sequence sequence = sequence_at(p, index), all_keys = sequence_at(by_key, index);
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      const std::vector<float> zeros(int64_t{all_keys.queries} * p.head_size);
      KeyGradients sums{zeros, zeros};
      const int group = p.heads / p.kv_heads;
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        HeadGradient gradient(p, sequence, head, context);
        for (int first = 0; first < sequence.queries; first += cpu::kQueriesPerBlock)
          gradient.add_block(first, std::min(cpu::kQueriesPerBlock, sequence.queries - first), sums);
      }
      cpu::scatter(p, sums.dk, p.dk, index, all_keys.first_query, kv_head);
      cpu::scatter(p, sums.dv, p.dv, index, all_keys.first_query, kv_head);
    }
  }
}

}  // namespace ortops
