// MoE, a mixture of experts: routing, each chosen expert's gated MLP, and the weighted sum.
#pragma once

#include "core/op.h"
#include "ops/activation/gate.h"
#include "ops/weight_only/quantized_weight.h"

namespace ortops {

constexpr int kMaxExperts = 1024, kMaxTopK = 32;

// One linear layer for each expert. Pointers to what does not apply are null.
struct Experts {
  const void* weight;  // [experts, rows, terms]
  const float* scale;  // [experts, rows], for a weight of 8 bits without groups
  const void* bias;    // [experts, rows]
  int rows, terms;
  QuantizedWeight in_groups;  // its codes are null, unless the node has a group_size
};

struct MoEParams {
  const void* x;            // [tokens, hidden] of dtype
  const void* logits;       // [tokens, experts] of logits_dtype
  const void* norm_weight;  // [hidden] of norm_dtype, or null
  const void* residual;     // as x, or null
  void* y;                  // as x
  Experts up, down;         // up has the gate's `inner` rows first
  int tokens, hidden, inner, experts, top_k;
  DType dtype, weight_dtype, logits_dtype, norm_dtype;
  bool normalize;  // the softmax is over the chosen logits alone
  float eps;
  Gate gate;

  // A pair is a token with one of its experts, and has the index token * top_k + its rank among those.
  ORTOPS_ANY_DEVICE int pairs() const { return tokens * top_k; }
};

// Orders logits as unsigned integers, with NaN on top. None has the key 0.
ORTOPS_ANY_DEVICE uint32_t key_of(float logit) {
  if (logit != logit) return ~0u;
  const uint32_t bits = __builtin_bit_cast(uint32_t, logit == 0 ? 0.0f : logit);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

void moe_cpu(const MoEParams& params, Context& context);
void moe_cuda(const MoEParams& params, Context& context);

}  // namespace ortops
