// An op: its signature, its checks and its kernels, written once for both devices and both adapters.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/context.h"
#include "core/error.h"
#include "core/tensor.h"

// Names a CUDA kernel in an Op. A build without CUDA has none to link.
#if ORTOPS_WITH_CUDA
#define ORTOPS_IF_CUDA(...) __VA_ARGS__
#else
#define ORTOPS_IF_CUDA(...) nullptr
#endif

namespace ortops {

// The dtypes that an argument may have: that of the earlier input `like`, or one of `listed`.
// An output has exactly one.
struct Types {
  const char* like = nullptr;
  std::vector<DType> listed;
};

inline Types one_of(std::vector<DType> listed) { return {nullptr, std::move(listed)}; }
inline Types like(const char* input, std::vector<DType> or_listed = {}) {
  return {input, std::move(or_listed)};
}
inline Types floats() { return one_of({DType::kFloat32, DType::kFloat16, DType::kBFloat16}); }

constexpr bool kOptional = true;

struct Argument {
  const char* name;
  Types types;
  bool optional = false;
  bool on_host = false;
};

// One int64 in host memory on every device. Unlike an attribute, it can be a dynamic dimension.
inline Argument host_integer(const char* name, bool optional = false) {
  return {name, one_of({DType::kInt64}), optional, true};
}

// A flag is an INT attribute in ONNX, 0 or 1.
using Value = std::variant<bool, int64_t, float, std::string>;

constexpr bool kRequired = true;

struct Attribute {
  const char* name;
  Value fallback;  // the default, which also fixes the type
  bool required = false;
};

class Call;

// One for each output. An output that does not apply to the call has no shape: adapters hand out an
// empty tensor for it, and the kernel sees it as omitted.
using OutputShapes = std::vector<std::optional<Shape>>;

inline std::optional<Shape> shape_if(bool applies, const Shape& shape) {
  return applies ? std::optional(shape) : std::nullopt;
}

using Kernel = void (*)(const Call&, Context&);

// A Kernel from two parts: a call's parameter struct, and a function that knows only that struct.
template <auto make_params, auto compute>
void kernel(const Call& call, Context& context) {
  compute(make_params(call), context);
}

struct Op {
  const char* name;
  std::vector<Argument> inputs;
  std::vector<Argument> outputs;
  std::vector<Attribute> attributes;
  OutputShapes (*infer)(const Call&);  // checks shapes and attributes; of the data, reads only host integers
  Kernel cpu;
  Kernel cuda;
  // Each of so many first outputs may share the buffer of the input at its place, so kernels read before they
  // write.
  int in_place = 0;
};

constexpr const char* kDomain = "ai.ortops";

// Each family's file defines one, which lists its ops as the library loads.
struct Registered {
  Registered(std::initializer_list<Op (*)()> ops);
};

ORTOPS_API const std::vector<Op>& all_ops();  // by name

enum class Device { kCpu, kCuda };

// One use of an op. An adapter fills the inputs, calls plan(), fills the outputs, and calls run().
class ORTOPS_API Call {
 public:
  Call(const Op& op, std::vector<Tensor> inputs, const std::vector<Value>& attributes);

  // Checks the call, and returns the outputs without their data.
  std::vector<Tensor>& plan();
  void run(Device device, Context& context) const;

  // The dtype of an output, whether or not it applies.
  DType output_dtype(size_t index) const;

  const char* op_name() const { return op_.name; }
  const Tensor& input(std::string_view name) const;
  const Tensor& output(std::string_view name) const;
  std::optional<int64_t> host_integer(std::string_view name) const;

  // True for inputs that are omitted, too.
  bool are_constant(std::initializer_list<std::string_view> inputs) const;

  template <typename T>
  const T& attribute(std::string_view name) const {
    return std::get<T>(attribute_value(name));
  }

  // Throws "<op>: <parts>" as a ValueError unless `condition` holds.
  template <typename... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) throw ValueError(concat(op_.name, ": ", parts...));
  }

  // The input, unless it is omitted, has this shape. `reason` says where the shape comes from.
  void require_shape(std::string_view name, const Shape& expected, const char* reason) const;
  void require_broadcast(std::string_view name, const Shape& target, const char* reason) const;
  void require_rank(std::string_view name, size_t rank, const char* axes) const;
  void require_rank_at_least(std::string_view name, size_t rank) const;
  void require_indexable_rows(std::string_view name) const;  // of a tensor that has a last axis

 private:
  const Value& attribute_value(std::string_view name) const;
  void check_input(const Argument& argument, const Tensor& tensor) const;

  const Op& op_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  const std::vector<Value>& attributes_;
};

// The position of `name` among an op's inputs, outputs or attributes.
template <typename Named>
size_t index_of(const std::vector<Named>& list, std::string_view name) {
  for (size_t i = 0; i < list.size(); ++i) {
    if (name == list[i].name) return i;
  }
  throw ValueError(concat("ortops has nothing named '", name, "' here"));
}

}  // namespace ortops
