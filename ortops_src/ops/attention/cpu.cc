#include "ops/attention/cpu_head.h"

namespace ortops {
namespace {

void attend(const AttentionParams& p, const Sequence& sequence, int index, Context& context) {
  const cpu::Head head(p, sequence, index);
  std::vector<float> weights, y;
  for (int first = 0; first < sequence.queries; first += cpu::kQueriesPerBlock) {
    const int count = std::min(cpu::kQueriesPerBlock, sequence.queries - first);
    const KeyRange range = head.keys_of(first, count);
    const int64_t keys = range.end - range.begin, skipped = int64_t{range.begin} * p.head_size;
    weights.resize(count * keys);
    y.assign(count * p.head_size, 0);
    if (keys) head.multiply_keys(head.queries_in(p.q, first, count), range, weights, context);
    context.parallel_for(count, keys, [&](int64_t from, int64_t to) {
      for (int query = first + from; query < first + to; ++query) {
        const std::span<float> row(weights.data() + (query - first) * keys, keys);
        head.scale_scores(row);
        if (keys) head.add_biases_and_mask(query, range.begin, row);
        const float lse = cpu::softmax_in_place(row, sink_of(p, index));
        if (p.lse) p.lse[row_index(p, sequence, index) + query] = lse;
        if (p.seed)
          head.for_dropout(query, range.begin, keys, [&](int key, float factor) { row[key] *= factor; });
      }
    });
    if (keys)
      context.gemm({weights.data(), &head.v[skipped], y.data(), count, p.head_size, keys, false, false});
    cpu::scatter(p, y, p.y, sequence.index, sequence.first_query + first, index);
  }
}

}  // namespace

void attention_cpu(const AttentionParams& p, Context& context) {
  cpu::check_values(p);
  for (int index = 0; index < p.batch + bool(p.query_starts.data); ++index) {
    for (int head = 0; head < p.heads; ++head) attend(p, sequence_at(p, index), head, context);
  }
}

}  // namespace ortops
