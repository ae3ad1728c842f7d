#include <cuda_runtime.h>

#include "core/platform.h"

namespace ortops {

Platform describe_platform() {
  Platform platform;
  platform.architectures = ORTOPS_ARCHITECTURES;
  platform.toolkit_version = CUDART_VERSION;
  cudaDriverGetVersion(&platform.driver_version);
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  for (int device = 0; status == cudaSuccess && device < count; ++device) {
    cudaDeviceProp gpu;
    status = cudaGetDeviceProperties(&gpu, device);
    if (status == cudaSuccess)
      platform.gpus.push_back({gpu.name, gpu.major * 10 + gpu.minor, gpu.totalGlobalMem});
  }
  if (status != cudaSuccess) platform.gpu_error = cudaGetErrorString(status);
  return platform;
}

}  // namespace ortops
