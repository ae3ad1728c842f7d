#include "ops/embedding/embedding.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 30;

OutputShapes infer(const Call& call) {
  call.require_rank_at_least("dy", 1);
  call.require_indexable_rows("dy");
  const Shape& dy = call.input("dy").shape;
  call.require_shape("ids", dy.without_last(), "that of dy without its last axis");
  const int64_t rows = *call.host_integer("rows"), tokens = dy.without_last().numel();
  call.require(rows >= 0 && rows <= kMaxCount, "rows is ", rows, ", expected 0 to ", kMaxCount);
  call.require(tokens <= kMaxCount, "there are ", tokens, " ids, expected at most ", kMaxCount);
  const Shape table{rows, dy.back()};
  call.require_shape("residual", table, "that of the table");
  return {table};
}

EmbeddingGradParams params_of(const Call& call) {
  const Tensor &ids = call.input("ids"), &dtable = call.output("dtable");
  return {call.input("dy").data,
          static_cast<const int64_t*>(ids.data),
          call.input("residual").data,
          dtable.data,
          static_cast<int>(ids.shape.numel()),
          static_cast<int>(dtable.shape[0]),
          static_cast<int>(dtable.shape[1]),
          dtable.dtype,
          call.attribute<int64_t>("padding_index")};
}

}  // namespace

static Op embedding_grad_op() {
  return {
      .name = "EmbeddingGrad",
      .inputs = {{"dy", floats()},
                 {"ids", one_of({DType::kInt64})},
                 host_integer("rows"),
                 {"residual", like("dy"), kOptional}},
      .outputs = {{"dtable", like("dy")}},
      .attributes = {{"padding_index", int64_t{-1}}},  // a row that gets no gradient
      .infer = infer,
      .cpu = kernel<params_of, embedding_grad_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<params_of, embedding_grad_cuda>),
  };
}

const Registered kOps{embedding_grad_op};

}  // namespace ortops
