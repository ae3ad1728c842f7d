// NCCL's kernels wait for the other ranks for ever, and give garbage if they are aborted. So a watchdog
// follows each group's progress, and aborts an all-reduce that is overdue; its result is then NaN.
#include <chrono>
#include <future>
#include <thread>
#include <utility>

#include "core/cuda/launch.cuh"
#include "core/runtime.h"
#include "ops/collective/nccl_api.h"

namespace ortops {
namespace {

using namespace cuda;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// In pinned host memory. Unlike events, it also follows the replays of a CUDA graph.
struct Progress {
  volatile uint32_t marks;  // odd while an all-reduce runs
  volatile bool aborted;
};

struct Mark {
  Progress* progress;
  void* result;  // of the all-reduce that has ended, or null before one
  int64_t bytes;
};

constexpr int kMarkThreads = 256;

__global__ void __launch_bounds__(kMarkThreads) mark_kernel(const Mark p) {
  if (threadIdx.x == 0) p.progress->marks = p.progress->marks + 1;
  if (!p.result || !__syncthreads_or(threadIdx.x == 32 && p.progress->aborted)) return;
  for (int64_t i = threadIdx.x; i < p.bytes / 2; i += kMarkThreads)
    static_cast<uint16_t*>(p.result)[i] = 0xffff;  // NaN in each float type
}

std::string describe(nccl::Result result) {
  const std::string detail = nccl::api().last_error(nullptr);
  return concat("NCCL reports '", nccl::api().result_text(result), detail.empty() ? "" : ": ", detail, "'");
}

class NcclGroup final : public Group {
 public:
  NcclGroup(const Membership& place, int gpu, double timeout) : Group(place), gpu_(gpu), timeout_(timeout) {
    // Never freed: a CUDA graph may still write to it.
    check(cudaHostAlloc(&progress_, sizeof(Progress), cudaHostAllocMapped), "allocating a group's counters");
    progress_->marks = 0;
    progress_->aborted = false;
  }

  void join(const NcclId& id) {
    const std::lock_guard lock(communicator_mutex_);
    nccl::Config config;
    finish_call(nccl::api().join(&communicator_, place.size, id, place.rank, &config));
  }

  void sum(const Tensor& x, void* y, Context& context) override {
    const int gpu = current_device();
    require_value(gpu == gpu_, "it runs on GPU ", gpu, ", and the group '", place.name, "' is on GPU ", gpu_);
    const nccl::DataType type = x.dtype == DType::kFloat32   ? nccl::kFloat32
                                : x.dtype == DType::kFloat16 ? nccl::kFloat16
                                                             : nccl::kBFloat16;
    const cudaStream_t stream = stream_of(context);
    // A launch can block behind a stuck kernel, so these two stay outside the lock that the watchdog needs.
    launch(mark_kernel, 1, 1, stream, Mark{progress_});
    {
      const std::lock_guard lock(communicator_mutex_);
      if (!communicator_) throw RuntimeError(failure());
      finish_call(
          nccl::api().all_reduce(x.data, y, x.shape.numel(), type, nccl::kSum, communicator_, stream));
    }
    launch(mark_kernel, 1, kMarkThreads, stream, Mark{progress_, y, x.shape.numel() * float_bytes(x.dtype)});
  }

  // NCCL frees a communicator only after every CUDA graph that uses it, so the wait is short.
  void close() override {
    fail("it was released");
    aborted_.get_future().wait_for(2s);
  }

  // The watchdog's thread. It ends all groups if one fails, as work on one stream waits for all before it.
  void watch() {
    uint32_t marks = 0;
    for (auto since = Clock::now(); failure().empty(); std::this_thread::sleep_for(20ms)) {
      if (const uint32_t now = progress_->marks; now != marks) marks = now, since = Clock::now();
      if (marks % 2 == 0) continue;
      if (is_overdue(since)) fail(overdue_text());
      if (const std::string other = group_failure(); !other.empty()) fail(other);
      if (const std::unique_lock lock(communicator_mutex_, std::try_to_lock); lock) note_error(state());
    }
    progress_->aborted = true;
    std::unique_lock lock(communicator_mutex_);
    const nccl::Comm communicator = std::exchange(communicator_, nullptr);
    lock.unlock();
    if (communicator && cudaSetDevice(gpu_) == cudaSuccess) nccl::api().abort(communicator);
    aborted_.set_value();
  }

 private:
  bool is_overdue(Clock::time_point since) const { return Clock::now() - since > timeout_; }

  std::string overdue_text() const {
    return concat("another rank did not answer within ", timeout_.count(), " s, and may have died");
  }

  nccl::Result state() const {
    nccl::Result found = nccl::kSuccess;
    const nccl::Result asked = nccl::api().state(communicator_, &found);
    return asked == nccl::kSuccess ? found : asked;
  }

  void note_error(nccl::Result result) {
    if (result != nccl::kSuccess && result != nccl::kInProgress) fail(describe(result));
  }

  // Waits until NCCL has done a call's work on the host, which for an all-reduce means that its kernel is on
  // the stream.
  void finish_call(nccl::Result result) {
    for (const auto since = Clock::now(); result == nccl::kInProgress && failure().empty();
         result = state()) {
      if (is_overdue(since)) fail(overdue_text());
      std::this_thread::yield();
    }
    note_error(result);
    if (const std::string text = failure(); !text.empty()) throw RuntimeError(text);
  }

  const int gpu_;
  const std::chrono::duration<double> timeout_;
  Progress* progress_ = nullptr;
  std::mutex communicator_mutex_;
  nccl::Comm communicator_ = nullptr;
  std::promise<void> aborted_;
};

}  // namespace

NcclId new_nccl_id() {
  NcclId id;
  if (const nccl::Result result = nccl::api().new_id(&id)) throw RuntimeError(describe(result));
  return id;
}

std::shared_ptr<Group> join_nccl_group(const Membership& place, const NcclId& id, int gpu, double timeout) {
  nccl::api();
  const DeviceGuard guard(gpu);
  const auto group = std::make_shared<NcclGroup>(place, gpu, timeout);
  std::thread(&NcclGroup::watch, group).detach();
  try {
    group->join(id);
  } catch (...) {
    group->close();
    throw;
  }
  return group;
}

}  // namespace ortops
