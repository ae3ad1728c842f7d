#include "ops/weight_only/weight_only.h"

#include "core/row_count.h"
#include "ops/activation/activation.h"
#include "ops/weight_only/cpu.h"
#include "ops/weight_only/weight_inputs.h"

namespace ortops {
namespace {

WeightInputs weight_inputs() { return {"weight", "weight_scale", "zero_point"}; }

OutputShapes infer(const Call& call) {
  call.require_rank_at_least("x", 1);
  call.require_rank("weight", 2, "[N, K] for 8-bit codes, or [N, 4 * ceil(K / 32)] for 4-bit codes");
  const Shape &x = call.input("x").shape, &weight = call.input("weight").shape;
  check_quantized_weight(call, weight_inputs(), {weight[0]}, x.back());
  check_folded_norm(call);
  call.require(call.attribute<std::string>("norm") == "layer" || !call.input("norm_bias"),
               "norm_bias needs the norm layer: leave it out for rms");
  call.require_shape("order", {x.back()}, "the last axis of x");
  call.require_shape("bias", {weight[0]}, "the rows of weight");
  const NamedActivation& activation = read_activation(call);
  call.require(!activation.gated || weight[0] % 2 == 0, "weight has shape ", weight,
               ", expected an even number of rows for ", activation.name, " (the gate's, then the up rows)");
  const Shape y = x.with_last(activation.gated ? weight[0] / 2 : weight[0]);
  call.require_shape("residual", y, "that of y");
  check_row_count(call);
  return {y};
}

MatmulParams matmul_of(const Call& call) {
  const Tensor& x = call.input("x");
  const NamedActivation& activation = read_activation(call);
  MatmulParams p{};
  p.a = x.data;
  p.b_is_constant = call.are_constant({"weight", "weight_scale", "zero_point"});
  p.bias = call.input("bias").data;
  p.residual = call.input("residual").data;
  p.row_count = row_count_of(call);
  p.y = call.output("y").data;
  p.dtype = x.dtype;
  p.m = x.shape.without_last().numel(), p.n = call.input("weight").shape[0], p.k = x.shape.back();
  p.trans_b = true;
  p.activation = activation.activation;
  p.gated = activation.gated;
  return p;
}

WeightOnlyParams params_of(const Call& call) {
  FusedLinearParams linear{matmul_of(call), folded_norm_of(call),
                           call.are_constant({"norm_weight", "norm_bias"})};
  if (linear.norm) linear.norm->zero_centered = call.attribute<bool>("zero_centered");
  return {linear, quantized_weight_of(call, weight_inputs(), linear.matmul.k),
          static_cast<const int32_t*>(call.input("order").data)};
}

}  // namespace

static Op weight_only_linear_op() {
  return {
      .name = "WeightOnlyLinear",
      .inputs = {{"x", floats()},
                 {"weight", one_of({DType::kInt32, DType::kInt8, DType::kFloat8E4M3})},
                 {"weight_scale", like("x", {DType::kFloat32})},
                 {"bias", like("x"), kOptional},
                 {"zero_point", one_of({DType::kInt8}), kOptional},
                 {"order", one_of({DType::kInt32}), kOptional},
                 {"norm_weight", like("x", {DType::kFloat32}), kOptional},
                 {"norm_bias", like("norm_weight"), kOptional},
                 {"residual", like("x"), kOptional},
                 row_count_input()},
      .outputs = {{"y", like("x")}},
      .attributes = {{"group_size", int64_t{0}, kRequired},
                     {"fp4", false},
                     {"norm", std::string("rms")},
                     {"eps", 1e-6f},
                     {"zero_centered", false},
                     {"activation", std::string("none")}},
      .infer = infer,
      .cpu = kernel<params_of, weight_only_linear_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, weight_only_linear_cuda>),
  };
}

const Registered kOps{weight_only_linear_op};

}  // namespace ortops
