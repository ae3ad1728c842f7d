#include "ops/norm/adaptive.h"

#include <cmath>

#include "core/row_count.h"
#include "ops/norm/options.h"

namespace ortops {
namespace {

bool is_one_vector(const Shape& shape) { return shape.without_last().numel() == 1; }

void check_modulation(const Call& call, const char* name, const Shape& x) {
  if (!call.input(name)) return;
  const Shape& own = call.input(name).shape;
  const auto is_per_entry = [&] {
    return x.size() >= 2 && own[0] == x[0] &&
           std::all_of(own.begin() + 1, own.end() - 1, [](int64_t size) { return size == 1; });
  };
  call.require(!own.empty() && own.back() == x.back() && (is_one_vector(own) || is_per_entry()), name,
               " has shape ", own,
               ", expected [C], [B, C] or [B, 1, ..., C], where x has shape [B, ..., C] = ", x);
}

OutputShapes infer(const Call& call) {
  const Shape& x = check_norm(call);
  is_layer_norm(call);
  shared_dtype(call, "weight", "bias");
  call.require_shape("bias", {x.back()}, "the last axis of x");
  call.require_shape("residual", x, "that of x");
  call.require(call.input("residual") || !call.input("gate"), "gate needs residual");
  for (const char* name : {"gate", "scale", "shift"}) check_modulation(call, name, x);
  const float offset = call.attribute<float>("scale_offset");
  call.require(std::isfinite(offset), "scale_offset is ", offset, ", expected a finite number");
  check_row_count(call);
  return {x, shape_if(bool(call.input("residual")), x)};
}

Modulation modulation_of(const Tensor& tensor) {
  return {tensor.data, !tensor || is_one_vector(tensor.shape) ? 0 : static_cast<int>(tensor.shape.back())};
}

AdaptiveNormParams params_of(const Call& call) {
  const Shape& x = call.input("x").shape;
  AdaptiveNormParams p{};
  static_cast<NormParams&>(p) = norm_of(call);
  p.bias = call.input("bias").data, p.weight_dtype = shared_dtype(call, "weight", "bias");
  p.residual = call.input("residual").data, p.row_count = row_count_of(call);
  p.y = call.output("y").data, p.x_plus_residual = call.output("x_plus_residual").data;
  p.subtract_mean = is_layer_norm(call), p.zero_centered = call.attribute<bool>("zero_centered");
  p.gate = modulation_of(call.input("gate"));
  p.scale = modulation_of(call.input("scale"));
  p.shift = modulation_of(call.input("shift"));
  p.rows_per_entry = x.size() >= 2 ? p.rows / x[0] : 1;
  p.scale_offset = call.attribute<float>("scale_offset");
  return p;
}

}  // namespace

static Op adaptive_norm_op() {
  const Types like_x_or_fp32 = like("x", {DType::kFloat32});
  return {
      .name = "AdaptiveNorm",
      .inputs = {{"x", floats()},
                 {"weight", like_x_or_fp32, kOptional},
                 {"bias", like_x_or_fp32, kOptional},
                 {"residual", like("x"), kOptional},
                 {"gate", like("x"), kOptional},
                 {"scale", like("x"), kOptional},
                 {"shift", like("x"), kOptional},
                 row_count_input()},
      .outputs = {{"y", like("x")}, {"x_plus_residual", like("x"), kOptional}},
      .attributes = {{"norm", std::string("layer")},
                     {"eps", 0.0f, kRequired},
                     {"zero_centered", false},
                     {"scale_offset", 1.0f}},
      .infer = infer,
      .cpu = kernel<params_of, adaptive_norm_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, adaptive_norm_cuda>),
  };
}

const Registered kOps{adaptive_norm_op};

}  // namespace ortops
