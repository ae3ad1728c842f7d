#include "ops/softmax/softmax.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCols = 1 << 30;  // columns are indexed with int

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

OutputShapes infer_softmax(const Call& call) {
  const bool causal = call.attribute<bool>("causal");
  call.require_rank_at_least("x", causal ? 2 : 1);
  const Shape& x = call.input("x").shape;
  call.require(x.back() <= kMaxCols, "x has shape ", x, ", expected a last axis of at most ", kMaxCols);
  call.require_broadcast("mask", x, "that of x");
  mask_runs(call);
  const float scale = call.attribute<float>("scale");
  call.require(std::isfinite(scale), "scale is ", scale, ", expected a finite number");
  call.require(!call.host_integer("row_offset") || causal, "row_offset came without causal, which it needs");
  return {x};
}

SoftmaxParams softmax_params(const Call& call) {
  const Tensor &x = call.input("x"), &mask = call.input("mask");
  SoftmaxParams params{};
  params.x = x.data;
  params.y = call.output("y").data;
  params.rows = x.shape.without_last().numel();
  params.cols = static_cast<int>(x.shape.back());
  params.dtype = x.dtype;
  params.scale = call.attribute<float>("scale");
  params.mask = static_cast<const uint8_t*>(mask.data);
  params.mask_runs = mask_runs(call);
  params.mask_has_cols = !mask.shape.empty() && mask.shape.back() != 1;
  params.causal = call.attribute<bool>("causal");
  if (params.causal) {
    params.queries = x.shape[x.shape.size() - 2];
    const int64_t offset = call.host_integer("row_offset").value_or(params.cols - params.queries);
    params.row_offset = std::min(offset, kMaxCols);  // so that no sum overflows
  }
  return params;
}

}  // namespace

Op softmax_op() {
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

}  // namespace ortops
