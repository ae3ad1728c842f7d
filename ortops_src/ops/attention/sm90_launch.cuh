// What the launches of Hopper's forward and backward kernels share.
#pragma once

#include <algorithm>

#include "core/cuda/sm90_tensor_map.h"
#include "ops/attention/schedule.cuh"

namespace ortops::cuda::sm90 {

// [batch, head, token, column], in boxes of `rows` tokens.
inline TensorMap token_map(const AttentionParams& p, const Tokens& tokens, int length, int heads, int rows) {
  return tensor_map(
      tokens.data, p.head_size,
      {{length, tokens.token_stride, rows}, {heads, p.head_size}, {stored_batch(p), tokens.batch_stride}});
}

// One for each multiprocessor that has work.
inline int64_t persistent_blocks(const Schedule& schedule) {
  if (schedule.blocks() > INT_MAX)
    throw RuntimeError(concat("the input has ", schedule.blocks(), " tiles, more than the kernel counts"));
  return std::min<int64_t>(schedule.blocks(), device_attribute(cudaDevAttrMultiProcessorCount));
}

}  // namespace ortops::cuda::sm90
