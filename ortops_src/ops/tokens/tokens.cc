#include "ops/tokens/tokens.h"

#include "ops/norm/eps.h"

namespace ortops {
namespace {

constexpr int64_t kMaxCount = 1 << 28;
constexpr const char* kTables[kMaxLookups] = {"table", "table2", "table3"};
constexpr const char* kIds[kMaxLookups] = {"ids", "ids2", "ids3"};

int32_t* integers_of(const Tensor& tensor) { return static_cast<int32_t*>(tensor.data); }

Shape with_cols(Shape rows, int64_t cols) {
  rows.push_back(cols);
  return rows;
}

OutputShapes infer_pack(const Call& call) {
  call.require_rank("mask", 2, "[batch, sequence]");
  const Shape& mask = call.input("mask").shape;
  call.require(std::max({mask[0], mask[1], mask.numel()}) <= kMaxCount, "mask has shape ", mask,
               ", expected at most ", kMaxCount, " tokens");
  return {mask, Shape{mask.numel()}, Shape{mask[0] + 1}, Shape{mask[0]}, Shape{1}};
}

PackParams pack_params(const Call& call) {
  const Tensor& mask = call.input("mask");
  return {mask.data,
          mask.dtype,
          static_cast<int>(mask.shape[0]),
          static_cast<int>(mask.shape[1]),
          integers_of(call.output("places")),
          integers_of(call.output("sources")),
          integers_of(call.output("cu_seqlens")),
          integers_of(call.output("key_lengths")),
          integers_of(call.output("row_count"))};
}

OutputShapes infer_take(const Call& call) {
  call.require_rank_at_least("x", 1);
  return {with_cols(call.input("indices").shape, call.input("x").shape.back())};
}

TakeParams take_params(const Call& call) {
  const Tensor &x = call.input("x"), &indices = call.input("indices");
  return {x.data,
          integers_of(indices),
          call.output("y").data,
          x.shape.without_last().numel(),
          indices.shape.numel(),
          x.shape.back() * float_bytes(x.dtype)};
}

// As positions [1, S] do over tokens [B, S].
bool repeats_over(const Shape& own, const Shape& tokens) {
  const auto first = std::find_if(own.begin(), own.end(), [](int64_t size) { return size != 1; });
  return own.size() <= tokens.size() && std::equal(first, own.end(), tokens.end() - (own.end() - first));
}

OutputShapes infer_embed(const Call& call) {
  call.require_rank("table", 2, "[ids, width]");
  const Shape& tokens = call.input("ids").shape;
  const int64_t cols = call.input("table").shape[1];
  call.require(cols <= kMaxCount, "table has ", cols, " columns, expected at most ", kMaxCount);
  for (int i = 1; i < kMaxLookups; ++i) {
    const Tensor &table = call.input(kTables[i]), &ids = call.input(kIds[i]);
    call.require(bool(table) == bool(ids), table ? kTables[i] : kIds[i], " needs ",
                 table ? kIds[i] : kTables[i]);
    if (!table) continue;
    call.require(table.shape.size() == 2 && table.shape[1] == cols, kTables[i], " has shape ", table.shape,
                 ", expected [ids, ", cols, "] (the width of table)");
    call.require(repeats_over(ids.shape, tokens), kIds[i], " has shape ", ids.shape,
                 ", expected that of ids, ", tokens, ", or its last axes");
  }
  for (const char* name : {"weight", "bias"}) call.require_shape(name, {cols}, "the width of table");
  check_eps(call);
  const Tensor& sources = call.input("sources");
  return {with_cols(sources ? sources.shape : tokens, cols)};
}

EmbedParams embed_params(const Call& call) {
  const Tensor& y = call.output("y");
  EmbedParams p{};
  for (int i = 0; i < kMaxLookups; ++i) {
    const Tensor &table = call.input(kTables[i]), &ids = call.input(kIds[i]);
    if (table)
      p.lookups[p.lookup_count++] = {table.data, table.shape[0], static_cast<const int64_t*>(ids.data),
                                     ids.shape.numel()};
  }
  p.weight = call.input("weight").data, p.bias = call.input("bias").data;
  p.sources = integers_of(call.input("sources"));
  p.y = y.data;
  p.rows = y.shape.without_last().numel(), p.cols = y.shape.back();
  p.dtype = y.dtype, p.weight_dtype = call.input("weight").dtype;
  p.eps = call.attribute<float>("eps");
  return p;
}

}  // namespace

static Op pack_tokens_op() {
  const Types int32 = one_of({DType::kInt32});
  return {
      .name = "PackTokens",
      .inputs = {{"mask", one_of({DType::kBool, DType::kInt32, DType::kInt64})}},
      .outputs = {{"places", int32},
                  {"sources", int32},
                  {"cu_seqlens", int32},
                  {"key_lengths", int32},
                  {"row_count", int32}},
      .attributes = {},
      .infer = infer_pack,
      .cpu = kernel<pack_params, pack_tokens_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<pack_params, pack_tokens_cuda>),
  };
}

static Op take_rows_op() {
  return {
      .name = "TakeRows",
      .inputs = {{"x", floats()}, {"indices", one_of({DType::kInt32})}},
      .outputs = {{"y", like("x")}},
      .attributes = {},
      .infer = infer_take,
      .cpu = kernel<take_params, take_rows_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<take_params, take_rows_cuda>),
  };
}

static Op embed_layer_norm_op() {
  const Types int64 = one_of({DType::kInt64});
  return {
      .name = "EmbedLayerNorm",
      .inputs = {{"table", floats()},
                 {"ids", int64},
                 {"weight", like("table", {DType::kFloat32})},
                 {"bias", like("weight"), kOptional},
                 {"table2", like("table"), kOptional},
                 {"ids2", int64, kOptional},
                 {"table3", like("table"), kOptional},
                 {"ids3", int64, kOptional},
                 {"sources", one_of({DType::kInt32}), kOptional}},
      .outputs = {{"y", like("table")}},
      .attributes = {{"eps", 0.0f, kRequired}},
      .infer = infer_embed,
      .cpu = kernel<embed_params, embed_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<embed_params, embed_cuda>),
  };
}

const Registered kOps{pack_tokens_op, take_rows_op, embed_layer_norm_op};

}  // namespace ortops
