// Context on ORT's stream, allocator, thread pool and CPU Gemm.
#pragma once

#include <mutex>
#include <vector>

#include "core/op.h"
#include "ort/api.h"

namespace ortops::ort {

// ORT's own Gemm kernels for one node, each made on first use.
class BorrowedGemm {
 public:
  explicit BorrowedGemm(const OrtKernelInfo* info);
  const OrtOp* get_op(bool trans_a, bool trans_b);

 private:
  Owned<OrtKernelInfo> info_;
  std::once_flag made_[4];
  std::shared_ptr<OrtOp> ops_[4];
};

class SessionContext final : public Context {
 public:
  // `memory` describes the device's memory. `gemm` is null on a GPU.
  SessionContext(const OrtKernelContext* context, const OrtMemoryInfo* memory, Device device,
                 BorrowedGemm* gemm)
      : context_(context), memory_(memory), device_(device), gemm_(gemm) {}
  ~SessionContext() override;

  void* stream() override;
  void* scratch(size_t bytes) override;
  void parallel_for(int64_t count, int64_t cost, const Range& body) override;
  void gemm(const CpuGemm& problem) override;

 private:
  void* allocate(size_t bytes);
  void invoke_gemm(const CpuGemm& problem);

  const OrtKernelContext* context_;
  const OrtMemoryInfo* memory_;
  Device device_;
  BorrowedGemm* gemm_;
  OrtAllocator* allocator_ = nullptr;
  std::vector<void*> scratch_;
};

}  // namespace ortops::ort
