#include "ops/moe/moe.h"

#include "ops/activation/activation.h"
#include "ops/norm/eps.h"
#include "ops/weight_only/weight_inputs.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 28;  // of pairs, of columns, and of all experts' rows

bool has_groups(const Call& call) {
  return call.attribute<int64_t>("group_size") != 0 || call.input("up_weight").dtype == DType::kInt32;
}

WeightInputs weight_inputs(const std::string& layer) {
  return {layer + "_weight", layer + "_scale", layer + "_zero_point"};
}

void check_without_groups(const Call& call, const WeightInputs& names, const Shape& rows) {
  const Tensor& scale = call.input(names.scale);
  const DType dtype = call.input(names.codes).dtype;
  if (scale && scale.dtype != DType::kFloat32)
    throw TypeError(concat("MoE: ", names.scale, " has dtype ", scale.dtype, ", expected float32"));
  call.require_shape(names.scale, rows, "the weight's rows");
  call.require(bool(scale) == (dtype != call.input("x").dtype), names.scale,
               scale ? " is for weights of 8 bits, and these are " : " is missing for weights in ", dtype);
  call.require(!call.input(names.zero_point), names.zero_point, " is only for int4 codes: leave it out");
  call.require(!call.attribute<bool>("fp4"), "fp4 is for 4-bit codes in int32, and the weights are ", dtype);
}

void check_experts(const Call& call) {
  call.require_rank("up_weight", 3, "[experts, 2 * inner, hidden]");
  const Shape &x = call.input("x").shape, &up = call.input("up_weight").shape;
  const int64_t experts = up[0], hidden = x.back(), inner = up[1] / 2;
  const bool is_packed = call.input("up_weight").dtype == DType::kInt32;
  call.require(experts >= 1 && experts <= kMaxExperts && inner >= 1 && up[1] % 2 == 0 &&
                   (is_packed || up[2] == hidden),
               "up_weight has shape ", up, ", expected [1 to ", kMaxExperts, " experts, 2 * inner, ",
               is_packed ? up[2] : hidden, "], with the gate's rows and then the up rows");
  call.require(std::max(up[1], hidden) <= kMaxCount / experts, "up_weight has shape ", up,
               ", expected at most ", kMaxCount, " rows over all experts, in it and in down_weight");
  if (!is_packed)
    call.require_shape("down_weight", {experts, hidden, inner}, "[experts, hidden, inner], by up_weight");
  call.require_shape("router_logits", x.with_last(experts), "the tokens of x, and the experts of up_weight");

  const auto check_layer = [&](const std::string& layer, const Shape& rows, int64_t terms) {
    call.require_shape(layer + "_bias", rows, "the weight's rows");
    has_groups(call) ? check_quantized_weight(call, weight_inputs(layer), rows, terms)
                     : check_without_groups(call, weight_inputs(layer), rows);
  };
  check_layer("up", {experts, 2 * inner}, hidden);
  check_layer("down", {experts, hidden}, inner);
  call.require(bool(call.input("up_zero_point")) == bool(call.input("down_zero_point")),
               "up_zero_point and down_zero_point need each other: pass both or neither");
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

Experts experts_of(const Call& call, const std::string& layer, int64_t terms) {
  const WeightInputs names = weight_inputs(layer);
  const Tensor& weight = call.input(names.codes);
  const bool in_groups = has_groups(call);
  return {
      .weight = weight.data,
      .scale = in_groups ? nullptr : call.input(names.scale).floats(),
      .bias = call.input(layer + "_bias").data,
      .rows = int(weight.shape[1]),
      .terms = int(terms),
      .in_groups = in_groups ? quantized_weight_of(call, names, terms) : QuantizedWeight{},
  };
}

MoEParams params_of(const Call& call) {
  const Tensor &x = call.input("x"), &logits = call.input("router_logits"), &norm = call.input("norm_weight");
  const Experts up = experts_of(call, "up", x.shape.back()), down = experts_of(call, "down", up.rows / 2);
  return {
      .x = x.data,
      .logits = logits.data,
      .norm_weight = norm.data,
      .residual = call.input("residual").data,
      .y = call.output("y").data,
      .up = up,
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
  const Types scales = like("x", {DType::kFloat32}), zero_points = one_of({DType::kInt8});
  return {
      .name = "MoE",
      .inputs = {{"x", floats()},
                 {"router_logits", like("x", {DType::kFloat32})},
                 {"up_weight", like("x", {DType::kInt8, DType::kFloat8E4M3, DType::kInt32})},
                 {"down_weight", like("up_weight")},
                 {"up_bias", like("x"), kOptional},
                 {"down_bias", like("x"), kOptional},
                 {"up_scale", scales, kOptional},
                 {"down_scale", scales, kOptional},
                 {"norm_weight", like("x", {DType::kFloat32}), kOptional},
                 {"residual", like("x"), kOptional},
                 {"up_zero_point", zero_points, kOptional},
                 {"down_zero_point", zero_points, kOptional}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"top_k", int64_t{0}, kRequired},
                     {"normalize", true},
                     {"activation", std::string("swiglu")},
                     {"alpha", 1.0f},
                     {"beta", 0.0f},
                     {"limit", 0.0f},
                     {"eps", 1e-6f},
                     {"group_size", int64_t{0}},
                     {"fp4", false}},
      .infer = infer,
      .cpu = kernel<params_of, moe_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, moe_cuda>),
  };
}

const Registered kOps{moe_op};

}  // namespace ortops
