#include "ops/softmax/softmax.h"

namespace ortops {
namespace {

MaskRuns mask_runs(const Call& call) {
  const Shape &x = call.input("x").shape, &mask = call.input("mask").shape;
  const std::vector<int64_t> strides = mask.broadcast_strides(x.size());
  MaskRuns found{};
  int64_t rows_per_step = 1;
  bool in_run = false;
  for (size_t axis = x.size() - 1; axis-- > 0; rows_per_step *= x[axis]) {
    if (x[axis] == 1) continue;
    if (strides[axis] && in_run) {
      found.runs[found.count - 1].size *= x[axis];
    } else if (strides[axis]) {
      call.require(found.count < MaskRuns::kMost, "mask has shape ", mask, ", expected at most ",
                   MaskRuns::kMost, " stretches of axes between those that broadcast to ", x);
      found.runs[found.count++] = {rows_per_step, x[axis], strides[axis]};
    }
    in_run = strides[axis];
  }
  return found;
}

// Of the input `name`: x, or the gradient's y.
const Shape& check_rows(const Call& call, const char* name) {
  const bool causal = call.attribute<bool>("causal");
  call.require_rank_at_least(name, causal ? 2 : 1);
  const Shape& shape = call.input(name).shape;
  call.require_indexable_rows(name);
  const float scale = call.attribute<float>("scale");
  call.require(std::isfinite(scale), "scale is ", scale, ", expected a finite number");
  call.require(!call.host_integer("row_offset") || causal, "row_offset needs causal: set both");
  return shape;
}

OutputShapes infer_softmax(const Call& call) {
  const Shape& x = check_rows(call, "x");
  call.require_broadcast("mask", x, "that of x");
  mask_runs(call);
  return {x};
}

OutputShapes infer_softmax_grad(const Call& call) {
  const Shape& y = check_rows(call, "y");
  call.require_shape("dy", y, "that of y");
  return {y};
}

SoftmaxRows rows_of(const Call& call, const Tensor& tensor) {
  SoftmaxRows found{};
  found.rows = tensor.shape.without_last().numel();
  found.cols = static_cast<int>(tensor.shape.back());
  found.dtype = tensor.dtype;
  found.scale = call.attribute<float>("scale");
  found.causal = call.attribute<bool>("causal");
  if (found.causal) {
    found.queries = tensor.shape[tensor.shape.size() - 2];
    const int64_t offset = call.host_integer("row_offset").value_or(found.cols - found.queries);
    found.row_offset = std::min(offset, kMaxCols);  // so that no sum overflows
  }
  return found;
}

SoftmaxParams softmax_params(const Call& call) {
  const Tensor &x = call.input("x"), &mask = call.input("mask");
  return {rows_of(call, x),      x.data,
          call.output("y").data, static_cast<const uint8_t*>(mask.data),
          mask_runs(call),       !mask.shape.empty() && mask.shape.back() != 1};
}

SoftmaxGradParams softmax_grad_params(const Call& call) {
  const Tensor& y = call.input("y");
  return {rows_of(call, y), y.data, call.input("dy").data, call.output("dx").data};
}

}  // namespace

static Op softmax_op() {
  return {
      .name = "Softmax",
      .inputs = {{"x", floats()},
                 {"mask", one_of({DType::kBool}), kOptional},
                 host_integer("row_offset", kOptional)},
      .outputs = {{"y", like("x")}},
      .attributes = {{"scale", 1.0f}, {"causal", false}},
      .infer = infer_softmax,
      .cpu = kernel<softmax_params, softmax_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<softmax_params, softmax_cuda>),
  };
}

static Op softmax_grad_op() {
  return {
      .name = "SoftmaxGrad",
      .inputs = {{"y", floats()}, {"dy", like("y")}, host_integer("row_offset", kOptional)},
      .outputs = {{"dx", like("y")}},
      .attributes = softmax_op().attributes,
      .infer = infer_softmax_grad,
      .cpu = kernel<softmax_grad_params, softmax_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<softmax_grad_params, softmax_grad_cuda>),
  };
}

const Registered kOps{softmax_op, softmax_grad_op};

}  // namespace ortops
