#include "ops/rope/rope.h"

#include <climits>

#include "ops/attention/options.h"
#include "ops/norm/eps.h"
#include "ops/norm/options.h"

namespace ortops {
namespace {

int64_t rotary_dim_of(const Call& call) {
  const int64_t given = call.attribute<int64_t>("rotary_dim");
  return given ? given : call.attribute<int64_t>("head_size");
}

// `name` is that of the input that has the heads: x, or the gradient's dy. `tokens` is [batch, sequence].
void check_heads(const Call& call, const char* name, const Shape& tokens) {
  const Shape& x = call.input(name).shape;
  const int64_t size = call.attribute<int64_t>("head_size"), heads = call.attribute<int64_t>("num_heads"),
                kv_heads = call.attribute<int64_t>("num_kv_heads");
  check_head_size(call, size);
  call.require(heads > 0, "num_heads is ", heads, ", expected a positive number");
  call.require(kv_heads >= 0, "num_kv_heads is ", kv_heads, ", expected a number that is not negative");
  call.require_indexable_rows(name);
  const int64_t all = x.back() / size;
  call.require(x.back() % size == 0 && heads <= all && kv_heads <= all - heads, name, " has shape ", x,
               ", expected a last axis of whole heads of size ", size, ", and at least ", heads, " + ",
               kv_heads, " of them (num_heads and num_kv_heads)");
  call.require(tokens.numel() <= INT_MAX / all, "there are ", tokens.numel(), " tokens of ", all,
               " heads, expected at most ", INT_MAX, " heads in all");
}

void check_head_norms(const Call& call) {
  is_layer_norm(call);
  check_eps(call);
  for (const char* name : {"q_weight", "k_weight"})
    call.require_shape(name, {call.attribute<int64_t>("head_size")}, "head_size");
  shared_dtype(call, "q_weight", "k_weight");
}

void check_tables(const Call& call, const Shape& tokens) {
  const int64_t size = call.attribute<int64_t>("head_size"), rotated = rotary_dim_of(call);
  call.require(rotated > 0 && rotated <= size && rotated % 2 == 0, "rotary_dim is ", rotated,
               ", expected an even number up to the head size, ", size);
  if (!call.input("cos")) return;
  call.require(bool(call.input("sin")), "cos needs sin");
  const Shape& cos = call.input("cos").shape;
  const bool fits_batch = cos.size() == 2 || (cos.size() == 3 && (cos[0] == 1 || cos[0] == tokens[0]));
  call.require(
      fits_batch && cos[cos.size() - 2] == tokens[1] && (cos.back() == rotated / 2 || cos.back() == rotated),
      "cos has shape ", cos, ", expected [S, W], [1, S, W] or [B, S, W], where [B, S] is ", tokens,
      " and W is ", rotated / 2, " or ", rotated);
  call.require_shape("sin", cos, "that of cos");
}

Shape tokens_of(const Call& call) {
  const Tensor& places = call.input("places");
  return places ? places.shape : call.input("x").shape.without_last();
}

OutputShapes infer(const Call& call) {
  call.require_rank("places", 2, "[batch, sequence]");
  call.input("places") ? call.require_rank("x", 2, "[rows, heads * head size] with places")
                       : call.require_rank("x", 3, "[batch, sequence, heads * head size]");
  check_heads(call, "x", tokens_of(call));
  check_head_norms(call);
  for (const char* name : {"q_bias", "k_bias"}) {
    call.require_shape(name, {call.attribute<int64_t>("head_size")}, "head_size");
    call.require(is_layer_norm(call) || !call.input(name), name,
                 " needs the norm layer: leave it out for rms");
  }
  check_tables(call, tokens_of(call));
  return {call.input("x").shape};
}

OutputShapes infer_grad(const Call& call) {
  call.require_rank("dy", 3, "[batch, sequence, heads * head size]");
  const Shape& dy = call.input("dy").shape;
  check_heads(call, "dy", dy.without_last());
  check_head_norms(call);
  check_tables(call, dy.without_last());
  call.require_shape("x", dy, "that of dy");
  OutputShapes shapes{dy};
  for (const bool applies : {true, is_layer_norm(call)}) {
    for (const char* name : {"q_weight", "k_weight"}) {
      const Tensor& weight = call.input(name);
      call.require(!weight || call.input("x"), name, " needs x");
      shapes.push_back(shape_if(applies && weight && call.attribute<bool>("weight_grad"), weight.shape));
    }
  }
  return shapes;
}

// `y` is the first output.
RopeParams shared_params(const Call& call, const Tensor& y) {
  const Tensor& cos = call.input("cos");
  RopeParams p{};
  p.x = call.input("x").data, p.y = y.data, p.dtype = y.dtype;
  p.rows = y.shape.without_last().numel();
  p.head_size = call.attribute<int64_t>("head_size"), p.all_heads = y.shape.back() / p.head_size;
  p.heads = call.attribute<int64_t>("num_heads"), p.kv_heads = call.attribute<int64_t>("num_kv_heads");

  p.q.weight = call.input("q_weight").data, p.k.weight = call.input("k_weight").data;
  p.weight_dtype = shared_dtype(call, "q_weight", "k_weight");
  p.eps = call.attribute<float>("eps");
  p.subtract_mean = is_layer_norm(call), p.zero_centered = call.attribute<bool>("zero_centered");

  p.cos = cos.data, p.sin = call.input("sin").data, p.table_dtype = cos ? cos.dtype : y.dtype;
  p.table_rows = cos ? cos.shape.without_last().numel() : 1, p.table_cols = cos ? cos.shape.back() : 0;
  p.rotary_dim = cos ? rotary_dim_of(call) : 0, p.interleaved = call.attribute<bool>("interleaved");
  return p;
}

RopeParams params_of(const Call& call) {
  RopeParams p = shared_params(call, call.output("y"));
  p.places = static_cast<const int32_t*>(call.input("places").data), p.tokens = tokens_of(call).numel();
  p.q.bias = call.input("q_bias").data, p.k.bias = call.input("k_bias").data;
  return p;
}

RopeGradParams grad_params_of(const Call& call) {
  const auto output = [&](const char* name) { return call.output(name).floats(); };
  RopeGradParams p{shared_params(call, call.output("dx")),
                   call.input("dy").data,
                   {output("dq_weight"), output("dq_bias")},
                   {output("dk_weight"), output("dk_bias")}};
  p.tokens = p.rows;
  return p;
}

}  // namespace

static Op qk_norm_rope_op() {
  const Types like_x_or_fp32 = like("x", {DType::kFloat32});
  return {
      .name = "QKNormRoPE",
      .inputs = {{"x", floats()},
                 {"cos", like_x_or_fp32, kOptional},
                 {"sin", like("cos"), kOptional},
                 {"q_weight", like_x_or_fp32, kOptional},
                 {"k_weight", like_x_or_fp32, kOptional},
                 {"q_bias", like("q_weight"), kOptional},
                 {"k_bias", like("k_weight"), kOptional},
                 {"places", one_of({DType::kInt32}), kOptional}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"head_size", int64_t{0}, kRequired},
                     {"num_heads", int64_t{0}, kRequired},
                     {"num_kv_heads", int64_t{0}},
                     {"rotary_dim", int64_t{0}},  // stands for the head size
                     {"interleaved", false},
                     {"norm", std::string("rms")},
                     {"eps", 1e-6f},
                     {"zero_centered", false}},
      .infer = infer,
      .cpu = kernel<params_of, rope_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, rope_cuda>),
  };
}

static Op qk_norm_rope_grad_op() {
  const Types like_dy_or_fp32 = like("dy", {DType::kFloat32}), fp32 = one_of({DType::kFloat32});
  Op op{
      .name = "QKNormRoPEGrad",
      .inputs = {{"dy", floats()},
                 {"cos", like_dy_or_fp32, kOptional},
                 {"sin", like("cos"), kOptional},
                 {"x", like("dy"), kOptional},
                 {"q_weight", like_dy_or_fp32, kOptional},
                 {"k_weight", like_dy_or_fp32, kOptional}},
      .outputs = {{"dx", like("dy")},
                  {"dq_weight", fp32, kOptional},
                  {"dk_weight", fp32, kOptional},
                  {"dq_bias", fp32, kOptional},
                  {"dk_bias", fp32, kOptional}},
      .attributes = qk_norm_rope_op().attributes,
      .infer = infer_grad,
      .cpu = kernel<grad_params_of, rope_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<grad_params_of, rope_grad_cuda>),
  };
  op.attributes.push_back({"weight_grad", true});
  return op;
}

const Registered kOps{qk_norm_rope_op, qk_norm_rope_grad_op};

}  // namespace ortops
