// AlibiBias: each head's slope times each key's position.
#pragma once

#include "core/op.h"

namespace ortops {

struct AlibiParams {
  const float* slopes;  // [heads]
  float* bias;          // [heads, keys]
  int64_t heads, keys;
};

void alibi_bias_cpu(const AlibiParams& params, Context& context);
void alibi_bias_cuda(const AlibiParams& params, Context& context);

}  // namespace ortops
