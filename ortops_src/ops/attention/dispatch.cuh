// What the forward and the backward pass share in choosing a kernel.
#pragma once

#include "core/cuda/launch.cuh"
#include "ops/attention/rules.h"

namespace ortops::cuda {

// Calls body.template operator()<kDim>() with the first of the sizes that holds a head.
template <int kDim, int... kWider, typename Body>
void dispatch_head_size(int head_size, Body body) {
  if constexpr (sizeof...(kWider) > 0) {
    if (head_size > kDim) return dispatch_head_size<kWider...>(head_size, body);
  }
  body.template operator()<kDim>();
}

// Two fragments a warp halve the reads of shared memory. Their blocks are twice as tall, so they need enough
// work to fill the GPU.
inline bool suits_tall_tiles(const AttentionParams& p) {
  const int64_t blocks = stored_batch(p) * p.heads * ceil_div(p.queries, 128);
  const int queries = p.query_starts.data ? p.queries / std::max(p.batch, 1) : p.queries;
  return queries > 64 && blocks >= device_attribute(cudaDevAttrMultiProcessorCount);
}

// The kernels move 16 bytes at a time. A tensor that starts elsewhere, as a view may, is replaced by a copy.
class AlignedCopies {
 public:
  AlignedCopies(const AttentionParams& p, Context& context) : p_(p), context_(context) {}

  // For an output: memory to copy back from.
  Tokens room_for(const Tokens& tokens, int length, int heads) const {
    if (aligned_to_16(tokens.data) || !length || !heads) return tokens;
    return {context_.scratch(bytes(tokens, length, heads)), tokens.batch_stride, tokens.token_stride};
  }

  Tokens of(const Tokens& tokens, int length, int heads) const {
    const Tokens aligned = room_for(tokens, length, heads);
    copy(aligned, tokens, length, heads);
    return aligned;
  }

  void copy(const Tokens& to, const Tokens& from, int length, int heads) const {
    if (to.data == from.data) return;
    check(cudaMemcpyAsync(to.data, from.data, bytes(from, length, heads), cudaMemcpyDeviceToDevice,
                          stream_of(context_)),
          "copying an unaligned tensor");
  }

 private:
  size_t bytes(const Tokens& tokens, int length, int heads) const {
    return offset_in(tokens, p_, p_.batch - 1, length - 1, heads) * float_bytes(p_.dtype);
  }

  const AttentionParams& p_;
  Context& context_;
};

}  // namespace ortops::cuda
