// A head at a time, in blocks of queries, so that memory grows with the keys alone.
#include "core/cpu_numeric.h"
#include "ops/attention/rules.h"

namespace ortops {
namespace {

constexpr int kQueriesPerBlock = 256;

void check_values(const AttentionParams& p) {
  for (int index = 0; p.query_starts.data && index <= p.batch; ++index) {
    const char* fault = packing_fault(p, index);
    require_value(!fault, "the cumulative lengths ", fault, " (at entry ", index, ")");
  }
  for (int index = 0; p.key_lengths.data && index < p.batch; ++index) {
    const int64_t keys = p.key_starts.data ? p.key_starts[index + 1] - p.key_starts[index] : p.keys;
    const int64_t length = p.key_lengths[index];
    require_value(length >= 0 && length <= keys, "key_lengths[", index, "] is ", length, ", expected 0 to ",
                  keys);
  }
}

class Head {
 public:
  Head(const AttentionParams& params, Context& context) : p(params), context_(context) {}

  void attend(const Sequence& sequence, int head) {
    sequence_ = sequence, head_ = head;
    const int kv_head = head / (p.heads / p.kv_heads);
    gather(p.k, sequence.first_key, sequence.keys, kv_head, k_);
    gather(p.v, sequence.first_key, sequence.keys, kv_head, v_);
    // Padding may hold NaN, which a weight of 0 would not remove.
    for (int key = 0; p.mask.data && !p.mask.query_stride && key < sequence.keys; ++key) {
      if (!mask_row(0)[key * p.mask.key_stride]) std::fill_n(&v_[int64_t{key} * p.head_size], p.head_size, 0);
    }
    for (int first = 0; first < sequence.queries; first += kQueriesPerBlock)
      attend_block(first, std::min(kQueriesPerBlock, sequence.queries - first));
  }

 private:
  void gather(const Tokens& from, int first, int64_t count, int head, std::vector<float>& to) const {
    to.resize(count * p.head_size);
    for (int64_t row = 0; row < count; ++row) {
      const int64_t offset = offset_in(from, p, sequence_.index, first + row, head);
      cpu::load_floats(from.data, p.dtype, offset, p.head_size, &to[row * p.head_size]);
    }
  }

  const uint8_t* mask_row(int query) const {
    return static_cast<const uint8_t*>(p.mask.data) + p.mask.offset(sequence_.index, head_, query);
  }

  void attend_block(int first, int count) {
    const int64_t begin = sequence_.keys_of(p, first).begin;
    const int64_t keys = std::max<int64_t>(sequence_.keys_of(p, first + count - 1).end - begin, 0);
    weights_.resize(count * keys);
    y_.assign(count * p.head_size, 0);
    if (keys) {
      gather(p.q, sequence_.first_query + first, count, head_, q_);
      context_.gemm(
          {q_.data(), &k_[begin * p.head_size], weights_.data(), count, keys, p.head_size, false, true});
    }
    context_.parallel_for(count, keys, [&](int64_t from, int64_t to) {
      for (int64_t row = from; row < to; ++row) {
        const std::span<float> weights(weights_.data() + row * keys, keys);
        if (keys) to_scores(first + row, begin, weights);
        const float lse = cpu::softmax_in_place(weights);
        if (p.lse) lse_of(p, sequence_, head_)[first + row] = lse;
        if (p.seed) drop(first + row, begin, weights);
      }
    });
    if (keys)
      context_.gemm(
          {weights_.data(), &v_[begin * p.head_size], y_.data(), count, p.head_size, keys, false, false});
    for (int row = 0; row < count; ++row) {
      const int64_t offset = offset_in(p.y, p, sequence_.index, sequence_.first_query + first + row, head_);
      cpu::store_floats(&y_[row * p.head_size], p.head_size, p.y.data, p.dtype, offset);
    }
  }

  // `row` has a query's products with the keys from `begin` on.
  void to_scores(int query, int begin, std::span<float> row) const {
    const int count = row.size();
    for (float& product : row) product = p.softcap ? capped_score(p, product) : product * p.scale;
    if (p.bias.data) {
      cpu::dispatch_float(p.bias_dtype, [&]<typename T>() {
        const T* bias = static_cast<const T*>(p.bias.data) + p.bias.offset(sequence_.index, head_, query);
        for (int i = 0; i < count; ++i) row[i] += p.bias_scale * bias[(begin + i) * p.bias.key_stride];
      });
    }
    for (int i = 0; p.alibi_slopes && i < count; ++i)
      row[i] -= p.alibi_slopes[head_] * std::abs(query + sequence_.row_offset - begin - i);

    const KeyRange range = sequence_.keys_of(p, query);
    const uint8_t* mask = p.mask.data ? mask_row(query) : nullptr;
    for (int key = begin; key < begin + count; ++key) {
      if (key < range.begin || key >= range.end || (mask && !mask[key * p.mask.key_stride]))
        row[key - begin] = -INFINITY;
    }
  }

  void drop(int query, int key, std::span<float> weights) const {
    for (float& weight : weights) {
      const DropoutDraw draw(p, *p.seed, sequence_.index, head_, query, key);
      weight *= draw.drops(key % 32 / 8, key % 2) ? 0 : p.keep_scale;
      ++key;
    }
  }

  const AttentionParams& p;
  Context& context_;
  Sequence sequence_{};
  int head_ = 0;
  std::vector<float> q_, k_, v_, weights_, y_;
};

}  // namespace

void attention_cpu(const AttentionParams& p, Context& context) {
  check_values(p);
  Head worker(p, context);
  for (int index = 0; index < p.batch + bool(p.query_starts.data); ++index) {
    for (int head = 0; head < p.heads; ++head) worker.attend(sequence_at(p, index), head);
  }
}

}  // namespace ortops
