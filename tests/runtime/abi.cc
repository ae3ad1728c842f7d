// Holds ort/abi.h against ONNX Runtime's own header. Compiling this file is the test: `make abi`.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "core/tensor.h"
#include "ort/abi.h"

namespace ours = ortops::abi;
using ortops::DType;
using namespace ours;  // the entries name their types without it

// Official<T> is T with each of our types replaced by ORT's, and without noexcept.
template <typename T>
struct Translate : std::type_identity<T> {};
template <typename T>
using Official = typename Translate<T>::type;
template <typename T>
struct Translate<T*> : std::type_identity<Official<T>*> {};
template <typename T>
struct Translate<const T> : std::type_identity<const Official<T>> {};
template <typename Result, typename... Parameters, bool kNoexcept>
struct Translate<Result(Parameters...) noexcept(kNoexcept)>
    : std::type_identity<Official<Result>(Official<Parameters>...)> {};

#define SAME_TYPE(mine, theirs)                           \
  template <>                                             \
  struct Translate<mine> : std::type_identity<theirs> {}; \
  static_assert(sizeof(mine) == sizeof(theirs));

SAME_TYPE(ours::ElementType, ONNXTensorElementDataType)
SAME_TYPE(ours::ErrorCode, OrtErrorCode)
SAME_TYPE(ours::AttributeType, OrtOpAttrType)
SAME_TYPE(ours::MemoryType, OrtMemType)
SAME_TYPE(ours::Characteristic, OrtCustomOpInputOutputCharacteristic)
SAME_TYPE(ours::CustomOp, OrtCustomOp)
SAME_TYPE(ours::Allocator, OrtAllocator)
SAME_TYPE(ours::ApiBase, OrtApiBase)

static_assert(ours::kVersion <= ORT_API_VERSION);

#define SAME_VALUE(mine, theirs) static_assert(static_cast<int>(mine) == theirs);

SAME_VALUE(ours::ElementType::kUndefined, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
SAME_VALUE(DType::kNone, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
SAME_VALUE(DType::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
SAME_VALUE(DType::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8)
SAME_VALUE(DType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32)
SAME_VALUE(DType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64)
SAME_VALUE(DType::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL)
SAME_VALUE(DType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16)
SAME_VALUE(DType::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16)
SAME_VALUE(DType::kFloat8E4M3, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN)
SAME_VALUE(ours::ErrorCode::kFail, ORT_FAIL)
SAME_VALUE(ours::ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT)
SAME_VALUE(ours::AttributeType::kInt, ORT_OP_ATTR_INT)
SAME_VALUE(ours::AttributeType::kFloat, ORT_OP_ATTR_FLOAT)
SAME_VALUE(ours::MemoryType::kHostInput, OrtMemTypeCPUInput)
SAME_VALUE(ours::MemoryType::kDefault, OrtMemTypeDefault)
SAME_VALUE(ours::Characteristic::kRequired, INPUT_OUTPUT_REQUIRED)
SAME_VALUE(ours::Characteristic::kOptional, INPUT_OUTPUT_OPTIONAL)

#define SAME_ENTRY(slot, name, ...)                                     \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*), #name); \
  static_assert(std::is_same_v<Official<__VA_ARGS__>*, Official<decltype(OrtApi::name)>>, #name);

ORTOPS_ORT_ENTRIES(SAME_ENTRY)

// A member that the adapter leaves null is void*, and only its place matters.
#define SAME_MEMBER(type, name)                                                                     \
  static_assert(offsetof(type, name) == offsetof(Official<type>, name), #name);                     \
  static_assert(                                                                                    \
      std::is_same_v<decltype(type::name), void*> ||                                                \
          std::is_same_v<Official<decltype(type::name)>, Official<decltype(Official<type>::name)>>, \
      #name);

SAME_MEMBER(ours::Allocator, AllocOnStream)
SAME_MEMBER(ours::ApiBase, GetApi)
SAME_MEMBER(ours::ApiBase, GetVersionString)
SAME_MEMBER(ours::CustomOp, version)
SAME_MEMBER(ours::CustomOp, CreateKernel)
SAME_MEMBER(ours::CustomOp, GetName)
SAME_MEMBER(ours::CustomOp, GetExecutionProviderType)
SAME_MEMBER(ours::CustomOp, GetInputType)
SAME_MEMBER(ours::CustomOp, GetInputTypeCount)
SAME_MEMBER(ours::CustomOp, GetOutputType)
SAME_MEMBER(ours::CustomOp, GetOutputTypeCount)
SAME_MEMBER(ours::CustomOp, KernelCompute)
SAME_MEMBER(ours::CustomOp, KernelDestroy)
SAME_MEMBER(ours::CustomOp, GetInputCharacteristic)
SAME_MEMBER(ours::CustomOp, GetOutputCharacteristic)
SAME_MEMBER(ours::CustomOp, GetInputMemoryType)
SAME_MEMBER(ours::CustomOp, GetVariadicInputMinArity)
SAME_MEMBER(ours::CustomOp, GetVariadicInputHomogeneity)
SAME_MEMBER(ours::CustomOp, GetVariadicOutputMinArity)
SAME_MEMBER(ours::CustomOp, GetVariadicOutputHomogeneity)
SAME_MEMBER(ours::CustomOp, CreateKernelV2)
SAME_MEMBER(ours::CustomOp, KernelComputeV2)
SAME_MEMBER(ours::CustomOp, InferOutputShapeFn)
SAME_MEMBER(ours::CustomOp, GetStartVersion)
SAME_MEMBER(ours::CustomOp, GetEndVersion)
SAME_MEMBER(ours::CustomOp, GetMayInplace)
SAME_MEMBER(ours::CustomOp, ReleaseMayInplace)
SAME_MEMBER(ours::CustomOp, GetAliasMap)
SAME_MEMBER(ours::CustomOp, ReleaseAliasMap)
