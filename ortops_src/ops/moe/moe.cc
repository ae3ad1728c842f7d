#include "ops/moe/moe.h"

#include "ops/activation/activation.h"
#include "ops/norm/eps.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 28;  // of pairs, of columns, and of all experts' rows

void check_experts(const Call& call) {
  call.require_rank("up_weight", 3, "[experts, 2 * inner, hidden]");
  const Shape &x = call.input("x").shape, &up = call.input("up_weight").shape;
  const int64_t experts = up[0], hidden = x.back();
  call.require(experts >= 1 && experts <= kMaxExperts && up[1] >= 2 && up[1] % 2 == 0 && up[2] == hidden,
               "up_weight has shape ", up, ", expected [1 to ", kMaxExperts, " experts, 2 * inner, ", hidden,
               "], with the gate's rows and then the up rows");
  call.require(std::max(up[1], hidden) <= kMaxCount / experts, "up_weight has shape ", up,
               ", expected at most ", kMaxCount, " rows over all experts, in it and in down_weight");
  call.require_shape("down_weight", {experts, hidden, up[1] / 2}, "[experts, hidden, inner], by up_weight");
  call.require_shape("router_logits", x.with_last(experts), "the tokens of x, and the experts of up_weight");

  const DType dtype = call.input("up_weight").dtype;
  for (const std::string layer : {"up", "down"}) {
    const Shape rows = call.input(layer + "_weight").shape.without_last();
    for (const char* name : {"_bias", "_scale"}) call.require_shape(layer + name, rows, "the weight's rows");
    const bool has_scale(call.input(layer + "_scale"));
    call.require(
        has_scale == (dtype != call.input("x").dtype), layer,
        has_scale ? "_scale is for weights of 8 bits, and these are " : "_scale is missing for weights in ",
        dtype);
  }
}

Gate checked_gate(const Call& call) {
  const std::string& name = call.attribute<std::string>("activation");
  call.require(name == "swiglu" || name == "geglu" || name == "geglu_tanh", "activation is '", name,
               "', expected swiglu, geglu or geglu_tanh");
  const float alpha = call.attribute<float>("alpha"), beta = call.attribute<float>("beta");
  const float limit = call.attribute<float>("limit");
  call.require(std::isfinite(alpha) && alpha > 0, "alpha is ", alpha, ", expected a finite number above 0");
  call.require(alpha == 1 || name == "swiglu", "alpha is ", alpha, ", and only swiglu has one");
  call.require(std::isfinite(beta), "beta is ", beta, ", expected a finite number");
  call.require(limit >= 0, "limit is ", limit, ", expected a number above 0, or 0 for none");
  return {read_activation(call).activation, alpha, beta, limit ? limit : INFINITY};
}

OutputShapes infer(const Call& call) {
  call.require_rank_at_least("x", 1);
  check_experts(call);
  const Shape& x = call.input("x").shape;
  const int64_t top_k = call.attribute<int64_t>("top_k");
  const int64_t most = std::min<int64_t>(call.input("up_weight").shape[0], kMaxTopK);
  call.require(top_k >= 1 && top_k <= most, "top_k is ", top_k, ", expected 1 to ", most);
  call.require(x.without_last().numel() <= kMaxCount / top_k, "x has shape ", x, ", expected at most ",
               kMaxCount / top_k, " tokens at this top_k");
  call.require_shape("norm_weight", {x.back()}, "the last axis of x");
  call.require_shape("residual", x, "that of x");
  check_eps(call);
  checked_gate(call);
  return {x};
}

Experts experts_of(const Call& call, const std::string& layer) {
  const Tensor& weight = call.input(layer + "_weight");
  return {weight.data, call.input(layer + "_scale").floats(), call.input(layer + "_bias").data,
          int(weight.shape[1]), int(weight.shape[2])};
}

MoEParams params_of(const Call& call) {
  const Tensor &x = call.input("x"), &logits = call.input("router_logits"), &norm = call.input("norm_weight");
  const Experts down = experts_of(call, "down");
  return {
      .x = x.data,
      .logits = logits.data,
      .norm_weight = norm.data,
      .residual = call.input("residual").data,
      .y = call.output("y").data,
      .up = experts_of(call, "up"),
      .down = down,
      .tokens = int(x.shape.without_last().numel()),
      .hidden = down.rows,
      .inner = down.terms,
      .experts = int(logits.shape.back()),
      .top_k = int(call.attribute<int64_t>("top_k")),
      .dtype = x.dtype,
      .weight_dtype = call.input("up_weight").dtype,
      .logits_dtype = logits.dtype,
      .norm_dtype = norm.dtype,
      .normalize = call.attribute<bool>("normalize"),
      .eps = call.attribute<float>("eps"),
      .gate = checked_gate(call),
  };
}

}  // namespace

static Op moe_op() {
  const Types fp32 = one_of({DType::kFloat32});
  return {
      .name = "MoE",
      .inputs = {{"x", floats()},
                 {"router_logits", like("x", {DType::kFloat32})},
                 {"up_weight", like("x", {DType::kInt8, DType::kFloat8E4M3})},
                 {"down_weight", like("up_weight")},
                 {"up_bias", like("x"), kOptional},
                 {"down_bias", like("x"), kOptional},
                 {"up_scale", fp32, kOptional},
                 {"down_scale", fp32, kOptional},
                 {"norm_weight", like("x", {DType::kFloat32}), kOptional},
                 {"residual", like("x"), kOptional}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"top_k", int64_t{0}, kRequired},
                     {"normalize", true},
                     {"activation", std::string("swiglu")},
                     {"alpha", 1.0f},
                     {"beta", 0.0f},
                     {"limit", 0.0f},
                     {"eps", 1e-6f}},
      .infer = infer,
      .cpu = kernel<params_of, moe_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, moe_cuda>),
  };
}

const Registered kOps{moe_op};

}  // namespace ortops
