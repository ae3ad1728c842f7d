// The 8-bit KV cache, for both devices. A slot's head is a row of codes and one scale. Values are fp8. Keys
// are int8: a score multiplies the error of a large channel by the query, and fp8 leaves too large an error
// there.
#pragma once

#include "ops/cached_attention/cached_attention.h"

namespace ortops {

constexpr float kLargestKeyCode = 127;

// From a head's largest magnitude, and yet to be rounded to the dtype. The divisors lie just past the largest
// codes, so that no code times its rounded scale overflows. The addend makes up for a subnormal's rounding.
ORTOPS_ANY_DEVICE float scale_for(float largest, bool is_value) {
  return largest / (is_value ? 450.0f : 127.5f) + 0x1p-24f;
}

// Where a head's two scales lie: that of its key, and then that of its value.
ORTOPS_ANY_DEVICE int64_t scales_at(const CachedAttentionParams& p, int place, int kv_head) {
  return 2 * (int64_t{place} * p.kv_heads + kv_head);
}

// Of a head of q or k, among those of key_offset and key_scale. `index` counts the heads of q, and then of k.
ORTOPS_ANY_DEVICE int first_channel(const CachedAttentionParams& p, unsigned index) {
  return (index < unsigned(p.heads) ? index * p.kv_heads / p.heads : index - p.heads) * p.head_size;
}

// A key's channel as the cache has it, or a query's to match.
ORTOPS_ANY_DEVICE float smoothed(float x, float offset, float scale, bool is_query) {
  return is_query ? x * scale : (x - offset) / scale;
}

}  // namespace ortops
