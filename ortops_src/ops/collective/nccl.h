// Groups on NCCL, which is opened on first use.
#pragma once

#include "ops/collective/groups.h"

namespace ortops {

struct NcclId {
  char bytes[128];
};

NcclId new_nccl_id();

// Waits for the other ranks. This and each later all-reduce fail after `timeout` seconds without them.
std::shared_ptr<Group> join_nccl_group(const Membership& place, const NcclId& id, int gpu, double timeout);

}  // namespace ortops
