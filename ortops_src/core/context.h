// What a kernel may ask of its host. Each adapter implements it for one call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace ortops {

// c [m,n] = op(a) [m,k] x op(b) [k,n], all dense and row-major. No size is zero.
struct CpuGemm {
  const float* a;
  const float* b;
  float* c;
  int64_t m, n, k;
  bool trans_a, trans_b;
};

class Context {
 public:
  using Range = std::function<void(int64_t begin, int64_t end)>;

  virtual ~Context() = default;

  // The cudaStream_t that all device work goes on.
  virtual void* stream() = 0;

  // Memory on the kernel's device, aligned to 256 bytes on a GPU. It lasts for the work that this call
  // puts on the stream.
  virtual void* scratch(size_t bytes) = 0;

  // Covers [0, count) with ranges, perhaps on several threads. `cost` is the elements that one index
  // touches. `body` must not throw.
  virtual void parallel_for(int64_t count, int64_t cost, const Range& body) = 0;

  virtual void gemm(const CpuGemm& problem) = 0;
};

}  // namespace ortops
