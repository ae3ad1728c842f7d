// The part of NCCL's C ABI that the groups call. Its header comes only with the whole library, which a build
// does not need.
#pragma once

#include <climits>

#include "core/shared_library.h"
#include "ops/collective/nccl.h"

namespace ortops::nccl {

using Comm = struct Communicator*;
enum Result : int { kSuccess = 0, kInProgress = 7 };
enum DataType : int { kFloat16 = 6, kFloat32 = 7, kBFloat16 = 9 };
enum Reduction : int { kSum = 0 };

// As in release 2.17. Later ones read as much of it as `size` says. INT_MIN leaves a setting at its default.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef, version = 21700;
  int blocking = 0;  // so that no call waits for a rank that is gone
  int cluster_size = INT_MIN, least_blocks = INT_MIN, most_blocks = INT_MIN;
  const char* network = nullptr;
};

class Api {
  SharedLibrary library_{"libnccl.so.2", "NCCL",
                         "install the nvidia-nccl-cu13 package, or a CUDA build of torch"};

 public:
#define ORTOPS_ENTRY(member, name, ...) \
  std::add_pointer_t<__VA_ARGS__> member = library_.find<__VA_ARGS__>(#name)
  ORTOPS_ENTRY(new_id, ncclGetUniqueId, Result(NcclId*));
  ORTOPS_ENTRY(join, ncclCommInitRankConfig, Result(Comm*, int size, NcclId, int rank, Config*));
  ORTOPS_ENTRY(all_reduce, ncclAllReduce,
               Result(const void*, void*, size_t, DataType, Reduction, Comm, void* stream));
  ORTOPS_ENTRY(state, ncclCommGetAsyncError, Result(Comm, Result*));
  ORTOPS_ENTRY(abort, ncclCommAbort, Result(Comm));
  ORTOPS_ENTRY(result_text, ncclGetErrorString, const char*(Result));
  ORTOPS_ENTRY(last_error, ncclGetLastError, const char*(Comm));
#undef ORTOPS_ENTRY
};

inline const Api& api() {
  static const Api loaded;
  return loaded;
}

}  // namespace ortops::nccl
