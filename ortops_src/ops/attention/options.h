// The checks and attributes that Attention and CachedAttention share.
#pragma once

#include "ops/attention/attention.h"

namespace ortops {

inline void check_head_size(const Call& call, int64_t size) {
  call.require(size % 8 == 0 && size > 0 && size <= kMaxHeadSize, "the head size is ", size,
               ", expected a multiple of 8 up to ", kMaxHeadSize);
}

inline void check_scale_and_window(const Call& call) {
  const float scale = call.attribute<float>("scale"), softcap = call.attribute<float>("softcap");
  const int64_t window = call.attribute<int64_t>("window");
  call.require(!std::isinf(scale), "scale is ", scale, ", expected a finite number");
  call.require(std::isfinite(softcap) && softcap >= 0, "softcap is ", softcap,
               ", expected a positive number");
  call.require(window >= 0, "window is ", window, ", expected a positive number");
}

// After p.head_size and p.causal are set.
inline void read_scale_and_window(const Call& call, AttentionParams& p) {
  const float scale = call.attribute<float>("scale");
  p.scale = std::isnan(scale) ? 1 / std::sqrt(static_cast<double>(p.head_size)) : scale;
  p.softcap = call.attribute<float>("softcap");
  constexpr int kFar = 1 << 30;  // further than any key lies, and its sum with a position fits an int
  p.window = std::min<int64_t>(call.attribute<int64_t>("window"), kFar);
  p.lookahead = p.causal ? 0 : p.window ? p.window - 1 : kFar;
}

}  // namespace ortops
