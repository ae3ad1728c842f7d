// Chooses the kernel and its tiles.
#include "ops/attention/sm80.cuh"

namespace ortops {
namespace {

using namespace cuda;

// Two fragments a warp halve the reads of shared memory. Their blocks are twice as tall, so they need enough
// work to fill the GPU.
bool suits_tall_tiles(const AttentionParams& p) {
  const bool packed = p.query_starts.data;
  const int64_t blocks = (packed ? 1 : int64_t{p.batch}) * p.heads * ceil_div(p.queries, 128);
  const int queries = packed ? p.queries / std::max(p.batch, 1) : p.queries;
  return queries > 64 && blocks >= device_attribute(cudaDevAttrMultiProcessorCount);
}

// Chosen by timing on an H100, among tilings that fit every GPU's shared memory.
template <typename T, int kDim>
void choose_tiles(const AttentionParams& p, Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (kDim <= 64) {
      if (suits_tall_tiles(p)) return launch_sm80<Tiling<T, kDim, 4, 2, 32, 2, 1>, false>(p, context);
    }
    launch_sm80<Tiling<T, kDim, kDim <= 128 ? 4 : 2, 1, 32, 1, 1>, false>(p, context);
  } else {
    constexpr int kStages = kDim <= 64 ? 2 : 1;  // a narrow product is too short to hide a copy
    if constexpr (kDim <= 128) {
      if (has_plain_scores(p) && suits_tall_tiles(p))
        return launch_sm80<Tiling<T, kDim, 4, 2, 64, kDim <= 64 ? 3 : 2, kStages>, true>(p, context);
    }
    launch_sm80<Tiling<T, kDim, 4, 1, kDim <= 192 ? 64 : 32, kDim <= 128 ? 3 : 2, kStages>, false>(p,
                                                                                                   context);
  }
}

template <typename T, int kDim, int... kWider>
void choose_dim(const AttentionParams& p, Context& context) {
  if constexpr (sizeof...(kWider) > 0) {
    if (p.head_size > kDim) return choose_dim<T, kWider...>(p, context);
  }
  choose_tiles<T, kDim>(p, context);
}

// The kernels move 16 bytes at a time. A tensor that starts elsewhere, as a view may, is replaced by a copy.
class AlignedCopies {
 public:
  AlignedCopies(const AttentionParams& p, Context& context) : p_(p), context_(context) {}

  Tokens of(const Tokens& tokens, int length, int heads) const {
    if (aligned_to_16(tokens.data) || !length) return tokens;
    Tokens aligned = tokens;
    aligned.data = context_.scratch(bytes(tokens, length, heads));
    copy(aligned, tokens, length, heads);
    return aligned;
  }

  void copy(const Tokens& to, const Tokens& from, int length, int heads) const {
    check(cudaMemcpyAsync(to.data, from.data, bytes(from, length, heads), cudaMemcpyDeviceToDevice,
                          stream_of(context_)),
          "copying an unaligned tensor");
  }

 private:
  size_t bytes(const Tokens& tokens, int length, int heads) const {
    return offset_in(tokens, p_, p_.batch - 1, length - 1, heads) * (p_.dtype == DType::kFloat32 ? 4 : 2);
  }

  const AttentionParams& p_;
  Context& context_;
};

}  // namespace

void attention_cuda(const AttentionParams& given, Context& context) {
  const AlignedCopies copies(given, context);
  AttentionParams p = given;
  p.q = copies.of(p.q, p.queries, p.heads), p.y = copies.of(p.y, p.queries, p.heads);
  p.k = copies.of(p.k, p.keys, p.kv_heads), p.v = copies.of(p.v, p.keys, p.kv_heads);
  dispatch_float(p.dtype,
                 [&]<typename T>() { choose_dim<T, 32, 64, 96, 128, 192, kMaxHeadSize>(p, context); });
  if (p.y.data != given.y.data) copies.copy(given.y, p.y, p.queries, p.heads);
}

}  // namespace ortops
