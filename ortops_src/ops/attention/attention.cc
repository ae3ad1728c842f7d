#include "ops/attention/attention.h"

#include "ops/attention/layout.h"
#include "ops/attention/options.h"

namespace ortops {
namespace {

constexpr int64_t kMaxOffset = 1 << 28;

// Packed sequences index a mask or a bias by their own positions, so its last axes may have any size.
void check_broadcast(const Call& call, const char* name, const AttentionLayout& layout) {
  Shape target{layout.batch, layout.heads, layout.queries, layout.keys};
  if (const Shape& own = call.input(name).shape; call.input("cu_seqlens_q")) {
    for (size_t back = 1; back <= std::min<size_t>(own.size(), 2); ++back)
      target[4 - back] = std::min(own[own.size() - back], kMaxOffset);
  }
  call.require_broadcast(name, target, "batch, heads, queries, keys");
}

void check_scores(const Call& call) {
  check_scale_and_window(call);
  call.require(!(call.attribute<float>("softcap") && call.attribute<bool>("bias_before_scale")),
               "softcap and bias_before_scale exclude each other: add the bias after the scale");
  const int64_t offset = call.host_integer("row_offset").value_or(0);
  call.require(offset >= -kMaxOffset && offset <= kMaxOffset, "row_offset is ", offset, ", expected ",
               -kMaxOffset, " to ", kMaxOffset);
}

void check_dropout(const Call& call) {
  const float dropout = call.attribute<float>("dropout");
  const Tensor& seed = call.input("seed");
  call.require(dropout >= 0 && dropout < 1, "dropout is ", dropout, ", expected at least 0 and below 1");
  call.require(!dropout || seed, "seed is missing, and dropout needs it");
  call.require(!seed || seed.shape.numel() == 1, "seed has shape ", seed.shape, ", expected one value");
  for (const char* name : {"batch_offset", "head_offset"}) {
    const int64_t offset = call.host_integer(name).value_or(0);
    call.require(offset >= 0 && offset <= kMaxOffset, name, " is ", offset, ", expected 0 to ", kMaxOffset);
  }
}

AttentionLayout check_attention(const Call& call) {
  const AttentionLayout layout = attention_layout(call);
  check_broadcast(call, "mask", layout);
  check_broadcast(call, "bias", layout);
  call.require_shape("key_lengths", {layout.batch}, "the batch");
  call.require_shape("alibi_slopes", {layout.heads}, "the heads of q");
  check_scores(call);
  check_dropout(call);
  return layout;
}

OutputShapes infer_attention(const Call& call) {
  const AttentionLayout layout = check_attention(call);
  call.require_shape("sinks", {layout.heads}, "the heads of q");
  return {layout.y_shape, shape_if(call.attribute<bool>("return_lse"), layout.lse_shape)};
}

OutputShapes infer_attention_grad(const Call& call) {
  const AttentionLayout layout = check_attention(call);
  for (const char* name : {"y", "dy"}) call.require_shape(name, layout.y_shape, "that of Attention's result");
  for (const char* name : {"lse", "dlse"})
    call.require_shape(name, layout.lse_shape, "that of Attention's lse");
  const Tensor &k = call.input("k"), &v = call.input("v"), &bias = call.input("bias");
  const bool bias_grad = call.attribute<bool>("bias_grad");
  call.require(bias || !bias_grad, "bias_grad needs a bias");
  return {call.input("q").shape, shape_if(bool(k), k.shape), shape_if(bool(v), v.shape),
          shape_if(bias_grad, bias.shape)};
}

Broadcast broadcast_of(const Tensor& tensor) {
  const Shape& shape = tensor.shape;
  const std::vector<int64_t> strides = shape.broadcast_strides(4);
  const auto size = [&](size_t back) {
    return static_cast<int>(back <= shape.size() ? shape[shape.size() - back] : 1);
  };
  return {tensor.data, strides[0], strides[1], strides[2], strides[3], size(2), size(1)};
}

Integers integers_of(const Tensor& tensor) { return {tensor.data, tensor.dtype == DType::kInt64}; }

AttentionParams shared_params(const Call& call, const Tensor& y, const Tensor& lse) {
  const AttentionLayout layout = attention_layout(call);
  AttentionParams p{};
  p.q = layout.q, p.k = layout.k, p.v = layout.v, p.y = layout.y;
  p.y.data = y.data;
  p.lse = static_cast<float*>(lse.data);
  p.batch = layout.batch, p.queries = layout.queries, p.keys = layout.keys;
  p.heads = layout.heads, p.kv_heads = layout.kv_heads, p.head_size = layout.head_size;
  p.dtype = call.input("q").dtype;
  p.query_starts = integers_of(call.input("cu_seqlens_q"));
  p.key_starts = call.input("cu_seqlens_k") ? integers_of(call.input("cu_seqlens_k")) : p.query_starts;

  p.causal = call.attribute<bool>("causal");
  p.has_row_offset = bool(call.input("row_offset"));
  p.row_offset = call.host_integer("row_offset").value_or(0);
  p.key_lengths = integers_of(call.input("key_lengths"));
  p.mask = broadcast_of(call.input("mask"));

  read_scale_and_window(call, p);
  p.bias = broadcast_of(call.input("bias"));
  p.bias_dtype = call.input("bias").dtype;
  p.bias_scale = call.attribute<bool>("bias_before_scale") ? p.scale : 1;
  p.alibi_slopes = call.input("alibi_slopes").floats();

  p.most_queries = p.queries, p.most_keys = p.keys;
  for (const Broadcast& tensor : {p.mask, p.bias}) {
    if (tensor.queries != 1) p.most_queries = std::min(p.most_queries, tensor.queries);
    if (tensor.keys != 1) p.most_keys = std::min(p.most_keys, tensor.keys);
  }

  const float dropout = call.attribute<float>("dropout");
  p.seed = dropout ? static_cast<const int64_t*>(call.input("seed").data) : nullptr;
  p.drop_threshold = std::lrint(dropout * 65536);
  p.keep_scale = 1 / (1 - dropout);
  p.batch_offset = call.host_integer("batch_offset").value_or(0);
  p.head_offset = call.host_integer("head_offset").value_or(0);
  return p;
}

AttentionParams attention_params(const Call& call) {
  AttentionParams p = shared_params(call, call.output("y"), call.output("lse"));
  p.sinks = call.input("sinks").floats();
  return p;
}

// Where the gradient of `part` lies, which is a part of that input.
Tokens gradient_of(const Call& call, Tokens part, const std::string& input) {
  const Tensor& whole = call.output("d" + input);
  require_value(bool(whole), "the output d", input, " is missing, and the input ", input, " needs it");
  part.data = static_cast<char*>(whole.data) +
              (static_cast<char*>(part.data) - static_cast<char*>(call.input(input).data));
  return part;
}

AttentionGradParams attention_grad_params(const Call& call) {
  AttentionGradParams p{};
  static_cast<AttentionParams&>(p) = shared_params(call, call.input("y"), call.input("lse"));
  const char* holds_k = call.input("k") ? "k" : "q";
  p.dy = {call.input("dy").data, p.y.batch_stride, p.y.token_stride};
  p.dq = gradient_of(call, p.q, "q");
  p.dk = gradient_of(call, p.k, holds_k);
  p.dv = gradient_of(call, p.v, call.input("v") ? "v" : holds_k);
  p.dlse = call.input("dlse").floats();
  p.dbias = call.output("dbias").floats();
  p.bias_elements = call.input("bias").shape.numel();
  return p;
}

}  // namespace

static Op attention_op() {
  const Types integers = one_of({DType::kInt32, DType::kInt64}), fp32 = one_of({DType::kFloat32});
  return {
      .name = "Attention",
      // Without v, k holds both. Without either, q holds all three.
      .inputs = {{"q", floats()},
                 {"k", like("q"), kOptional},
                 {"v", like("q"), kOptional},
                 {"mask", one_of({DType::kBool}), kOptional},
                 {"key_lengths", integers, kOptional},
                 {"bias", like("q", {DType::kFloat32}), kOptional},
                 {"alibi_slopes", fp32, kOptional},
                 {"cu_seqlens_q", integers, kOptional},
                 {"cu_seqlens_k", integers, kOptional},
                 host_integer("row_offset", kOptional),
                 {"seed", one_of({DType::kInt64}), kOptional},
                 host_integer("batch_offset", kOptional),
                 host_integer("head_offset", kOptional),
                 {"sinks", fp32, kOptional}},
      .outputs = {{"y", like("q")}, {"lse", fp32, kOptional}},
      .attributes = {{"scale", NAN},  // stands for 1 / sqrt(head size)
                     {"causal", false},
                     {"bias_before_scale", false},
                     {"window", int64_t{0}},
                     {"softcap", 0.0f},
                     {"dropout", 0.0f},
                     {"num_heads", int64_t{0}},
                     {"num_kv_heads", int64_t{0}},
                     {"batch_first", true},
                     {"return_lse", false}},
      .infer = infer_attention,
      .cpu = kernel<attention_params, attention_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<attention_params, attention_cuda>),
  };
}

// The forward node's inputs but sinks stand between lse and dlse. All but its last attribute, return_lse,
// carry over.
static Op attention_grad_op() {
  const Op forward = attention_op();
  const Types fp32 = one_of({DType::kFloat32});
  Op op{
      .name = "AttentionGrad",
      .inputs = {{"dy", floats()}, {"y", like("dy")}, {"lse", fp32}, {"q", like("dy")}},
      .outputs = {{"dq", like("dy")},
                  {"dk", like("dy"), kOptional},
                  {"dv", like("dy"), kOptional},
                  {"dbias", fp32, kOptional}},
      .attributes = forward.attributes,
      .infer = infer_attention_grad,
      .cpu = kernel<attention_grad_params, attention_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<attention_grad_params, attention_grad_cuda>),
  };
  op.inputs.insert(op.inputs.end(), forward.inputs.begin() + 1, forward.inputs.end() - 1);
  op.inputs.push_back({"dlse", fp32, kOptional});
  op.attributes.back() = {"bias_grad", false};
  return op;
}

const Registered kOps{attention_op, attention_grad_op};

}  // namespace ortops
