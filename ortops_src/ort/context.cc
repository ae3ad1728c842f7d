#include "ort/context.h"

#include <algorithm>

namespace ortops::ort {
namespace {

constexpr auto kFloat = static_cast<ElementType>(DType::kFloat32);
constexpr int64_t kElementsPerTask = 16384;  // less work than this is not worth waking a thread

}  // namespace

BorrowedGemm::BorrowedGemm(const OrtKernelInfo* info)
    : info_(get<OrtKernelInfo*>(api.CopyKernelInfo, info), api.ReleaseKernelInfo) {}

const OrtOp* BorrowedGemm::get_op(bool trans_a, bool trans_b) {
  const int index = 2 * trans_a + trans_b;
  std::call_once(made_[index], [&] {
    const auto integer = [](const char* name, int64_t value) {
      return Owned<OrtOpAttr>(get<OrtOpAttr*>(api.CreateOpAttr, name, &value, 1, AttributeType::kInt),
                              api.ReleaseOpAttr);
    };
    // A kernel made outside a graph gets no defaults from the schema.
    const float one = 1;
    const Owned<OrtOpAttr> alpha(get<OrtOpAttr*>(api.CreateOpAttr, "alpha", &one, 1, AttributeType::kFloat),
                                 api.ReleaseOpAttr);
    const auto a = integer("transA", trans_a), b = integer("transB", trans_b);
    const OrtOpAttr* attributes[] = {a.get(), b.get(), alpha.get()};
    const char* type_name = "T";
    ops_[index].reset(get<OrtOp*>(api.CreateOp, info_.get(), "Gemm", "", /*opset=*/13, &type_name, &kFloat, 1,
                                  attributes, 3,
                                  /*inputs=*/2, /*outputs=*/1),
                      api.ReleaseOp);
  });
  return ops_[index].get();
}

SessionContext::~SessionContext() {
  // The arena hands a freed block only to later work on the same stream, so queued kernels are safe.
  for (void* block : scratch_) succeeded(api.AllocatorFree(allocator_, block));
  if (allocator_) api.ReleaseAllocator(allocator_);
}

void* SessionContext::stream() { return get<void*>(api.KernelContext_GetGPUComputeStream, context_); }

void* SessionContext::scratch(size_t bytes) {
  if (bytes == 0) return nullptr;
  if (!allocator_) allocator_ = get<OrtAllocator*>(api.KernelContext_GetAllocator, context_, memory_);
  try {
    if (void* block = allocate(bytes)) return scratch_.emplace_back(block);
    throw std::bad_alloc();
  } catch (const std::exception& error) {
    throw RuntimeError(concat("out of memory for ", bytes, " bytes of scratch: ", error.what()));
  }
}

// A plain Alloc is not tied to the stream, and would race between concurrent runs on a GPU.
// GetScratchBuffer is, but it ends the process when memory runs out.
void* SessionContext::allocate(size_t bytes) {
  if (device_ == Device::kCpu) return get<void*>(api.AllocatorAlloc, allocator_, bytes);
  const auto on_stream =
      api.KernelContext_GetSyncStream ? reinterpret_cast<Allocator*>(allocator_)->AllocOnStream : nullptr;
  if (!on_stream) return get<void*>(api.KernelContext_GetScratchBuffer, context_, memory_, bytes);
  return on_stream(allocator_, bytes, get<OrtSyncStream*>(api.KernelContext_GetSyncStream, context_));
}

void SessionContext::parallel_for(int64_t count, int64_t cost, const Range& body) {
  const int64_t step = std::max<int64_t>(kElementsPerTask / std::max<int64_t>(cost, 1), 1);
  if (count <= step) return body(0, count);
  auto task = [&](int64_t index) { body(index * step, std::min(count, (index + 1) * step)); };
  const auto call_task = [](void* state, size_t index) { (*static_cast<decltype(task)*>(state))(index); };
  check(api.KernelContext_ParallelFor(context_, call_task, (count + step - 1) / step, /*batches=*/0, &task));
}

void SessionContext::gemm(const CpuGemm& p) {
  // ORT repacks its second operand at each call, and reads the first in place. So for a few rows against
  // large weights, compute c^T = b^T x a^T, and transpose that.
  if (!p.trans_b || p.m == 1 || p.m > 64 || p.n < 4 * p.m) return invoke_gemm(p);
  std::vector<float> transposed(p.n * p.m);
  invoke_gemm({p.b, p.a, transposed.data(), p.n, p.m, p.k, false, !p.trans_a});
  for (int64_t row = 0; row < p.m; ++row) {
    for (int64_t col = 0; col < p.n; ++col) p.c[row * p.n + col] = transposed[col * p.m + row];
  }
}

void SessionContext::invoke_gemm(const CpuGemm& p) {
  const auto matrix = [&](const float* data, int64_t rows, int64_t cols, bool transposed) {
    const int64_t shape[] = {transposed ? cols : rows, transposed ? rows : cols};
    return Owned<OrtValue>(
        get<OrtValue*>(api.CreateTensorWithDataAsOrtValue, memory_, const_cast<float*>(data),
                       rows * cols * sizeof(float), shape, 2, kFloat),
        api.ReleaseValue);
  };
  const auto a = matrix(p.a, p.m, p.k, p.trans_a), b = matrix(p.b, p.k, p.n, p.trans_b),
             c = matrix(p.c, p.m, p.n, false);
  const OrtValue* inputs[] = {a.get(), b.get()};
  OrtValue* outputs[] = {c.get()};
  check(api.InvokeOp(context_, gemm_->get_op(p.trans_a, p.trans_b), inputs, 2, outputs, 1));
}

}  // namespace ortops::ort
