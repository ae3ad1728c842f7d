// Puts the tensors where the kernels can read them, and chooses between decode and prefill.
#include "ops/attention/dispatch.cuh"
#include "ops/cached_attention/decode.cuh"
#include "ops/cached_attention/prefill.cuh"

namespace ortops {
namespace {

using namespace cuda;

void copy(void* to, const void* from, int64_t bytes, Context& context) {
  if (to != from && bytes)
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_of(context)), "copying a tensor");
}

// An input that starts off a 16-byte boundary, as a view may, is replaced by a copy.
template <typename T>
void align(T*& data, int64_t bytes, Context& context) {
  if (aligned_to_16(data) || !bytes) return;
  void* aligned = context.scratch(bytes);
  copy(aligned, data, bytes, context);
  data = static_cast<T*>(aligned);
}

}  // namespace

void cached_attention_cuda(const CachedAttentionParams& given, Context& context) {
  CachedAttentionParams p = given;
  require_value(aligned_to_16(p.y.data, p.k.data, p.v.data), "the outputs must start on 16-byte boundaries");
  copy(p.k.data, p.old_keys, p.cache_bytes(), context);
  copy(p.v.data, p.old_values, p.cache_bytes(), context);
  if (!p.queries) return;

  const int64_t element = float_bytes(p.dtype);
  align(p.q.data, p.batch * p.q.batch_stride * element, context);
  for (const void** weight : {&p.q_norm, &p.k_norm}) align(*weight, p.head_size * element, context);
  for (const float** table : {&p.cos, &p.sin}) {
    if (*table) align(*table, p.position_limit * p.head_size / 2 * sizeof(float), context);
  }
  dispatch_float(p.dtype, [&]<typename T>() {
    dispatch_head_size<64, 128, kMaxHeadSize>(p.head_size, [&]<int kDim>() {
      is_prefill(p) ? launch_prefill<T, kDim>(p, context) : launch_decode<T, kDim>(p, context);
    });
  });
}

}  // namespace ortops
