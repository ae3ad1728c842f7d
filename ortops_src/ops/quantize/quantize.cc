#include "ops/quantize/quantize.h"

#include "core/row_count.h"

namespace ortops {
namespace {

OutputShapes infer(const Call& call) {
  const Shape q = activated_shape(call);
  call.require_indexable_rows("x");
  call.require_shape("smoothing", {q.back()}, "the last axis of q");
  check_row_count(call);
  return check_quantisation(call, q);
}

QuantizeParams params_of(const Call& call) {
  const Tensor& x = call.input("x");
  const NamedActivation& named = read_activation(call);
  QuantizeParams params{.x = x.data,
                        .rows = x.shape.without_last().numel(),
                        .cols = static_cast<int>(activated_shape(call).back()),
                        .dtype = x.dtype,
                        .activation = named.activation,
                        .gated = named.gated,
                        .row_count = row_count_of(call),
                        .quantised = quantisation_of(call),
                        .rows_ahead = 0};
  params.quantised.smoothing = call.input("smoothing").floats();
  return params;
}

}  // namespace

static Op quantize_op() {
  return {
      .name = "Quantize",
      .inputs = {{"x", floats()},
                 target_type_input(),
                 optional_fp32("scale"),
                 optional_fp32("smoothing"),
                 row_count_input()},
      .outputs = {{"q", like("target_type")}, optional_fp32("row_scale"), optional_fp32("row_sum")},
      .attributes = {{"activation", std::string("none")}, {"sum_per_token", false}},
      .infer = infer,
      .cpu = kernel<params_of, quantize_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, quantize_cuda>),
  };
}

const Registered kOps{quantize_op};

}  // namespace ortops
