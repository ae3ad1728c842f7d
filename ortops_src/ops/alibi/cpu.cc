#include "ops/alibi/alibi.h"

namespace ortops {

void alibi_bias_cpu(const AlibiParams& p, Context& context) {
  context.parallel_for(p.heads, p.keys, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) {
      for (int64_t key = 0; key < p.keys; ++key) p.bias[head * p.keys + key] = p.slopes[head] * key;
    }
  });
}

}  // namespace ortops
