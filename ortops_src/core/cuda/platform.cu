#include "core/cuda/launch.cuh"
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

void copy_and_wait(const std::vector<Copy>& copies, int device, void* stream) {
  const DeviceGuard guard(device);
  const auto queue = static_cast<cudaStream_t>(stream);
  for (const Copy& copy : copies) {
    if (copy.bytes)
      cuda::check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, queue), "a copy");
  }
  cuda::check(cudaStreamSynchronize(queue), "waiting for a copy");
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  cuda::check(cudaGetDevice(&previous_), "finding the current GPU");
  // Even for the same device: a new thread has no current context until this call.
  cuda::check(cudaSetDevice(device), "selecting the GPU");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

}  // namespace ortops
