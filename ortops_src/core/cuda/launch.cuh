// The host side of a kernel: checked launches, dtype dispatch and the device's size.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <cstdint>
#include <cstdlib>
#include <string_view>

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

inline int compute_capability() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}

template <typename... Cause>
[[noreturn]] void refuse_gpu(const Cause&... cause) {
  throw RuntimeError(concat("this GPU is sm_", compute_capability(), ", and ", cause...));
}

inline std::string rebuild_advice() {
  const int capability = compute_capability();
  return concat("reinstall ortops with ORTOPS_CUDA_ARCHITECTURES=", capability, capability == 90 ? "a" : "");
}

inline void require_fp8_gpu() {
  if (compute_capability() < 89) refuse_gpu("fp8 GEMMs need sm_89 or later: quantise to int8");
}

inline void require_fp8_code(const cudaFuncAttributes& code) {
  if (code.ptxVersion < 89)
    refuse_gpu("runs the code for sm_", code.ptxVersion, ", which has no fp8 GEMMs: ", rebuild_advice());
}

inline bool read_switch(const char* variable, bool unset) {
  const char* given = std::getenv(variable);
  if (!given || !*given) return unset;
  const std::string_view setting = given;
  if (setting != "0" && setting != "1")
    throw ValueError(concat(variable, " is '", setting, "', expected 0 or 1"));
  return setting == "1";
}

// Any GPU then runs the kernels of the smallest one, so that they can be tested there.
inline bool forces_generic_kernels() { return read_switch("ORTOPS_GENERIC_KERNELS", false); }

// The kernels in sm90*.cu are built only with the architecture 90a, and run on no other.
inline bool uses_sm90_kernels() {
  return !forces_generic_kernels() && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

// For the generic kernels that stand in for cuBLASLt's large GEMMs. On Hopper and on Blackwell for data
// centres, those have instructions that are far faster than mma.sync.
inline bool has_full_speed_mma_sync() {
  const int major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  return forces_generic_kernels() || major == 8 || major == 12;
}

constexpr __host__ __device__ int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Null pointers count as aligned.
template <typename... Pointees>
bool aligned_to_16(const Pointees*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// Programmatic dependent launch (PDL): from sm_90 on, an early kernel may start once every block of the one
// before it has called allow_early_start. It must call wait_for_earlier_kernel before it touches memory that
// the other one does. With kTogether (a cooperative launch) all blocks run at once, and may wait for each
// other.
enum class Start { kInTurn, kEarly, kTogether };

__device__ __forceinline__ void allow_early_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For an early kernel whose predecessor calls allow_early_start only after its own wait. All before that one
// have then ended, and their results may be read at once. This drops what L1 still has of the same addresses.
__device__ __forceinline__ void see_ended_kernels() { __threadfence(); }

// For the top of an early kernel. The next kernel's launch then overlaps all of this one.
__device__ __forceinline__ void take_turn() {
  allow_early_start();
  wait_for_earlier_kernel();
}

template <typename Params>
cudaFuncAttributes attributes_of(void (*kernel)(Params)) {
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, kernel), "querying the kernel");
  return compiled;
}

// The most shared memory that every GPU from sm_80 on gives a block.
constexpr int kPortableSharedBytes = 99 << 10;

// The most that a block may have.
inline int shared_memory_of_block() {
  return forces_generic_kernels() ? kPortableSharedBytes
                                  : device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

// The limit belongs to the kernel, and threads launch it with different sizes. So it is always the highest.
template <typename Params>
void allow_all_shared_memory(void (*kernel)(Params)) {
  const int most =
      device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes_of(kernel).sharedSizeBytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
        "reserving shared memory");
}

// An early kernel can join the one before it on a multiprocessor only if both divide its memory alike.
template <typename Params>
void prefer_shared_memory_to_l1(void (*kernel)(Params)) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
}

// With `cluster` above 1, that many adjacent blocks run at once, and reach each other's shared memory.
template <typename Params>
void launch(void (*kernel)(Params), int64_t blocks, dim3 threads, cudaStream_t stream, const Params& params,
            int shared_bytes = 0, Start start = Start::kInTurn, unsigned cluster = 1) {
  if (blocks > INT_MAX)
    throw RuntimeError(concat("the input needs ", blocks, " blocks, more than a grid holds"));
  // Over 48 KiB, static memory included, needs an opt-in.
  if (shared_bytes > 32 << 10) allow_all_shared_memory(kernel);
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(blocks);
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute attributes[3]{};
  config.attrs = attributes;
  // Code for older GPUs has no wait, whatever GPU it runs on.
  if (start == Start::kEarly && read_switch("ORTOPS_DEPENDENT_LAUNCH", true) &&
      attributes_of(kernel).ptxVersion >= 90) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (start == Start::kTogether) {
    attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
    attributes[config.numAttrs++].val.cooperative = 1;
  }
  if (cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {cluster, 1, 1};
    // Faster than the default placement, where the clusters fill the GPU.
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
    attributes[config.numAttrs++].val.clusterSchedulingPolicyPreference =
        cudaClusterSchedulingPolicyLoadBalancing;
  }
  check(cudaLaunchKernelEx(&config, kernel, params), "the kernel launch");
}

// How many blocks the GPU runs at once.
template <typename Params>
int64_t resident_blocks(void (*kernel)(Params), dim3 threads, int shared_bytes = 0) {
  if (shared_bytes > 32 << 10) allow_all_shared_memory(kernel);
  int each;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads.x * threads.y, shared_bytes),
        "querying the kernel");
  return int64_t{each} * device_attribute(cudaDevAttrMultiProcessorCount);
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
