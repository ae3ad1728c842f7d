// The steps of speculative decoding around EagleDraft. docs/ops/speculative.md defines them.
#pragma once

#include "ops/cached_attention/cached_attention.h"

namespace ortops {

constexpr int kMaxWidth = 32;        // of a dynamic tree's layer
constexpr int kMaxLength = 1 << 30;  // leaves room for a tree's positions

struct Trees {
  const int32_t* paths;  // [batch, nodes, depth]
  int batch, nodes, depth;
};

struct Drafts {
  const int32_t* ids;        // [batch, nodes - 1]
  const int32_t* token_map;  // [map_size], or null
  int64_t map_size;          // -1 without a map
};

struct PrepareParams : Trees {
  Drafts drafts;
  const int32_t* lengths;  // [batch]
  const float* scores;     // [batch, nodes - 1], if is_dynamic
  bool is_dynamic;
  int layer, width;
  int32_t *input_ids, *positions, *hidden_rows, *logit_rows;  // [batch, width]
  int32_t* cache_lengths;                                     // [batch]
  bool* ancestors;                                            // [batch, width, layer * width]
};

struct ExpandParams : Trees {
  const void* logits;  // [batch * rows_each, vocabulary] of dtype
  DType dtype;
  int rows_each, vocabulary;
  const int32_t* draft_ids;  // [batch, nodes - 1]
  const float* scores;       // as draft_ids
  int layer, width;
  int32_t *new_paths, *new_ids;
  float* new_scores;
};

struct FlattenParams : Trees {
  Drafts drafts;
  const int32_t *roots, *lengths;  // [batch]
  const float* uniform;            // [batch, depth], or null
  int64_t max_length;
  int32_t *input_ids, *positions;  // [batch, nodes]
  bool* ancestors;                 // [batch, nodes, nodes]
  float* node_uniform;             // [batch, nodes], or null
};

struct AcceptParams : Trees {
  const int32_t *input_ids, *target_ids;             // [batch, nodes]
  const int32_t* lengths;                            // [batch]
  int32_t *tokens, *path, *positions, *hidden_rows;  // [batch, depth]
  int32_t *logit_rows, *new_lengths;                 // [batch]
};

// A cache that is not paged has one block for each request.
struct MoveParams {
  const void* old_cache;       // may be the cache itself
  void* cache;                 // [layers, blocks, block_size, slot_bytes]
  const int32_t* block_table;  // [batch, width], or null
  const int32_t* lengths;      // [batch]
  const int32_t* path;         // [batch, depth]
  int64_t layers, blocks, block_size, slot_bytes, batch, width, depth;

  int64_t layer_bytes() const { return blocks * block_size * slot_bytes; }
};

void eagle_prepare_cpu(const PrepareParams& params, Context& context);
void eagle_prepare_cuda(const PrepareParams& params, Context& context);
void eagle_expand_cpu(const ExpandParams& params, Context& context);
void eagle_expand_cuda(const ExpandParams& params, Context& context);
void eagle_flatten_cpu(const FlattenParams& params, Context& context);
void eagle_flatten_cuda(const FlattenParams& params, Context& context);
void eagle_accept_cpu(const AcceptParams& params, Context& context);
void eagle_accept_cuda(const AcceptParams& params, Context& context);
void eagle_move_cpu(const MoveParams& params, Context& context);
void eagle_move_cuda(const MoveParams& params, Context& context);

}  // namespace ortops
