// Reads the forms in which q, k and v can come: apart or joined, with heads on their own axis or not, as a
// batch in either order or as packed sequences.
#pragma once

#include "ops/attention/attention.h"

namespace ortops {

struct AttentionLayout {
  int64_t batch, queries, keys, heads, kv_heads, head_size;
  Tokens q, k, v, y;  // without y's data
  Shape y_shape, lse_shape;
};

// Checks the shapes of q, k, v and the cumulative lengths.
AttentionLayout attention_layout(const Call& call);

}  // namespace ortops
