#include "ops/quant_linear/quant_linear.h"

#include "core/row_count.h"
#include "ops/matmul/fused_linear.h"

namespace ortops {
namespace {

constexpr int64_t kMostInt8Terms = (1 << 17) - 1;  // of -128 * -128 each, in an int32
constexpr int64_t kLongestAxis = 1 << 30;          // of the weight, which is indexed with int

Argument weight_scale_input() { return {"weight_scale", one_of({DType::kFloat32})}; }

Shape check_matmul(const Call& call) {
  const Shape y = check_linear(call);
  const Tensor& weight = call.input("weight");
  call.require(weight.dtype != DType::kInt8 || weight.shape[1] <= kMostInt8Terms, "weight has shape ",
               weight.shape, ", expected at most ", kMostInt8Terms, " columns, whose sum fits 32 bits");
  call.require(std::max(weight.shape[0], weight.shape[1]) <= kLongestAxis, "weight has shape ", weight.shape,
               ", expected axes of at most ", kLongestAxis);
  call.require_shape("weight_scale", {weight.shape[0]}, "the rows of weight");
  call.require_shape("residual", y, "that of y");
  check_static_scale(call);
  return y;
}

OutputShapes infer(const Call& call) {
  const Shape y = check_matmul(call);
  for (const char* name : {"row_scale", "row_sum"})
    call.require_shape(name, y.with_last(1), "a value for each row of x");
  call.require(!(call.input("row_scale") && call.input("scale")),
               "row_scale and a static scale exclude each other: pass one of them");
  call.require_shape("zero_point", call.input("weight_scale").shape, "the rows of weight");
  call.require(bool(call.input("zero_point")) == bool(call.input("row_sum")),
               "zero_point and row_sum need each other: pass both or neither");
  check_row_count(call);
  return {y};
}

OutputShapes infer_fused(const Call& call) {
  const Shape y = check_matmul(call);
  check_folded_norm(call);
  call.require_shape("smoothing", {call.input("x").shape.back()}, "the last axis of x");
  call.require(
      !(call.input("smoothing") && call.input("norm_weight")),
      "smoothing and norm_weight exclude each other: fold the smoothing into the norm's weight and bias");
  return {y};
}

QuantLinearParams matmul_of(const Call& call) {
  const Tensor &x = call.input("x"), &weight = call.input("weight"), &y = call.output("y");
  const NamedActivation& activation = read_activation(call);
  QuantLinearParams params{};
  params.x = x.data;
  params.weight = weight.data;
  params.weight_scale = call.input("weight_scale").floats();
  params.static_scale = call.input("scale").floats();
  params.bias = call.input("bias").data;
  params.residual = call.input("residual").data;
  params.y = y.data;
  params.m = x.shape.without_last().numel(), params.n = weight.shape[0], params.k = weight.shape[1];
  params.y_cols = y.shape.back();
  params.operand_dtype = weight.dtype, params.dtype = y.dtype;
  params.activation = activation.activation, params.gated = activation.gated;
  params.weight_is_constant = weight.is_constant;
  return params;
}

QuantLinearParams params_of(const Call& call) {
  QuantLinearParams params = matmul_of(call);
  params.row_scale = call.input("row_scale").floats();
  params.zero_point = call.input("zero_point").floats();
  params.row_sum = call.input("row_sum").floats();
  params.row_count = row_count_of(call);
  return params;
}

FusedQuantLinearParams fused_params_of(const Call& call) {
  return {matmul_of(call), folded_norm_of(call), call.input("smoothing").floats(),
          call.are_constant({"norm_weight", "norm_bias", "smoothing"})};
}

void fused_quant_linear_cpu(const FusedQuantLinearParams& p, Context& context) {
  quant_linear_cpu(p.after_quantising(norm_cpu, quantize_cpu, context), context);
}

}  // namespace

QuantLinearParams FusedQuantLinearParams::after_quantising(void (*normalise)(const NormParams&, Context&),
                                                           void (*quantize)(const QuantizeParams&, Context&),
                                                           Context& context) const {
  QuantLinearParams rest = matmul;
  if (rest.k == 0) return rest;
  Quantisation to{
      context.scratch(rest.m * rest.k), rest.operand_dtype, smoothing, rest.static_scale, nullptr, nullptr};
  if (!to.static_scale) to.row_scale = static_cast<float*>(context.scratch(rest.m * sizeof(float)));
  if (norm) {
    NormParams first = *norm;
    first.quantised = to;
    normalise(first, context);
  } else {
    quantize({rest.x, rest.m, static_cast<int>(rest.k), rest.dtype, Activation::kNone, false, nullptr, to, 0},
             context);
  }
  rest.x = to.q, rest.row_scale = to.row_scale;
  return rest;
}

static Op quant_linear_op() {
  return {
      .name = "QuantLinear",
      .inputs = {{"x", eight_bits()},
                 {"weight", like("x")},
                 weight_scale_input(),
                 {"target_type", floats()},
                 optional_fp32("row_scale"),
                 optional_fp32("scale"),
                 {"bias", like("target_type"), kOptional},
                 {"residual", like("target_type"), kOptional},
                 optional_fp32("zero_point"),
                 optional_fp32("row_sum"),
                 row_count_input()},
      .outputs = {{"y", like("target_type")}},
      .attributes = {{"activation", std::string("none")}},
      .infer = infer,
      .cpu = kernel<params_of, quant_linear_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, quant_linear_cuda>),
  };
}

static Op fused_quant_linear_op() {
  return {
      .name = "FusedQuantLinear",
      .inputs = {{"x", floats()},
                 {"weight", eight_bits()},
                 weight_scale_input(),
                 {"bias", like("x"), kOptional},
                 {"norm_weight", like("x", {DType::kFloat32}), kOptional},
                 {"norm_bias", like("norm_weight"), kOptional},
                 {"residual", like("x"), kOptional},
                 optional_fp32("scale"),
                 optional_fp32("smoothing")},
      .outputs = {{"y", like("x")}},
      .attributes = {{"norm", std::string("rms")}, {"eps", 1e-6f}, {"activation", std::string("none")}},
      .infer = infer_fused,
      .cpu = kernel<fused_params_of, fused_quant_linear_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<fused_params_of, fused_quant_linear_cuda>),
  };
}

const Registered kOps{quant_linear_op, fused_quant_linear_op};

}  // namespace ortops
