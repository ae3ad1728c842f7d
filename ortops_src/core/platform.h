// Facts about this build and this machine's GPUs, and the one copy that sessions need without torch.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/error.h"

namespace ortops {

struct Gpu {
  std::string name;
  int capability;  // 90 for 9.0
  size_t memory_bytes;
};

struct Platform {
  std::string architectures;  // as in CMAKE_CUDA_ARCHITECTURES; empty without CUDA kernels
  int toolkit_version = 0;    // 13000 for 13.0
  int driver_version = 0;     // the newest CUDA that the driver runs; 0 without a driver
  std::vector<Gpu> gpus;
  std::string gpu_error;  // why the GPUs could not be listed
};

ORTOPS_API Platform describe_platform();

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// Copies between any host or device addresses, in order on a stream of `device`, and waits for that stream.
ORTOPS_API void copy_and_wait(const std::vector<Copy>& copies, int device, void* stream);

// Makes a GPU current for its own lifetime.
class ORTOPS_API DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int previous_ = 0;
  int device_;
};

}  // namespace ortops
