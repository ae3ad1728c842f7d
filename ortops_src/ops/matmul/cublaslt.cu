#include "ops/matmul/cublaslt.h"

#include <cublasLt.h>

#include <map>
#include <mutex>

#include "core/cuda/launch.cuh"
#include "core/shared_library.h"

namespace ortops::cuda {
namespace {

constexpr uint64_t kMaxWorkspace = 32 << 20;  // what NVIDIA advises for Hopper

class Library {
  SharedLibrary library_{"libcublasLt.so.13", "cuBLASLt", "install the nvidia-cublas package, version 13"};

 public:
#define ORTOPS_ENTRY(member, name) decltype(&name) member = library_.find<decltype(name)>(#name)
  ORTOPS_ENTRY(create, cublasLtCreate);
  ORTOPS_ENTRY(status_text, cublasLtGetStatusString);
  ORTOPS_ENTRY(init_layout, cublasLtMatrixLayoutInit_internal);
  ORTOPS_ENTRY(set_layout, cublasLtMatrixLayoutSetAttribute);
  ORTOPS_ENTRY(init_operation, cublasLtMatmulDescInit_internal);
  ORTOPS_ENTRY(set_operation, cublasLtMatmulDescSetAttribute);
  ORTOPS_ENTRY(init_preference, cublasLtMatmulPreferenceInit_internal);
  ORTOPS_ENTRY(set_preference, cublasLtMatmulPreferenceSetAttribute);
  ORTOPS_ENTRY(heuristic, cublasLtMatmulAlgoGetHeuristic);
  ORTOPS_ENTRY(matmul, cublasLtMatmul);
#undef ORTOPS_ENTRY
};

const Library& lt() {
  static const Library library;
  return library;
}

void check(cublasStatus_t status, const char* what = "describing the GEMM") {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw RuntimeError(concat("cuBLASLt failed ", what, ": ", lt().status_text(status)));
}

// One for each GPU, for the life of the process. Threads may share a handle.
cublasLtHandle_t handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[current_device()];
  if (!handle) check(lt().create(&handle), "to start");
  return handle;
}

template <typename Setter, typename Descriptor, typename Key, typename T>
void set(Setter setter, Descriptor& descriptor, Key key, const T& value) {
  check(setter(&descriptor, key, &value, sizeof(value)));
}

// cuBLASLt is column-major, so it sees a row-major [rows, cols] as its transpose.
cublasLtMatrixLayoutOpaque_t layout(DType dtype, int64_t rows, int64_t cols, int64_t batches,
                                    int64_t stride) {
  const cudaDataType type = dtype == DType::kFloat32   ? CUDA_R_32F
                            : dtype == DType::kFloat16 ? CUDA_R_16F
                                                       : CUDA_R_16BF;
  cublasLtMatrixLayoutOpaque_t layout;
  check(lt().init_layout(&layout, sizeof(layout), type, cols, rows, cols));
  if (batches > 1) {
    set(lt().set_layout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set(lt().set_layout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
  }
  return layout;
}

// y^T = op(b)^T x op(a)^T, so b is cuBLASLt's A, and a is its B.
cublasLtMatmulDescOpaque_t operation(const MatmulParams& p) {
  const bool tf32 = p.tf32 && p.dtype == DType::kFloat32;
  cublasLtMatmulDescOpaque_t operation;
  check(lt().init_operation(&operation, sizeof(operation),
                            tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  set(lt().set_operation, operation, CUBLASLT_MATMUL_DESC_TRANSA, p.trans_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(lt().set_operation, operation, CUBLASLT_MATMUL_DESC_TRANSB, p.trans_a ? CUBLAS_OP_T : CUBLAS_OP_N);

  uint32_t epilogue = p.bias ? CUBLASLT_EPILOGUE_BIAS : 0;
  if (p.activation == Activation::kRelu) epilogue |= CUBLASLT_EPILOGUE_RELU;
  if (p.activation == Activation::kGeluTanh) epilogue |= CUBLASLT_EPILOGUE_GELU;
  if (epilogue) set(lt().set_operation, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  if (p.bias) set(lt().set_operation, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
  return operation;
}

// The largest power of two, up to 256, that divides the address.
uint32_t alignment(const void* pointer) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(pointer) | 256;
  return bits & -bits;
}

cublasLtMatmulPreferenceOpaque_t preference(const MatmulParams& p) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check(lt().init_preference(&preference, sizeof(preference)));
  const auto prefer = [&](auto key, auto value) { set(lt().set_preference, preference, key, value); };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
  // Partial sums of a split k stay in fp32, never in the output's dtype.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.a));
  // The bias has no key of its own.
  const uint32_t output_alignment = std::min({alignment(p.y), alignment(p.bias), alignment(p.residual)});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, output_alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output_alignment);
  return preference;
}

}  // namespace

void cublaslt_matmul(const MatmulParams& p, const BatchAxis& batch, DType y_dtype, Context& context) {
  if (std::max({p.m, p.n, p.k, batch.size}) > INT_MAX) {
    throw RuntimeError(
        concat(batch.size, " GEMMs of ", p.m, "x", p.n, "x", p.k, " are past cuBLASLt's 32-bit sizes"));
  }
  auto a = layout(p.dtype, p.trans_a ? p.k : p.m, p.trans_a ? p.m : p.k, batch.size, batch.a_stride);
  auto b = layout(p.dtype, p.trans_b ? p.n : p.k, p.trans_b ? p.k : p.n, batch.size, batch.b_stride);
  auto y = layout(y_dtype, p.m, p.n, batch.size, batch.y_stride);
  auto gemm = operation(p);
  auto wishes = preference(p);

  // The heuristic's first choice, never a timed one: the same inputs must give the same bits.
  // cuBLASLt caches its answers.
  const cublasLtHandle_t library = handle();
  cublasLtMatmulHeuristicResult_t choice;
  int found = 0;
  check(lt().heuristic(library, &gemm, &b, &a, &y, &y, &wishes, 1, &choice, &found), "to choose a kernel");
  if (!found)
    throw RuntimeError(concat("cuBLASLt has no kernel for ", p.m, "x", p.n, "x", p.k, " in ", p.dtype));

  void* workspace = choice.workspaceSize ? context.scratch(choice.workspaceSize) : nullptr;
  const float one = 1, zero = 0;
  check(lt().matmul(library, &gemm, &one, p.b, &b, p.a, &a, p.residual ? &one : &zero,
                    p.residual ? p.residual : p.y, &y, p.y, &y, &choice.algo, workspace, choice.workspaceSize,
                    stream_of(context)),
        "to run the GEMM");
}

}  // namespace ortops::cuda
