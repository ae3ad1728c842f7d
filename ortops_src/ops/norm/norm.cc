#include "ops/norm/norm.h"

#include <cmath>

#include "core/row_count.h"
#include "ops/norm/eps.h"

namespace ortops {
namespace {

Argument weight_input() { return {"weight", like("x", {DType::kFloat32})}; }
Argument bias_input() { return {"bias", like("weight"), kOptional}; }
Argument residual_input() { return {"residual", like("x"), kOptional}; }
Argument x_plus_residual_output() { return {"x_plus_residual", like("x"), kOptional}; }

OutputShapes check_residual(const Call& call) {
  const Shape& x = check_norm(call);
  call.require_shape("residual", x, "that of x");
  return {x, shape_if(bool(call.input("residual")), x)};
}

OutputShapes check_residual_and_bias(const Call& call) {
  OutputShapes shapes = check_residual(call);
  call.require_shape("bias", call.input("weight").shape, "the last axis of x");
  return shapes;
}

template <bool kLayerNorm>
OutputShapes infer_norm(const Call& call) {
  check_row_count(call);
  if (kLayerNorm) return check_residual_and_bias(call);
  call.require_shape("addend", call.input("x").shape, "that of x");
  call.require(!call.input("addend") || !call.input("residual"),
               "addend and residual exclude each other: the first joins the result, and the second joins x");
  return check_residual(call);
}

template <bool kLayerNorm>
OutputShapes infer_quant(const Call& call) {
  const OutputShapes norm = check_residual_and_bias(call);
  OutputShapes shapes = check_quantisation(call, *norm[0]);
  const float low = call.attribute<float>("clamp_min"), high = call.attribute<float>("clamp_max");
  call.require(low <= high, "clamp is (", low, ", ", high, "), expected a lower and then an upper bound");
  if (kLayerNorm) {
    call.require_shape("smoothing", call.input("weight").shape, "the last axis of x");
    check_row_count(call);
    shapes.push_back(shape_if(call.attribute<bool>("return_y"), *norm[0]));
  }
  shapes.push_back(norm[1]);
  return shapes;
}

NormParams shared_params(const Call& call) {
  NormParams params = norm_of(call);
  params.residual = call.input("residual").data;
  params.x_plus_residual = call.output("x_plus_residual").data;
  return params;
}

NormParams plain_params(const Call& call) {
  NormParams params = shared_params(call);
  params.y = call.output("y").data;
  params.row_count = row_count_of(call);
  params.zero_centered = call.attribute<bool>("zero_centered");
  return params;
}

NormParams rms_norm_params(const Call& call) {
  NormParams params = plain_params(call);
  params.addend = call.input("addend").data;
  return params;
}

NormParams layer_norm_params(const Call& call) {
  NormParams params = plain_params(call);
  params.bias = call.input("bias").data;
  params.subtract_mean = true;
  return params;
}

NormParams rms_norm_quant_params(const Call& call) {
  NormParams params = shared_params(call);
  params.bias = call.input("bias").data;
  params.quantised = quantisation_of(call);
  params.clamp_min = call.attribute<float>("clamp_min");
  params.clamp_max = call.attribute<float>("clamp_max");
  params.clamp = params.clamp_min != -INFINITY || params.clamp_max != INFINITY;
  return params;
}

NormParams layer_norm_quant_params(const Call& call) {
  NormParams params = rms_norm_quant_params(call);
  params.y = call.output("y").data;
  params.quantised.smoothing = call.input("smoothing").floats();
  params.row_count = row_count_of(call);
  params.subtract_mean = true;
  return params;
}

template <bool kLayerNorm>
OutputShapes infer_grad(const Call& call) {
  const Shape& x = check_norm(call);
  for (const char* name : {"dy", "dx_plus_residual"}) call.require_shape(name, x, "that of x");
  OutputShapes shapes(kLayerNorm ? 3 : 2, shape_if(call.attribute<bool>("weight_grad"), {x.back()}));
  shapes[0] = x;
  return shapes;
}

template <bool kLayerNorm>
NormGradParams grad_params(const Call& call) {
  const Tensor &x = call.input("x"), &weight = call.input("weight");
  return {
      .dy = call.input("dy").data,
      .x = x.data,
      .weight = weight.data,
      .dx_plus_residual = call.input("dx_plus_residual").data,
      .dx = call.output("dx").data,
      .dweight = call.output("dweight").data,
      .dbias = kLayerNorm ? call.output("dbias").data : nullptr,
      .rows = x.shape.without_last().numel(),
      .cols = static_cast<int>(x.shape.back()),
      .dtype = x.dtype,
      .weight_dtype = weight.dtype,
      .eps = call.attribute<float>("eps"),
      .subtract_mean = kLayerNorm,
      .zero_centered = call.attribute<bool>("zero_centered"),
  };
}

template <bool kLayerNorm>
Op grad_op(const char* name) {
  Op op{
      .name = name,
      .inputs = {{"x", floats()},
                 weight_input(),
                 {"dy", like("x")},
                 {"dx_plus_residual", like("x"), kOptional}},
      .outputs = {{"dx", like("x")}, {"dweight", like("weight"), kOptional}},
      .attributes = {{"eps", 0.0f, kRequired}, {"zero_centered", false}, {"weight_grad", true}},
      .infer = infer_grad<kLayerNorm>,
      .cpu = kernel<grad_params<kLayerNorm>, norm_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<grad_params<kLayerNorm>, norm_grad_cuda>),
  };
  if (kLayerNorm) op.outputs.push_back({"dbias", like("weight"), kOptional});
  return op;
}

}  // namespace

const Shape& check_norm(const Call& call, const char* weight) {
  call.require_rank_at_least("x", 1);
  const Shape& x = call.input("x").shape;
  call.require_indexable_rows("x");
  call.require_shape(weight, {x.back()}, "the last axis of x");
  check_eps(call);
  return x;
}

NormParams norm_of(const Call& call, const char* weight) {
  const Tensor& x = call.input("x");
  NormParams params{};
  params.x = x.data;
  params.weight = call.input(weight).data;
  params.rows = x.shape.without_last().numel();
  params.cols = static_cast<int>(x.shape.back());
  params.dtype = x.dtype;
  params.weight_dtype = call.input(weight).dtype;
  params.eps = call.attribute<float>("eps");
  return params;
}

static Op rms_norm_grad_op() { return grad_op<false>("RMSNormGrad"); }
static Op layer_norm_grad_op() { return grad_op<true>("LayerNormGrad"); }

static Op rms_norm_op() {
  return {
      .name = "RMSNorm",
      .inputs = {{"x", floats()},
                 weight_input(),
                 residual_input(),
                 row_count_input(),
                 {"addend", like("x"), kOptional}},
      .outputs = {{"y", like("x")}, x_plus_residual_output()},
      .attributes = {{"eps", 0.0f, kRequired}, {"zero_centered", false}},
      .infer = infer_norm<false>,
      .cpu = kernel<rms_norm_params, norm_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<rms_norm_params, norm_cuda>),
  };
}

static Op layer_norm_op() {
  return {
      .name = "LayerNorm",
      .inputs = {{"x", floats()}, weight_input(), bias_input(), residual_input(), row_count_input()},
      .outputs = {{"y", like("x")}, x_plus_residual_output()},
      .attributes = {{"eps", 0.0f, kRequired}, {"zero_centered", false}},
      .infer = infer_norm<true>,
      .cpu = kernel<layer_norm_params, norm_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<layer_norm_params, norm_cuda>),
  };
}

static Op rms_norm_quant_op() {
  return {
      .name = "RMSNormQuant",
      .inputs = {{"x", floats()},
                 weight_input(),
                 target_type_input(),
                 bias_input(),
                 optional_fp32("scale"),
                 residual_input()},
      .outputs = {{"q", like("target_type")},
                  optional_fp32("row_scale"),
                  optional_fp32("row_sum"),
                  x_plus_residual_output()},
      .attributes = {{"eps", 0.0f, kRequired},
                     {"clamp_min", -INFINITY},
                     {"clamp_max", INFINITY},
                     {"sum_per_token", false}},
      .infer = infer_quant<false>,
      .cpu = kernel<rms_norm_quant_params, norm_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<rms_norm_quant_params, norm_cuda>),
  };
}

static Op layer_norm_quant_op() {
  Op op = rms_norm_quant_op();
  op.name = "LayerNormQuant";
  op.inputs.insert(op.inputs.end(), {optional_fp32("smoothing"), row_count_input()});
  op.outputs.insert(op.outputs.end() - 1, {"y", like("x"), kOptional});
  op.attributes.push_back({"return_y", false});
  op.infer = infer_quant<true>;
  op.cpu = kernel<layer_norm_quant_params, norm_cpu>;
  op.cuda = ORTOPS_IF_CUDA(kernel<layer_norm_quant_params, norm_cuda>);
  return op;
}

const Registered kOps{rms_norm_grad_op, layer_norm_grad_op, rms_norm_op,
                      layer_norm_op,    rms_norm_quant_op,  layer_norm_quant_op};

}  // namespace ortops
