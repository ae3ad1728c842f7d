// platform.h for builds with ORTOPS_CUDA=OFF.
#include "core/platform.h"

namespace ortops {

Platform describe_platform() { return {}; }

void copy_and_wait(const std::vector<Copy>&, int device, void*) { DeviceGuard refused(device); }

DeviceGuard::DeviceGuard(int device) : device_(device) {
  throw RuntimeError("this build of ortops has no CUDA kernels: reinstall without ORTOPS_CUDA=OFF");
}

DeviceGuard::~DeviceGuard() = default;

}  // namespace ortops
