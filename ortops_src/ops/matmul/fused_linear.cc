#include "ops/matmul/fused_linear.h"

#include "ops/norm/options.h"

namespace ortops {
namespace {

OutputShapes infer(const Call& call) {
  const Shape y = check_linear(call);
  const std::string& norm = call.attribute<std::string>("norm");
  check_folded_norm(call);
  call.require(norm == "layer" || !call.input("norm_bias"),
               "norm_bias needs the norm layer: leave it out for rms");
  call.require_shape("residual", y, "that of y");
  return {y};
}

FusedLinearParams params_of(const Call& call) {
  FusedLinearParams params{linear_matmul(call), folded_norm_of(call)};
  params.matmul.residual = call.input("residual").data;
  if (params.norm) params.norm->zero_centered = call.attribute<bool>("zero_centered");
  params.norm_is_constant = call.are_constant({"norm_weight", "norm_bias"});
  return params;
}

void fused_linear_cpu(const FusedLinearParams& p, Context& context) {
  matmul_cpu(p.after_norm(norm_cpu, context), context);
}

}  // namespace

void check_folded_norm(const Call& call) {
  is_layer_norm(call);
  call.require_shape("norm_bias", {check_norm(call, "norm_weight").back()}, "the last axis of x");
}

std::optional<NormParams> folded_norm_of(const Call& call) {
  if (!call.input("norm_weight")) return std::nullopt;
  NormParams norm = norm_of(call, "norm_weight");
  norm.bias = call.input("norm_bias").data;
  norm.subtract_mean = is_layer_norm(call);
  return norm;
}

static Op fused_linear_op() {
  return {
      .name = "FusedLinear",
      .inputs = {{"x", floats()},
                 {"weight", like("x")},
                 {"bias", like("x"), kOptional},
                 {"norm_weight", like("x", {DType::kFloat32}), kOptional},
                 {"norm_bias", like("norm_weight"), kOptional},
                 {"residual", like("x"), kOptional}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"norm", std::string("rms")},
                     {"eps", 1e-6f},
                     {"zero_centered", false},
                     {"activation", std::string("none")},
                     {"tf32", false}},
      .infer = infer,
      .cpu = kernel<params_of, fused_linear_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, fused_linear_cuda>),
  };
}

const Registered kOps{fused_linear_op};

}  // namespace ortops
