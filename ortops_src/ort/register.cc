// The library's entry point: each Op becomes ORT custom ops, one for each provider and set of output types.
#include <array>
#include <cstdio>
#include <deque>
#include <set>

#include "ort/node.h"

namespace ortops::ort {
namespace {

constexpr const char* kRegisteredKey = "ortops.registered";

// Pairs the first kCount inputs with the first outputs. ORT does not say which op it asks about.
template <size_t kCount>
size_t in_place_pairs(int** inputs, int** outputs) {
  static int places[] = {0, 1, 2};
  *inputs = *outputs = places;
  return kCount;
}

constexpr std::array kInPlacePairs{in_place_pairs<0>, in_place_pairs<1>, in_place_pairs<2>,
                                   in_place_pairs<3>};

// ORT needs concrete types only for outputs, and for the inputs that decide them. Other inputs take any
// type here, so that Call refuses a wrong one by name.
struct Overload : CustomOp {
  const Op& op;
  Device device;
  std::vector<DType> input_types;  // kNone for any

  static const Overload& of(const CustomOp* base) { return *static_cast<const Overload*>(base); }

  static Characteristic characteristic(const Argument& argument) {
    return argument.optional ? Characteristic::kOptional : Characteristic::kRequired;
  }

  Overload(const Op& definition, Device where, std::vector<DType> types)
      : CustomOp{}, op(definition), device(where), input_types(std::move(types)) {
    version = kVersion;
    GetName = [](const CustomOp* self) { return of(self).op.name; };
    GetExecutionProviderType = [](const CustomOp* self) -> const char* {
      return of(self).device == Device::kCuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = [](const CustomOp* self) { return of(self).op.inputs.size(); };
    GetOutputTypeCount = [](const CustomOp* self) { return of(self).op.outputs.size(); };
    GetInputType = [](const CustomOp* self, size_t i) {
      return static_cast<ElementType>(of(self).input_types[i]);
    };
    GetOutputType = [](const CustomOp* self, size_t i) {
      const Types& types = of(self).op.outputs[i].types;
      return static_cast<ElementType>(
          types.like ? of(self).input_types[index_of(of(self).op.inputs, types.like)] : types.listed.front());
    };
    GetInputCharacteristic = [](const CustomOp* self, size_t i) {
      return characteristic(of(self).op.inputs[i]);
    };
    GetOutputCharacteristic = [](const CustomOp* self, size_t i) {
      return characteristic(of(self).op.outputs[i]);
    };
    GetInputMemoryType = [](const CustomOp* self, size_t i) {
      return of(self).op.inputs[i].on_host ? MemoryType::kHostInput : MemoryType::kDefault;
    };
    GetMayInplace = kInPlacePairs.at(op.in_place);
    ReleaseMayInplace = [](int*, int*) {};
    CreateKernelV2 = [](const CustomOp* self, const OrtApi*, const OrtKernelInfo* info, void** node) {
      return as_status([&] { *node = new Node(of(self).op, of(self).device, info); });
    };
    KernelComputeV2 = [](void* node, OrtKernelContext* context) {
      return as_status([&] { static_cast<const Node*>(node)->compute(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }
};

// Each combination of dtypes for the inputs that an output follows. If such an input follows another,
// an earlier output must follow that one.
std::vector<std::vector<DType>> deciding_types(const Op& op) {
  std::vector<std::vector<DType>> combinations{std::vector(op.inputs.size(), DType::kNone)};
  for (const Argument& output : op.outputs) {
    if (!output.types.like) continue;
    const size_t input = index_of(op.inputs, output.types.like);
    if (combinations.front()[input] != DType::kNone) continue;
    std::vector<std::vector<DType>> wider;
    for (const auto& combination : combinations) {
      const Types& types = op.inputs[input].types;
      std::set<DType> allowed(types.listed.begin(), types.listed.end());
      if (types.like) allowed.insert(combination[index_of(op.inputs, types.like)]);
      for (DType dtype : allowed) wider.emplace_back(combination)[input] = dtype;
    }
    combinations = std::move(wider);
  }
  return combinations;
}

// The domain and its ops are never freed: ORT keeps pointers to them, and says nothing when it is done.
OrtCustomOpDomain* make_domain() {
  static auto& overloads = *new std::deque<Overload>;
  const auto domain = get<OrtCustomOpDomain*>(api.CreateCustomOpDomain, kDomain);
  for (const Op& op : all_ops()) {
    for (const auto& types : deciding_types(op)) {
      check(api.CustomOpDomain_Add(domain, &overloads.emplace_back(op, Device::kCpu, types)));
      if (op.cuda) check(api.CustomOpDomain_Add(domain, &overloads.emplace_back(op, Device::kCuda, types)));
    }
  }
  return domain;
}

// Release 1.N has the versions up to N. Asking GetApi for a later one would print an error.
uint32_t newest_version(const ApiBase* base) {
  uint32_t minor = 0;
  return std::sscanf(base->GetVersionString(), "1.%u", &minor) == 1 ? minor : kVersion;
}

Status register_ops(OrtSessionOptions* options, const ApiBase* base) {
  const OrtApi* table = base->GetApi(kVersion);
  if (!table) {
    // CreateStatus is slot 0 in every version.
    const auto create_status = *reinterpret_cast<const decltype(Api::CreateStatus)*>(base->GetApi(1));
    return create_status(ErrorCode::kFail,
                         concat("ortops needs a newer ONNX Runtime than ", base->GetVersionString()).c_str());
  }
  static std::once_flag loaded;
  std::call_once(loaded, [&] { api = Api(table, newest_version(base)); });
  return as_status([&] {
    static OrtCustomOpDomain* const domain = make_domain();
    // A domain added twice makes the session fail.
    if (get<int>(api.HasSessionConfigEntry, options, kRegisteredKey)) return;
    check(api.AddCustomOpDomain(options, domain));
    check(api.AddSessionConfigEntry(options, kRegisteredKey, "1"));
  });
}

}  // namespace
}  // namespace ortops::ort

extern "C" ORTOPS_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                   const ortops::abi::ApiBase* base) {
  return ortops::ort::register_ops(options, base);
}
