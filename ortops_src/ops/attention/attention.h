// Attention: softmax(scores) x values, for every layout of q, k and v (MHA, GQA, MQA) and every option of the
// scores.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

constexpr int kMaxHeadSize = 256;

// Where [batch, token, head, column] lies, in elements. A token's heads are adjacent.
struct Tokens {
  void* data;
  int64_t batch_stride, token_stride;
};

// A tensor that broadcasts to [batch, head, query, key], and is read as it is.
struct Broadcast {
  const void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;  // 0 for an axis of size 1
  int queries, keys;                                            // its own sizes

  ORTOPS_ANY_DEVICE int64_t offset(int batch, int head, int query) const {
    return batch * batch_stride + head * head_stride + query * query_stride;
  }
};

// A vector of int32 or int64.
struct Integers {
  const void* data;
  bool wide;

  ORTOPS_ANY_DEVICE int64_t operator[](int i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// Where the sequences' slots lie in a paged KV cache [blocks, block size, ...].
struct Paging {
  const int32_t* table;  // [batch, width]; null where a sequence's slots are adjacent
  int width, blocks;
  int shift;  // log2 of the block size

  // Among the slots of all blocks, or -1 for a block outside the cache.
  ORTOPS_ANY_DEVICE int place_in(int block, int slot) const {
    return block >= 0 && block < blocks ? block << shift | (slot & ((1 << shift) - 1)) : -1;
  }
  ORTOPS_ANY_DEVICE const int32_t* entry_of(int sequence, int slot) const {
    return table + int64_t{sequence} * width + (slot >> shift);
  }
  ORTOPS_ANY_DEVICE int place_of(int sequence, int slot) const {
    return place_in(*entry_of(sequence, slot), slot);
  }
};

struct Sequence;

// Pointers to what does not apply are null.
struct AttentionParams {
  Tokens q, k, v, y;
  float* lse;  // [batch, heads, queries], or [heads, queries] for packed sequences
  int batch, heads, kv_heads, head_size;
  int queries, keys;  // of each sequence, or of all together if they are packed
  DType dtype;

  Integers query_starts, key_starts;  // [batch + 1], for packed sequences
  int most_queries, most_keys;        // that the mask and the bias cover

  // For a KV cache, on CUDA: packed sequences [batch] that need not cover the tokens. The rest of y stays as
  // it is. With a block table, a block holds whole tiles of keys.
  const Sequence* listed;
  Paging paging;

  // Which keys a query sees.
  bool causal, has_row_offset;
  int window;     // 0 for none
  int lookahead;  // how far past its own position, by `causal` and `window`
  int row_offset;
  Integers key_lengths;  // [batch]
  Broadcast mask;

  // Their scores.
  float scale, softcap;  // softcap is 0 for none
  Broadcast bias;
  DType bias_dtype;
  float bias_scale;
  const float* alibi_slopes;  // [heads]

  const int64_t* seed;      // null without dropout
  uint32_t drop_threshold;  // a weight is dropped if its 16 random bits are below this
  float keep_scale;         // 1 / (1 - p)
  uint32_t batch_offset, head_offset;

  const float* sinks;  // [heads]: one more score in each softmax, which has no value
};

ORTOPS_ANY_DEVICE float sink_of(const AttentionParams& p, int head) {
  return p.sinks ? p.sinks[head] : -INFINITY;
}

// y and lse are inputs here. With P for the weights and dP = dy.v, a score's gradient is
// P * (dP - sum(dy * y) + dlse).
struct AttentionGradParams : AttentionParams {
  Tokens dy, dq, dk, dv;  // laid out as y, q, k and v
  const float* dlse;      // as lse, or null
  float* dbias;           // laid out as bias, or null
  int64_t bias_elements;
};

void attention_grad_cpu(const AttentionGradParams& params, Context& context);
void attention_grad_cuda(const AttentionGradParams& params, Context& context);
void attention_cpu(const AttentionParams& params, Context& context);
void attention_cuda(const AttentionParams& params, Context& context);

}  // namespace ortops
