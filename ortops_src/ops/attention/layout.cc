#include "ops/attention/layout.h"

#include "ops/attention/options.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 28;  // sums of a few positions or heads fit an int

class Reader {
 public:
  explicit Reader(const Call& call)
      : call_(call),
        packed_(call.input("cu_seqlens_q")),
        batch_first_(call.attribute<bool>("batch_first")),
        token_axes_(packed_ ? 1 : 2),
        q_parts_(call.input("k") ? 1 : 3),
        k_parts_(call.input("v") ? 1 : 2) {}

  AttentionLayout read() {
    call_.require(call_.input("k") || !call_.input("v"), "v needs k");
    call_.require(batch_first_ || !packed_,
                  "batch_first is off for packed sequences, which have no batch axis");
    call_.require(packed_ || !call_.input("cu_seqlens_k"), "cu_seqlens_k needs cu_seqlens_q");
    call_.attribute<int64_t>("num_heads") ? read_merged_heads() : read_head_axes();
    call_.require(found_.kv_heads ? found_.heads % found_.kv_heads == 0 : found_.heads == 0, "k has ",
                  found_.kv_heads, " heads, expected a divisor of q's ", found_.heads);
    check_head_size(call_, found_.head_size);
    read_lengths();
    locate();
    return found_;
  }

 private:
  const Shape& shape(const char* name) const { return call_.input(name).shape; }
  const char* keys_from() const { return q_parts_ == 1 ? "k" : "q"; }

  // The input's own token axes, and then these.
  Shape with_tokens_of(const char* name, const Shape& rest) const {
    Shape joined(shape(name).begin(), shape(name).begin() + token_axes_);
    joined.insert(joined.end(), rest.begin(), rest.end());
    return joined;
  }

  void require_axes(const char* name, size_t count, const std::string& axes) const {
    const char* tokens = packed_ ? "tokens" : batch_first_ ? "batch, sequence" : "sequence, batch";
    call_.require_rank(name, token_axes_ + count, concat('[', tokens, ", ", axes, ']').c_str());
  }

  // The heads of an input that holds `parts` of q, k and v, and its head size.
  std::pair<int64_t, int64_t> head_axes(const char* name, int parts) const {
    const Shape& all = shape(name);
    if (all.size() != token_axes_ + 2 + (parts > 1))
      require_axes(name, 2 + (parts > 1),
                   parts > 1 ? concat(parts, ", heads, head size") : "heads, head size");
    call_.require(parts == 1 || all[token_axes_] == parts, name, " has shape ", all, ", expected ", parts,
                  parts == 3 ? " (q, k and v)" : " (k and v)", " on the axis before the heads");
    return {all[all.size() - 2], all.back()};
  }

  void read_head_axes() {
    call_.require(!call_.attribute<int64_t>("num_kv_heads"), "num_kv_heads needs num_heads");
    std::tie(found_.heads, found_.head_size) = head_axes("q", q_parts_);
    found_.kv_heads = found_.heads;
    if (q_parts_ == 1) {
      const auto [kv_heads, head_size] = head_axes("k", k_parts_);
      call_.require(head_size == found_.head_size, "k has shape ", shape("k"), ", expected q's head size, ",
                    found_.head_size);
      found_.kv_heads = kv_heads;
    }
    found_.y_shape = with_tokens_of("q", {found_.heads, found_.head_size});
  }

  void read_merged_heads() {
    const int64_t heads = call_.attribute<int64_t>("num_heads"),
                  given = call_.attribute<int64_t>("num_kv_heads");
    call_.require(heads > 0 && heads <= kMaxCount && given >= 0 && given <= kMaxCount, "num_heads is ", heads,
                  " and num_kv_heads ", given, ", expected positive numbers");
    found_.heads = heads;
    found_.kv_heads = given ? given : heads;
    const int64_t in_q = heads + (q_parts_ - 1) * found_.kv_heads;
    for (const char* name : {"q", "k"}) {
      if (call_.input(name) && shape(name).size() != token_axes_ + 1)
        require_axes(name, 1, "heads * head size");
    }
    call_.require(shape("q").back() % in_q == 0, "q has shape ", shape("q"),
                  ", expected a last axis that its ", in_q, " heads divide");
    found_.head_size = shape("q").back() / in_q;
    if (q_parts_ == 1) {
      call_.require_shape("k", with_tokens_of("k", {k_parts_ * found_.kv_heads * found_.head_size}),
                          "its heads times q's head size");
    }
    found_.y_shape = with_tokens_of("q", {heads * found_.head_size});
  }

  void read_lengths() {
    call_.require_shape("v", shape("k"), "that of k");
    const size_t sequence_axis = !packed_ && batch_first_;
    found_.queries = shape("q")[sequence_axis];
    found_.keys = shape(keys_from())[sequence_axis];
    if (packed_) {
      const Shape& starts = shape("cu_seqlens_q");
      call_.require(starts.size() == 1 && starts[0] > 0, "cu_seqlens_q has shape ", starts,
                    ", expected [sequences + 1]");
      call_.require_shape("cu_seqlens_k", starts, "that of cu_seqlens_q");
      call_.require(call_.input("cu_seqlens_k") || found_.keys == found_.queries,
                    "cu_seqlens_k is missing, and k has ", found_.keys, " tokens where q has ",
                    found_.queries);
      found_.batch = starts[0] - 1;
      found_.lse_shape = {found_.heads, found_.queries};
    } else {
      found_.batch = shape("q")[1 - sequence_axis];
      call_.require(shape(keys_from())[1 - sequence_axis] == found_.batch, "k has shape ", shape("k"),
                    ", expected q's batch, ", found_.batch);
      found_.lse_shape = {found_.batch, found_.heads, found_.queries};
    }
    call_.require(
        std::max({found_.batch, found_.queries, found_.keys, found_.heads * found_.head_size}) <= kMaxCount,
        "q has shape ", shape("q"), " and there are ", found_.keys, " keys, expected sizes of at most ",
        kMaxCount);
  }

  // For tokens of `width` elements, from the element `first` on.
  Tokens tokens(void* data, int64_t length, int64_t width, int64_t first = 0) const {
    const int64_t bytes = float_bytes(call_.input("q").dtype);
    void* start = data ? static_cast<char*>(data) + first * bytes : nullptr;
    if (packed_) return {start, 0, width};
    return batch_first_ ? Tokens{start, length * width, width} : Tokens{start, width, found_.batch * width};
  }

  void locate() {
    const int64_t q_width = found_.heads * found_.head_size, k_width = found_.kv_heads * found_.head_size;
    const int64_t in_q = q_width + (q_parts_ - 1) * k_width;
    const int64_t in_k = q_parts_ == 1 ? k_parts_ * k_width : in_q, k_first = q_parts_ == 1 ? 0 : q_width;
    void* keys = call_.input(keys_from()).data;
    found_.q = tokens(call_.input("q").data, found_.queries, in_q);
    found_.k = tokens(keys, found_.keys, in_k, k_first);
    found_.v = k_parts_ == 1 ? tokens(call_.input("v").data, found_.keys, k_width)
                             : tokens(keys, found_.keys, in_k, k_first + k_width);
    found_.y = tokens(nullptr, found_.queries, q_width);
  }

  const Call& call_;
  const bool packed_, batch_first_;
  const size_t token_axes_;
  const int q_parts_, k_parts_;  // how many of q, k and v these inputs hold
  AttentionLayout found_{};
};

}  // namespace

AttentionLayout attention_layout(const Call& call) { return Reader(call).read(); }

}  // namespace ortops
