// platform.h and runtime.h for builds with ORTOPS_CUDA=OFF.
#include "core/platform.h"
#include "core/runtime.h"

namespace ortops {
namespace {

[[noreturn]] void refuse() {
  throw RuntimeError("this build of ortops has no CUDA kernels: reinstall without ORTOPS_CUDA=OFF");
}

}  // namespace

Platform describe_platform() { return {}; }

DeviceGuard::DeviceGuard(int) { refuse(); }
DeviceGuard::~DeviceGuard() = default;
void* new_stream(int) { refuse(); }
DeviceMemory::DeviceMemory(int, size_t) { refuse(); }
void copy_and_wait(const std::vector<Copy>&, int, void*) { refuse(); }
CudaGraph::CudaGraph(int, void*, const std::function<void()>&) { refuse(); }
void CudaGraph::start(const std::vector<Copy>&, void*) const { refuse(); }

}  // namespace ortops
