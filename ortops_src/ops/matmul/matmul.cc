#include "ops/matmul/matmul.h"

#include <algorithm>

#include "core/row_count.h"
#include "ops/activation/activation.h"

namespace ortops {
namespace {

// An operand as [batch..., rows, cols], after its transposition. A vector is one row of a, or one column of
// b.
struct Operand {
  Shape batch;
  int64_t rows, cols;
  bool is_vector;

  // Counted from the last batch axis; missing axes have size 1.
  int64_t batch_size(size_t axis) const { return axis < batch.size() ? batch[batch.size() - 1 - axis] : 1; }
};

Operand read_operand(const Call& call, const char* name, const char* transpose_flag) {
  const bool transposed = call.attribute<bool>(transpose_flag);
  call.require_rank_at_least(name, transposed ? 2 : 1);
  const Shape& shape = call.input(name).shape;
  if (shape.size() == 1)
    return *name == 'a' ? Operand{{}, 1, shape[0], true} : Operand{{}, shape[0], 1, true};
  const int64_t rows = shape[shape.size() - 2], cols = shape.back();
  return {shape.without_last(2), transposed ? cols : rows, transposed ? rows : cols, false};
}

OutputShapes infer_matmul(const Call& call) {
  const Operand a = read_operand(call, "a", "trans_a"), b = read_operand(call, "b", "trans_b");
  const Shape &a_shape = call.input("a").shape, &b_shape = call.input("b").shape;
  call.require(a.cols == b.rows, "b has shape ", b_shape, " with inner size ", b.rows, ", expected ", a.cols,
               " (the inner size of a, which has shape ", a_shape, ")");
  Shape y;
  for (size_t axis = std::max(a.batch.size(), b.batch.size()); axis-- > 0;) {
    const int64_t from_a = a.batch_size(axis), from_b = b.batch_size(axis);
    call.require(from_a == from_b || from_a == 1 || from_b == 1, "b has shape ", b_shape,
                 ", expected batch axes that broadcast with those of a, which has shape ", a_shape);
    y.push_back(from_a == 1 ? from_b : from_a);
  }
  if (!a.is_vector) y.push_back(a.rows);
  if (!b.is_vector) y.push_back(b.cols);
  call.require_shape("residual", y, "that of the result");
  const bool is_one_gemm = b.batch.empty() && (a.batch.empty() || !call.attribute<bool>("trans_a"));
  call.require(is_one_gemm || !call.input("residual"), "residual needs one GEMM, and a has shape ", a_shape,
               " and b ", b_shape, ": expected batch axes only on an a that is not transposed");
  return {y};
}

// Takes the batch axes from the innermost, and merges what it can, so that most matmuls need one launch.
void add_batch_axes(const Operand& a, const Operand& b, MatmulParams& p) {
  int64_t a_size = p.m * p.k, b_size = p.k * p.n, y_size = p.m * p.n;
  for (size_t index = 0; index < std::max(a.batch.size(), b.batch.size()); ++index) {
    const int64_t from_a = a.batch_size(index), from_b = b.batch_size(index);
    const BatchAxis axis{std::max(from_a, from_b), from_a == 1 ? 0 : a_size, from_b == 1 ? 0 : b_size,
                         y_size};
    a_size *= from_a, b_size *= from_b, y_size *= axis.size;
    if (axis.size == 1) continue;

    BatchAxis* inner = p.batches.empty() ? nullptr : &p.batches.back();
    if (!inner && from_b == 1 && !p.trans_a) {
      p.m *= axis.size;  // more rows for the same b
    } else if (inner && axis.a_stride == inner->a_stride * inner->size &&
               axis.b_stride == inner->b_stride * inner->size) {
      inner->size *= axis.size;
    } else {
      p.batches.push_back(axis);
    }
  }
}

MatmulParams matmul_params(const Call& call) {
  const Operand a = read_operand(call, "a", "trans_a"), b = read_operand(call, "b", "trans_b");
  MatmulParams params{};
  params.a = call.input("a").data;
  params.b = call.input("b").data;
  params.residual = call.input("residual").data;
  params.y = call.output("y").data;
  params.dtype = call.output("y").dtype;
  params.m = a.rows, params.n = b.cols, params.k = a.cols;
  params.trans_a = call.attribute<bool>("trans_a");
  params.trans_b = call.attribute<bool>("trans_b");
  params.tf32 = call.attribute<bool>("tf32");
  add_batch_axes(a, b, params);
  return params;
}

OutputShapes infer_linear(const Call& call) {
  check_row_count(call);
  return {check_linear(call)};
}

MatmulParams linear_params(const Call& call) {
  MatmulParams params = linear_matmul(call);
  params.row_count = row_count_of(call);
  return params;
}

}  // namespace

Shape check_linear(const Call& call) {
  call.require_rank_at_least("x", 1);
  const Shape &x = call.input("x").shape, &weight = call.input("weight").shape;
  call.require(weight.size() == 2 && weight[1] == x.back(), "weight has shape ", weight, ", expected [N, ",
               x.back(), "] (x has shape ", x, ")");
  call.require_shape("bias", {weight[0]}, "the rows of weight");
  const NamedActivation& activation = read_activation(call);
  call.require(!activation.gated || weight[0] % 2 == 0, "weight has shape ", weight,
               ", expected an even number of rows for ", activation.name, " (the gate's, then the up rows)");
  return x.with_last(activation.gated ? weight[0] / 2 : weight[0]);
}

MatmulParams linear_matmul(const Call& call) {
  const Tensor &x = call.input("x"), &weight = call.input("weight");
  const NamedActivation& activation = read_activation(call);
  MatmulParams params{};
  params.a = x.data;
  params.b = weight.data;
  params.b_is_constant = weight.is_constant;
  params.bias = call.input("bias").data;
  params.y = call.output("y").data;
  params.dtype = x.dtype;
  params.m = x.shape.without_last().numel(), params.n = weight.shape[0], params.k = weight.shape[1];
  params.trans_b = true;
  params.tf32 = call.attribute<bool>("tf32");
  params.activation = activation.activation;
  params.gated = activation.gated;
  return params;
}

static Op matmul_op() {
  return {
      .name = "MatMul",
      .inputs = {{"a", floats()}, {"b", like("a")}, {"residual", like("a"), kOptional}},
      .outputs = {{"y", like("a")}},
      .attributes = {{"trans_a", false}, {"trans_b", false}, {"tf32", false}},
      .infer = infer_matmul,
      .cpu = kernel<matmul_params, matmul_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<matmul_params, matmul_cuda>),
  };
}

static Op linear_op() {
  return {
      .name = "Linear",
      .inputs = {{"x", floats()}, {"weight", like("x")}, {"bias", like("x"), kOptional}, row_count_input()},
      .outputs = {{"y", like("x")}},
      .attributes = {{"activation", std::string("none")}, {"tf32", false}},
      .infer = infer_linear,
      .cpu = kernel<linear_params, matmul_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<linear_params, matmul_cuda>),
  };
}

const Registered kOps{matmul_op, linear_op};

}  // namespace ortops
