// AdaptiveNorm: a gated residual, a norm, and a modulation, for LayerScale and a DiT's adaLN.
#pragma once

#include "core/math.h"
#include "ops/norm/norm.h"

namespace ortops {

// A vector of x's dtype for each batch entry, or one for all.
struct Modulation {
  const void* data;  // or null
  int stride;        // between the entries' vectors: cols, or 0

  template <typename T>
  ORTOPS_ANY_DEVICE const T* of(int64_t entry) const {
    return static_cast<const T*>(data) + entry * stride;
  }
};

// Here the weight may be null too.
struct AdaptiveNormParams : NormParams {
  Modulation gate, scale, shift;
  int64_t rows_per_entry;
  float scale_offset;
};

void adaptive_norm_cpu(const AdaptiveNormParams& params, Context& context);
void adaptive_norm_cuda(const AdaptiveNormParams& params, Context& context);

}  // namespace ortops
