// Splits a call between cuBLASLt and the activation kernel.
#include <algorithm>

#include "core/cuda/launch.cuh"
#include "ops/matmul/activation.cuh"
#include "ops/matmul/cublaslt.h"

namespace ortops {
namespace {

using namespace cuda;

// cuBLASLt takes one strided axis. It gets the longest, and the others are a loop of launches.
template <typename T>
void multiply(MatmulParams p, Context& context) {
  BatchAxis strided;
  if (!p.batches.empty()) {
    const auto longest = std::ranges::max_element(p.batches, {}, &BatchAxis::size);
    strided = *longest;
    p.batches.erase(longest);
  }
  MatmulParams part = p;
  for_each_batch(p.batches, [&](int64_t a_offset, int64_t b_offset, int64_t y_offset) {
    part.a = static_cast<const T*>(p.a) + a_offset;
    part.b = static_cast<const T*>(p.b) + b_offset;
    part.y = static_cast<T*>(p.y) + y_offset;
    cublaslt_matmul(part, strided, context);
  });
}

template <typename T>
void launch_activation(const ActivationParams<T>& p, cudaStream_t stream) {
  const bool packed = p.cols % kFullPack<T> == 0 && aligned_to_16(p.product, p.bias, p.y);
  const int64_t threads = p.rows * p.cols / (packed ? kFullPack<T> : 1);
  launch(packed ? activation_kernel<T, kFullPack<T>> : activation_kernel<T, 1>,
         ceil_div(threads, kActivationThreads), kActivationThreads, stream, p);
}

bool cublaslt_does_all(const MatmulParams& p) {
  if (p.gated || p.k == 0) return false;
  // Its GELU uses the hardware's tanh, which is too coarse for fp32.
  if (p.activation == Activation::kGeluTanh) return p.dtype != DType::kFloat32;
  return p.activation == Activation::kNone || p.activation == Activation::kRelu;
}

}  // namespace

void matmul_cuda(const MatmulParams& p, Context& context) {
  dispatch_float(p.dtype, [&]<typename T>() {
    if (cublaslt_does_all(p)) return multiply<T>(p, context);

    MatmulParams product = p;
    product.activation = Activation::kNone;
    const size_t bytes = p.y_rows() * p.n * sizeof(T);
    if (p.gated) product.y = context.scratch(bytes);
    const T* pending_bias = nullptr;
    if (p.k > 0) {
      multiply<T>(product, context);
    } else {
      check(cudaMemsetAsync(product.y, 0, bytes, stream_of(context)), "zeroing the product");
      pending_bias = static_cast<const T*>(p.bias);
    }
    launch_activation<T>({static_cast<const T*>(product.y), pending_bias, static_cast<T*>(p.y), p.y_rows(),
                          p.y_cols(), p.activation, p.gated},
                         stream_of(context));
  });
}

}  // namespace ortops
