#include "core/cuda/launch.cuh"
#include "core/platform.h"
#include "core/runtime.h"

namespace ortops {
namespace {

// Never launched. It is compiled as the other kernels are, so the driver picks the same code for it.
__global__ void code_probe_kernel() {}

}  // namespace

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

void require_code(int device, bool with_fp8_gemms) {
  const DeviceGuard guard(device);
  using namespace cuda;
  if (compute_capability() < 80) refuse_gpu("ortops needs sm_80 (Ampere) or later: run on the CPU");
  if (with_fp8_gemms) require_fp8_gpu();

  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, code_probe_kernel);
  if (status != cudaSuccess) cudaGetLastError();  // or a later launch would report it
  if (status == cudaErrorUnsupportedPtxVersion)
    refuse_gpu("its driver is too old for this build's PTX: upgrade the driver, or ", rebuild_advice());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
    refuse_gpu("this build has only ", ORTOPS_ARCHITECTURES, ": ", rebuild_advice());
  check(status, "loading the kernels");
  if (with_fp8_gemms) require_fp8_code(code);
}

}  // namespace ortops
