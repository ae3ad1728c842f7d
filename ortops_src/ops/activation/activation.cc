#include "ops/activation/activation.h"

namespace ortops {
namespace {

constexpr NamedActivation kActivations[] = {
    {"none", Activation::kNone, false},          {"relu", Activation::kRelu, false},
    {"gelu", Activation::kGelu, false},          {"gelu_tanh", Activation::kGeluTanh, false},
    {"silu", Activation::kSilu, false},          {"quick_gelu", Activation::kQuickGelu, false},
    {"swiglu", Activation::kSilu, true},         {"geglu", Activation::kGelu, true},
    {"geglu_tanh", Activation::kGeluTanh, true},
};

Shape result_shape(const Call& call) {
  if (!call.input("up")) return activated_shape(call);
  const NamedActivation& named = read_activation(call);
  call.require(named.gated, "up needs a gated activation, and ", named.name, " has no gate");
  call.require_rank_at_least("x", 1);
  call.require_shape("up", call.input("x").shape, "that of x, the gate");
  return call.input("x").shape;
}

OutputShapes infer_grad(const Call& call) {
  const Shape &x = call.input("x").shape, y = result_shape(call);
  call.require_shape("dy", y, "that of the activation's result");
  return {x, shape_if(call.attribute<bool>("return_y"), y), shape_if(bool(call.input("up")), x)};
}

// Without the input `up`, a gated activation finds it in the second half of each row.
void* up_part(const Call& call, const Tensor& own, const Tensor& joined) {
  if (call.input("up") || !read_activation(call).gated) return own.data;
  return static_cast<char*>(joined.data) + joined.shape.back() / 2 * float_bytes(joined.dtype);
}

ActivationParams params_of(const Call& call) {
  const Tensor& x = call.input("x");
  ActivationParams p{};
  p.x = x.data, p.up = up_part(call, call.input("up"), x), p.y = call.output("y").data;
  p.rows = x.shape.without_last().numel(), p.cols = result_shape(call).back(), p.pitch = x.shape.back();
  p.dtype = x.dtype, p.activation = read_activation(call).activation;
  return p;
}

ActivationParams grad_params_of(const Call& call) {
  ActivationParams p = params_of(call);
  p.dy = call.input("dy").data, p.dx = call.output("dx").data;
  p.dup = up_part(call, call.output("dup"), call.output("dx"));
  return p;
}

}  // namespace

const NamedActivation& read_activation(const Call& call) {
  const std::string& name = call.attribute<std::string>("activation");
  for (const NamedActivation& known : kActivations) {
    if (name == known.name) return known;
  }
  std::string names;
  for (const NamedActivation& known : kActivations) names += concat(names.empty() ? "" : ", ", known.name);
  throw ValueError(concat(call.op_name(), ": activation is '", name, "', expected one of ", names));
}

Shape activated_shape(const Call& call) {
  call.require_rank_at_least("x", 1);
  const Shape& x = call.input("x").shape;
  const NamedActivation& activation = read_activation(call);
  call.require(!activation.gated || x.back() % 2 == 0, "x has shape ", x, ", expected an even last axis for ",
               activation.name, " (the gate's columns, then the up columns)");
  return x.with_last(activation.gated ? x.back() / 2 : x.back());
}

static Op activation_op() {
  return {
      .name = "Activation",
      .inputs = {{"x", floats()}, {"up", like("x"), kOptional}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"activation", std::string(), kRequired}},
      .infer = [](const Call& call) -> OutputShapes { return {result_shape(call)}; },
      .cpu = kernel<params_of, activation_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, activation_cuda>),
  };
}

// With return_y it computes the result again, so that the forward pass need not keep it.
static Op activation_grad_op() {
  return {
      .name = "ActivationGrad",
      .inputs = {{"x", floats()}, {"dy", like("x")}, {"up", like("x"), kOptional}},
      .outputs = {{"dx", like("x")}, {"y", like("x"), kOptional}, {"dup", like("x"), kOptional}},
      .attributes = {{"activation", std::string(), kRequired}, {"return_y", false}},
      .infer = infer_grad,
      .cpu = kernel<grad_params_of, activation_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<grad_params_of, activation_grad_cuda>),
      .in_place = 3,
  };
}

const Registered kOps{activation_op, activation_grad_op};

}  // namespace ortops
