#include "core/op.h"

#include <algorithm>

namespace ortops {
namespace {

constexpr double kMaxElements = 0x1p48;  // far past any memory, and far from an overflow of its bytes

std::vector<Op (*)()>& registered() {
  static std::vector<Op (*)()> makers;
  return makers;
}

// Empty axes count as 1: a kernel may multiply the others.
bool is_addressable(const Shape& shape) {
  double elements = 1;
  for (int64_t size : shape) elements *= std::max<int64_t>(size, 1);
  return elements <= kMaxElements;
}

}  // namespace

Registered::Registered(std::initializer_list<Op (*)()> ops) { registered().insert(registered().end(), ops); }

const std::vector<Op>& all_ops() {
  // Never destroyed: sessions may outlive static destructors.
  static const auto& ops = *[] {
    const auto made = new std::vector<Op>;
    for (const auto make : registered()) made->push_back(make());
    std::ranges::sort(*made, {}, [](const Op& op) { return std::string_view(op.name); });
    return made;
  }();
  return ops;
}

Call::Call(const Op& op, std::vector<Tensor> inputs, const std::vector<Value>& attributes)
    : op_(op), inputs_(std::move(inputs)), attributes_(attributes) {
  require(inputs_.size() <= op.inputs.size(), "got ", inputs_.size(), " inputs, expected at most ",
          op.inputs.size());
  inputs_.resize(op.inputs.size());
}

const Tensor& Call::input(std::string_view name) const { return inputs_[index_of(op_.inputs, name)]; }

const Tensor& Call::output(std::string_view name) const { return outputs_[index_of(op_.outputs, name)]; }

std::optional<int64_t> Call::host_integer(std::string_view name) const {
  const Tensor& tensor = input(name);
  if (!tensor) return std::nullopt;
  require(tensor.shape.numel() == 1, name, " has shape ", tensor.shape, ", expected one value");
  return *static_cast<const int64_t*>(tensor.data);
}

bool Call::are_constant(std::initializer_list<std::string_view> inputs) const {
  return std::ranges::all_of(inputs, [&](auto name) { return !input(name) || input(name).is_constant; });
}

const Value& Call::attribute_value(std::string_view name) const {
  return attributes_[index_of(op_.attributes, name)];
}

DType Call::output_dtype(size_t index) const {
  const Types& types = op_.outputs[index].types;
  return types.like ? input(types.like).dtype : types.listed.front();
}

void Call::check_input(const Argument& argument, const Tensor& tensor) const {
  if (!tensor) return require(argument.optional, "the input ", argument.name, " is missing");
  require(is_addressable(tensor.shape), argument.name, " has shape ", tensor.shape, ", which is too large");
  const Types& types = argument.types;
  if (types.like) require(bool(input(types.like)), argument.name, " needs ", types.like);
  const DType followed = types.like ? input(types.like).dtype : DType::kNone;
  if (tensor.dtype == followed || std::count(types.listed.begin(), types.listed.end(), tensor.dtype)) return;

  std::string expected = types.like ? concat(followed, " (as ", types.like, ")") : "";
  for (DType dtype : types.listed) {
    if (dtype != followed) expected += concat(expected.empty() ? "" : " or ", dtype);
  }
  throw TypeError(
      concat(op_.name, ": ", argument.name, " has dtype ", tensor.dtype, ", expected ", expected));
}

void Call::require_shape(std::string_view name, const Shape& expected, const char* reason) const {
  const Tensor& tensor = input(name);
  require(!tensor || tensor.shape == expected, name, " has shape ", tensor.shape, ", expected ", expected,
          " (", reason, ")");
}

void Call::require_broadcast(std::string_view name, const Shape& target, const char* reason) const {
  const Tensor& tensor = input(name);
  require(!tensor || tensor.shape.broadcasts_to(target), name, " has shape ", tensor.shape,
          ", expected one that broadcasts to ", target, " (", reason, ")");
}

void Call::require_rank(std::string_view name, size_t rank, const char* axes) const {
  const Tensor& tensor = input(name);
  require(!tensor || tensor.shape.size() == rank, name, " has shape ", tensor.shape, ", expected ", axes);
}

void Call::require_rank_at_least(std::string_view name, size_t rank) const {
  const Shape& shape = input(name).shape;
  require(shape.size() >= rank, name, " has shape ", shape, ", expected a rank of at least ", rank);
}

void Call::require_indexable_rows(std::string_view name) const {
  const Shape& shape = input(name).shape;
  require(shape.back() <= kMaxCols, name, " has shape ", shape, ", expected a last axis of at most ",
          kMaxCols);
}

std::vector<Tensor>& Call::plan() {
  for (size_t i = 0; i < inputs_.size(); ++i) check_input(op_.inputs[i], inputs_[i]);
  OutputShapes shapes = op_.infer(*this);
  outputs_.assign(op_.outputs.size(), Tensor{});
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (!shapes[i]) continue;
    require(is_addressable(*shapes[i]), op_.outputs[i].name, " would have shape ", *shapes[i],
            ", which is too large");
    outputs_[i] = {nullptr, output_dtype(i), std::move(*shapes[i])};
  }
  return outputs_;
}

void Call::run(Device device, Context& context) const {
  const auto has_elements = [](const Tensor& tensor) { return tensor && tensor.shape.numel() > 0; };
  if (std::none_of(outputs_.begin(), outputs_.end(), has_elements)) return;
  const Kernel kernel = device == Device::kCuda ? op_.cuda : op_.cpu;
  try {
    if (!kernel) throw RuntimeError("this build has no CUDA kernels: reinstall without ORTOPS_CUDA=OFF");
    kernel(*this, context);
  } catch (const ValueError& error) {  // a CPU kernel found a wrong value in a tensor
    throw ValueError(concat(op_.name, ": ", error.what()));
  } catch (const RuntimeError& error) {
    throw RuntimeError(concat(op_.name, ": ", error.what()));
  } catch (const std::bad_alloc&) {
    throw RuntimeError(concat(op_.name, ": out of host memory"));
  }
}

}  // namespace ortops
