#include "ops/eagle/eagle.h"

namespace ortops {
namespace {

constexpr int64_t kMaxSize = 1 << 30;  // tokens, rows and a batch's path entries are indexed with int

OutputShapes infer_eagle_draft(const Call& call) {
  call.require_rank("logits", 2, "[rows, vocabulary]");
  call.require_rank("paths", 3, "[batch, nodes, depth]");
  const Shape &logits = call.input("logits").shape, &paths = call.input("paths").shape;
  call.require(std::max(logits[0], logits[1]) <= kMaxSize, "logits has shape ", logits,
               ", expected sizes of at most ", kMaxSize);
  call.require(paths[1] >= 1 && paths[1] <= kMaxTreeNodes && paths.numel() <= kMaxSize, "paths has shape ",
               paths, ", expected 1 to ", kMaxTreeNodes, " nodes, and at most ", kMaxSize, " entries");
  const int64_t layer = call.attribute<int64_t>("layer");
  call.require(layer >= 0 && layer < paths[2], "layer is ", layer, ", expected a column of paths ", paths);

  const Shape ids{paths[0], paths[1] - 1}, lens{paths[0]};
  call.require_shape("draft_ids", ids, "a slot for each node of paths but the root");
  call.require_shape("draft_lens", lens, "the batch of paths");
  if (!call.attribute<bool>("top_k_sampling")) {
    call.require(bool(call.input("rand_sample")),
                 "rand_sample is missing, and top_k_sampling=False needs it");
    call.require_shape("rand_sample", {logits[0]}, "the rows of logits");
  }
  return {ids, lens};
}

EagleParams eagle_params(const Call& call) {
  const Tensor &logits = call.input("logits"), &paths = call.input("paths");
  const bool draws = !call.attribute<bool>("top_k_sampling");
  return {
      .logits = logits.data,
      .paths = static_cast<const int32_t*>(paths.data),
      .draft_ids = static_cast<const int32_t*>(call.input("draft_ids").data),
      .draft_lens = static_cast<const int32_t*>(call.input("draft_lens").data),
      .rand_sample = draws ? call.input("rand_sample").floats() : nullptr,
      .new_ids = static_cast<int32_t*>(call.output("new_draft_ids").data),
      .new_lens = static_cast<int32_t*>(call.output("new_draft_lens").data),
      .rows = static_cast<int>(logits.shape[0]),
      .vocabulary = static_cast<int>(logits.shape[1]),
      .batch = static_cast<int>(paths.shape[0]),
      .nodes = static_cast<int>(paths.shape[1]),
      .depth = static_cast<int>(paths.shape[2]),
      .layer = static_cast<int>(call.attribute<int64_t>("layer")),
      .dtype = logits.dtype,
  };
}

}  // namespace

static Op eagle_draft_op() {
  const Types int32 = one_of({DType::kInt32});
  return {
      .name = "EagleDraft",
      .inputs = {{"logits", floats()},
                 {"paths", int32},
                 {"draft_ids", int32},
                 {"draft_lens", int32},
                 {"rand_sample", one_of({DType::kFloat32}), kOptional}},
      .outputs = {{"new_draft_ids", int32}, {"new_draft_lens", int32}},
      .attributes = {{"layer", int64_t{0}, kRequired}, {"top_k_sampling", true}},
      .infer = infer_eagle_draft,
      .cpu = kernel<eagle_params, eagle_draft_cpu>,
      .cuda = ORTOPS_IF_CUDA(kernel<eagle_params, eagle_draft_cuda>),
  };
}

const Registered kOps{eagle_draft_op};

}  // namespace ortops
