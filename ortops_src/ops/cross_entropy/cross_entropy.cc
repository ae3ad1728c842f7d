#include "ops/cross_entropy/cross_entropy.h"

namespace ortops {
namespace {

// Gives the shapes of the losses and of the normalisers.
OutputShapes infer(const Call& call) {
  call.require_rank_at_least("logits", 1);
  call.require_indexable_rows("logits");
  const Shape &logits = call.input("logits").shape, rows = logits.without_last();
  call.require(logits.back() > 0, "logits has shape ", logits, ", expected at least one class");
  call.require_shape("labels", rows, "that of logits without its last axis");
  const float smoothing = call.attribute<float>("label_smoothing");
  call.require(smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing, ", expected 0 to 1");
  return {rows, logits.with_last(2)};
}

OutputShapes infer_grad(const Call& call) {
  const OutputShapes forward = infer(call);
  call.require_shape("dlosses", *forward[0], "that of labels");
  call.require_shape("normalisers", *forward[1], "that of CrossEntropy's");
  return {call.input("logits").shape};
}

template <bool kGrad>
CrossEntropyParams params_of(const Call& call) {
  const Tensor& logits = call.input("logits");
  return {logits.data,
          static_cast<const int64_t*>(call.input("labels").data),
          static_cast<Normaliser*>((kGrad ? call.input("normalisers") : call.output("normalisers")).data),
          (kGrad ? call.input("dlosses") : call.output("losses")).floats(),
          kGrad ? call.output("dlogits").data : nullptr,
          logits.shape.without_last().numel(),
          static_cast<int>(logits.shape.back()),
          logits.dtype,
          call.attribute<int64_t>("ignore_index"),
          call.attribute<float>("label_smoothing")};
}

}  // namespace

static Op cross_entropy_op() {
  const Types fp32 = one_of({DType::kFloat32});
  return {
      .name = "CrossEntropy",
      .inputs = {{"logits", floats()}, {"labels", one_of({DType::kInt64})}},
      .outputs = {{"losses", fp32}, {"normalisers", fp32, kOptional}},
      .attributes = {{"ignore_index", int64_t{-100}}, {"label_smoothing", 0.0f}},
      .infer = infer,
      .cpu = kernel<params_of<false>, cross_entropy_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of<false>, cross_entropy_cuda>),
  };
}

static Op cross_entropy_grad_op() {
  const Op forward = cross_entropy_op();
  const Types fp32 = one_of({DType::kFloat32});
  return {
      .name = "CrossEntropyGrad",
      .inputs = {forward.inputs[0], forward.inputs[1], {"normalisers", fp32}, {"dlosses", fp32}},
      .outputs = {{"dlogits", like("logits")}},
      .attributes = forward.attributes,
      .infer = infer_grad,
      .cpu = kernel<params_of<true>, cross_entropy_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of<true>, cross_entropy_grad_cuda>),
      .in_place = 1,
  };
}

const Registered kOps{cross_entropy_op, cross_entropy_grad_op};

}  // namespace ortops
