// EmbeddingGrad: the gradient of a table of embeddings, as a sum in a fixed order for each of its rows.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

struct EmbeddingGradParams {
  const void* dy;        // [tokens, cols]
  const int64_t* ids;    // [tokens]
  const void* residual;  // as dtable, or null
  void* dtable;          // [rows, cols]
  int tokens, rows, cols;
  DType dtype;
  int64_t padding_index;

  // Negative ids count from the end, as in Gather.
  ORTOPS_ANY_DEVICE bool is_inside(int64_t id) const { return id >= -rows && id < rows; }

  // `rows` for a token that adds to none.
  ORTOPS_ANY_DEVICE int row_of(int token) const {
    const int64_t id = ids[token], row = id < 0 ? id + rows : id;
    return is_inside(id) && row != padding_index ? row : rows;
  }
};

void embedding_grad_cpu(const EmbeddingGradParams& params, Context& context);
void embedding_grad_cuda(const EmbeddingGradParams& params, Context& context);

}  // namespace ortops
