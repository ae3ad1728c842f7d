#include "ops/speculative/speculative.h"

namespace ortops {
namespace {

constexpr int64_t kMaxBatch = 1 << 16;

template <typename T = int32_t>
const T* read(const Call& call, const char* input) {
  return static_cast<const T*>(call.input(input).data);
}

template <typename T = int32_t>
T* written(const Call& call, const char* output) {
  return static_cast<T*>(call.output(output).data);
}

int integer(const Call& call, const char* attribute) { return call.attribute<int64_t>(attribute); }

Trees trees_of(const Call& call) {
  call.require_rank("paths", 3, "[batch, nodes, depth]");
  const Shape& paths = call.input("paths").shape;
  call.require(
      paths[0] <= kMaxBatch && std::min(paths[1], paths[2]) >= 1 && std::max(paths[1], paths[2]) <= kMaxTree,
      "paths has shape ", paths, ", expected a batch of at most ", kMaxBatch, ", and 1 to ", kMaxTree,
      " nodes and columns");
  return {read(call, "paths"), int(paths[0]), int(paths[1]), int(paths[2])};
}

Drafts drafts_of(const Call& call) {
  const Tensor& map = call.input("token_map");
  return {read(call, "draft_ids"), read(call, "token_map"), map ? map.shape[0] : -1};
}

void require_each_draft(const Call& call, const Trees& trees, const char* input) {
  call.require_shape(input, {trees.batch, trees.nodes - 1}, "a slot for each node of paths but the root");
}

void require_each_request(const Call& call, const Trees& trees, const char* input) {
  call.require_shape(input, {trees.batch}, "the batch of paths");
}

OutputShapes infer_prepare(const Call& call) {
  const Trees trees = trees_of(call);
  for (const char* input : {"draft_ids", "scores"}) require_each_draft(call, trees, input);
  require_each_request(call, trees, "lengths");
  call.require_rank("token_map", 1, "[draft vocabulary]");
  const int64_t layer = call.attribute<int64_t>("layer"), width = call.attribute<int64_t>("width");
  call.require(layer >= 1 && layer < trees.depth, "layer is ", layer, ", expected a column of paths ",
               call.input("paths").shape, " after the first");
  call.require(width >= 1 && width <= kMaxTree / layer, "width is ", width, ", expected 1 to ",
               kMaxTree / layer, " at layer ", layer, " (an ancestor mask has ", kMaxTree, " columns)");
  const Shape tokens{trees.batch, width};
  return {tokens,
          tokens,
          Shape{trees.batch},
          Shape{trees.batch, width, layer * width},
          tokens,
          Shape{tokens.numel()}};
}

PrepareParams prepare_params(const Call& call) {
  return {trees_of(call),
          drafts_of(call),
          read(call, "lengths"),
          read<float>(call, "scores"),
          bool(call.input("scores")),
          integer(call, "layer"),
          integer(call, "width"),
          written(call, "input_ids"),
          written(call, "positions"),
          written(call, "hidden_rows"),
          written(call, "logit_rows"),
          written(call, "cache_lengths"),
          written<bool>(call, "ancestors")};
}

OutputShapes infer_expand(const Call& call) {
  const Trees trees = trees_of(call);
  for (const char* input : {"draft_ids", "scores"}) require_each_draft(call, trees, input);
  const int64_t layer = call.attribute<int64_t>("layer"), width = call.attribute<int64_t>("width");
  call.require(layer >= 0 && layer < trees.depth - 1, "layer is ", layer, ", expected a column of paths ",
               call.input("paths").shape, " before the last");
  call.require_rank("logits", 2, "[rows, vocabulary]");
  call.require_indexable_rows("logits");
  const int64_t vocabulary = call.input("logits").shape[1];
  call.require(width >= 1 && width <= std::min<int64_t>(kMaxWidth, vocabulary), "width is ", width,
               ", expected 1 to ", kMaxWidth, ", and at most the vocabulary's ", vocabulary);
  call.require_shape("logits", {trees.batch * (layer ? width : 1), vocabulary},
                     layer ? "width rows for each request" : "a row for each request at layer 0");
  return {call.input("paths").shape, call.input("draft_ids").shape, call.input("draft_ids").shape};
}

ExpandParams expand_params(const Call& call) {
  const Tensor& logits = call.input("logits");
  return {trees_of(call),
          logits.data,
          logits.dtype,
          integer(call, "layer") ? integer(call, "width") : 1,
          int(logits.shape[1]),
          read(call, "draft_ids"),
          read<float>(call, "scores"),
          integer(call, "layer"),
          integer(call, "width"),
          written(call, "new_paths"),
          written(call, "new_draft_ids"),
          written<float>(call, "new_scores")};
}

OutputShapes infer_flatten(const Call& call) {
  const Trees trees = trees_of(call);
  require_each_draft(call, trees, "draft_ids");
  for (const char* input : {"roots", "lengths"}) require_each_request(call, trees, input);
  call.require_shape("uniform", {trees.batch, trees.depth}, "a number for each column of a request's paths");
  call.require_rank("token_map", 1, "[draft vocabulary]");
  const int64_t max_length = call.attribute<int64_t>("max_length");
  call.require(max_length >= 0, "max_length is ", max_length, ", expected a positive number, or 0 for none");
  const Shape tokens{trees.batch, trees.nodes};
  return {tokens, tokens, Shape{trees.batch, trees.nodes, trees.nodes},
          shape_if(bool(call.input("uniform")), {tokens.numel()})};
}

FlattenParams flatten_params(const Call& call) {
  return {trees_of(call),
          drafts_of(call),
          read(call, "roots"),
          read(call, "lengths"),
          read<float>(call, "uniform"),
          call.attribute<int64_t>("max_length"),
          written(call, "input_ids"),
          written(call, "positions"),
          written<bool>(call, "ancestors"),
          call.output("node_uniform").floats()};
}

OutputShapes infer_accept(const Call& call) {
  const Trees trees = trees_of(call);
  for (const char* input : {"input_ids", "target_ids"})
    call.require_shape(input, {trees.batch, trees.nodes}, "a token for each node of paths");
  require_each_request(call, trees, "lengths");
  const Shape path{trees.batch, trees.depth}, each{trees.batch};
  return {path, path, path, path, each, each};
}

AcceptParams accept_params(const Call& call) {
  return {trees_of(call),
          read(call, "input_ids"),
          read(call, "target_ids"),
          read(call, "lengths"),
          written(call, "tokens"),
          written(call, "nodes"),
          written(call, "positions"),
          written(call, "hidden_rows"),
          written(call, "logit_rows"),
          written(call, "new_lengths")};
}

OutputShapes infer_move(const Call& call) {
  call.require_rank_at_least("cache", 4);
  const Shape& cache = call.input("cache").shape;
  const bool is_paged(call.input("block_table"));
  call.require_rank("block_table", 2, "[batch, blocks of a request]");
  const int64_t batch = is_paged ? call.input("block_table").shape[0] : cache.without_last(3).back();
  const char* reason =
      is_paged ? "the batch of block_table" : "the batch of cache [..., batch, slots, kv heads, head size]";
  call.require_shape("lengths", {batch}, reason);
  call.require_rank("nodes", 2, "[batch, depth]");
  call.require_shape("nodes", {batch, call.input("nodes").shape[1]}, reason);
  return {cache};
}

MoveParams move_params(const Call& call) {
  const Tensor &cache = call.input("cache"), &nodes = call.input("nodes"), &table = call.input("block_table");
  const auto size = cache.shape.rbegin();
  return {.old_cache = cache.data,
          .cache = call.output("new_cache").data,
          .block_table = read(call, "block_table"),
          .lengths = read(call, "lengths"),
          .path = read(call, "nodes"),
          .layers = cache.shape.without_last(4).numel(),
          .blocks = size[3],
          .block_size = size[2],
          .slot_bytes = size[1] * size[0] * float_bytes(cache.dtype),
          .batch = nodes.shape[0],
          .width = table ? table.shape[1] : 1,
          .depth = nodes.shape[1]};
}

Types int32() { return one_of({DType::kInt32}); }
Types fp32() { return one_of({DType::kFloat32}); }

}  // namespace

static Op eagle_prepare_op() {
  return {
      .name = "EaglePrepare",
      .inputs = {{"paths", int32()},
                 {"draft_ids", int32()},
                 {"lengths", int32()},
                 {"scores", fp32(), kOptional},
                 {"token_map", int32(), kOptional}},
      .outputs = {{"input_ids", int32()},
                  {"positions", int32()},
                  {"cache_lengths", int32()},
                  {"ancestors", one_of({DType::kBool})},
                  {"hidden_rows", int32()},
                  {"logit_rows", int32()}},
      .attributes = {{"layer", int64_t{0}, kRequired}, {"width", int64_t{0}, kRequired}},
      .infer = infer_prepare,
      .cpu = kernel<prepare_params, eagle_prepare_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<prepare_params, eagle_prepare_cuda>),
  };
}

static Op eagle_expand_op() {
  return {
      .name = "EagleExpand",
      .inputs = {{"logits", floats()}, {"paths", int32()}, {"draft_ids", int32()}, {"scores", fp32()}},
      .outputs = {{"new_paths", int32()}, {"new_draft_ids", int32()}, {"new_scores", fp32()}},
      .attributes = {{"layer", int64_t{0}, kRequired}, {"width", int64_t{0}, kRequired}},
      .infer = infer_expand,
      .cpu = kernel<expand_params, eagle_expand_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<expand_params, eagle_expand_cuda>),
  };
}

static Op eagle_flatten_op() {
  return {
      .name = "EagleFlatten",
      .inputs = {{"paths", int32()},
                 {"draft_ids", int32()},
                 {"roots", int32()},
                 {"lengths", int32()},
                 {"uniform", fp32(), kOptional},
                 {"token_map", int32(), kOptional}},
      .outputs = {{"input_ids", int32()},
                  {"positions", int32()},
                  {"ancestors", one_of({DType::kBool})},
                  {"node_uniform", fp32(), kOptional}},
      .attributes = {{"max_length", int64_t{0}}},
      .infer = infer_flatten,
      .cpu = kernel<flatten_params, eagle_flatten_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<flatten_params, eagle_flatten_cuda>),
  };
}

static Op eagle_accept_op() {
  return {
      .name = "EagleAccept",
      .inputs = {{"paths", int32()}, {"input_ids", int32()}, {"target_ids", int32()}, {"lengths", int32()}},
      .outputs = {{"tokens", int32()},
                  {"nodes", int32()},
                  {"positions", int32()},
                  {"hidden_rows", int32()},
                  {"logit_rows", int32()},
                  {"new_lengths", int32()}},
      .attributes = {},
      .infer = infer_accept,
      .cpu = kernel<accept_params, eagle_accept_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<accept_params, eagle_accept_cuda>),
  };
}

static Op eagle_move_op() {
  return {
      .name = "EagleMove",
      .inputs = {{"cache", floats()},
                 {"lengths", int32()},
                 {"nodes", int32()},
                 {"block_table", int32(), kOptional}},
      .outputs = {{"new_cache", like("cache")}},
      .attributes = {},
      .infer = infer_move,
      .cpu = kernel<move_params, eagle_move_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<move_params, eagle_move_cuda>),
  };
}

const Registered kOps{eagle_prepare_op, eagle_expand_op, eagle_flatten_op, eagle_accept_op, eagle_move_op};

}  // namespace ortops
