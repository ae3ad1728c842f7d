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

OutputShapes infer_grad(const Call& call) {
  call.require_shape("dy", activated_shape(call), "that of the activation's result");
  return {call.input("x").shape};
}

template <bool kGrad>
ActivationParams params_of(const Call& call) {
  const Tensor &x = call.input("x"), &y = kGrad ? call.input("dy") : call.output("y");
  const NamedActivation& named = read_activation(call);
  return {x.data,
          kGrad ? y.data : nullptr,
          kGrad ? call.output("dx").data : y.data,
          y.shape.without_last().numel(),
          y.shape.back(),
          x.dtype,
          named.activation,
          named.gated};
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
      .inputs = {{"x", floats()}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"activation", std::string(), kRequired}},
      .infer = [](const Call& call) -> OutputShapes { return {activated_shape(call)}; },
      .cpu = kernel<params_of<false>, activation_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of<false>, activation_cuda>),
  };
}

static Op activation_grad_op() {
  return {
      .name = "ActivationGrad",
      .inputs = {{"x", floats()}, {"dy", like("x")}},
      .outputs = {{"dx", like("x")}},
      .attributes = activation_op().attributes,
      .infer = infer_grad,
      .cpu = kernel<params_of<true>, activation_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of<true>, activation_grad_cuda>),
  };
}

const Registered kOps{activation_op, activation_grad_op};

}  // namespace ortops
