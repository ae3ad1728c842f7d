// ORT's functions by name, with statuses as exceptions and objects that release themselves.
#pragma once

#include <memory>
#include <type_traits>

#include "core/error.h"
#include "ort/abi.h"

namespace ortops::ort {

using namespace abi;

struct Api {
#define ORTOPS_MEMBER(slot, name, ...) std::add_pointer_t<__VA_ARGS__> name = nullptr;
  ORTOPS_ORT_ENTRIES(ORTOPS_MEMBER)
#undef ORTOPS_MEMBER
  GetSyncStream KernelContext_GetSyncStream = nullptr;  // null in an older release

  Api() = default;

  Api(const OrtApi* table, uint32_t version) {
#define ORTOPS_LOAD(slot, name, ...) name = reinterpret_cast<const decltype(name)*>(table)[slot];
    ORTOPS_ORT_ENTRIES(ORTOPS_LOAD)
#undef ORTOPS_LOAD
    if (version >= kSyncStreamVersion)
      KernelContext_GetSyncStream = reinterpret_cast<const GetSyncStream*>(table)[kSyncStreamSlot];
  }
};

// Set once, by the first registration.
inline Api api;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

inline void check(Status status) {
  if (!status) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw RuntimeError(api.GetErrorMessage(status));
}

inline bool succeeded(Status status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

// Calls an entry whose last parameter is its result.
template <typename T, typename Entry, typename... Arguments>
T get(Entry entry, Arguments... arguments) {
  T result{};
  check(entry(arguments..., &result));
  return result;
}

// No exception may cross into ORT.
template <typename Body>
Status as_status(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return api.CreateStatus(ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ErrorCode::kFail, error.what());
  }
}

}  // namespace ortops::ort
