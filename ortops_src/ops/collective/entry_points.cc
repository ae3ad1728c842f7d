// The C entry points that register groups; docs/sharding.md describes them. Each returns null, or the text of
// its error, which lasts until the thread's next call.
#include "core/cpu_numeric.h"
#include "ops/collective/nccl.h"

namespace ortops {
namespace {

// Replaces the values by their sums over the ranks. Returns null, or the text of its error.
using SumCallback = const char* (*)(float* values, int64_t count, void* state);

class CallbackGroup final : public Group {
 public:
  CallbackGroup(const Membership& place, SumCallback callback, void* state)
      : Group(place), callback_(callback), state_(state) {}

  void sum(const Tensor& x, void* y, Context&) override {
    std::vector<float> values(x.shape.numel());
    cpu::load_floats(x.data, x.dtype, 0, values.size(), values.data());
    if (const char* error = callback_(values.data(), values.size(), state_)) throw RuntimeError(fail(error));
    cpu::store_floats(values.data(), values.size(), y, x.dtype, 0);
  }

 private:
  SumCallback callback_;
  void* state_;
};

template <typename Body>
const char* error_of(Body body) noexcept {
  thread_local std::string text;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}

}  // namespace

extern "C" {

ORTOPS_API const char* OrtopsRegisterCpuGroup(const char* name, int size, int rank, SumCallback sum,
                                              void* state) {
  return error_of([&] {
    require_value(name && sum, "the group's name or its callback is null");
    const Membership place{name, size, rank};
    add_group(place, Device::kCpu, [&] { return std::make_shared<CallbackGroup>(place, sum, state); });
  });
}

ORTOPS_API const char* OrtopsNewNcclId(NcclId* id) {
  return error_of([&] {
    require_value(id, "the id's address is null");
    *id = new_nccl_id();
  });
}

ORTOPS_API const char* OrtopsRegisterNcclGroup(const char* name, int size, int rank, const NcclId* id,
                                               int gpu, double timeout) {
  return error_of([&] {
    require_value(name && id, "the group's name or its id is null");
    require_value(timeout > 0, "timeout is ", timeout, ", expected a positive number of seconds");
    const Membership place{name, size, rank};
    add_group(place, Device::kCuda, [&] { return join_nccl_group(place, *id, gpu, timeout); });
  });
}

ORTOPS_API const char* OrtopsReleaseGroups() { return error_of(release_groups); }

}  // extern "C"

#if !ORTOPS_WITH_CUDA
constexpr const char* kNoCuda = "this build of ortops has no CUDA kernels: reinstall without ORTOPS_CUDA=OFF";
NcclId new_nccl_id() { throw RuntimeError(kNoCuda); }
std::shared_ptr<Group> join_nccl_group(const Membership&, const NcclId&, int, double) {
  throw RuntimeError(kNoCuda);
}
#endif

}  // namespace ortops
