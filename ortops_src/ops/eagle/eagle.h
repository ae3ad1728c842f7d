// EagleDraft: appends each tree node's best next tokens to its request's drafts.
#pragma once

#include "core/op.h"

namespace ortops {

// The CUDA kernel keeps two ints for each node in shared memory.
constexpr int kMaxTreeNodes = 4096;

struct EagleParams {
  const void* logits;         // [rows, vocabulary] of dtype
  const int32_t* paths;       // [batch, nodes, depth]
  const int32_t* draft_ids;   // [batch, nodes - 1]
  const int32_t* draft_lens;  // [batch]
  const float* rand_sample;   // [rows]; null unless tokens are drawn
  int32_t* new_ids;           // as draft_ids
  int32_t* new_lens;          // as draft_lens
  int rows, vocabulary, batch, nodes, depth, layer;
  DType dtype;
};

void eagle_draft_cpu(const EagleParams& params, Context& context);
void eagle_draft_cuda(const EagleParams& params, Context& context);

}  // namespace ortops
