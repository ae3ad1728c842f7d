// The host side of a kernel: checked launches, dtype dispatch and the device's size.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <cstdint>

#include "core/context.h"
#include "core/error.h"
#include "core/tensor.h"

namespace ortops::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw RuntimeError(concat(what, " failed: ", cudaGetErrorString(status)));
}

inline cudaStream_t stream_of(Context& context) { return static_cast<cudaStream_t>(context.stream()); }

inline int current_device() {
  int device;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "querying the GPU");
  return value;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Null pointers count as aligned.
template <typename... Pointees>
bool aligned_to_16(const Pointees*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

template <typename Params>
void launch(void (*kernel)(Params), int64_t blocks, dim3 threads, cudaStream_t stream, const Params& params) {
  if (blocks > INT_MAX)
    throw RuntimeError(concat("the input needs ", blocks, " blocks, more than a grid holds"));
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(blocks);
  config.blockDim = threads;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, params), "the kernel launch");
}

// Calls body.template operator()<T>() with the device type of a float dtype.
template <typename Body>
void dispatch_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat16:
      return body.template operator()<__half>();
    case DType::kBFloat16:
      return body.template operator()<__nv_bfloat16>();
    default:
      throw TypeError(concat("no CUDA kernel for ", dtype));
  }
}

}  // namespace ortops::cuda
