// The process's groups of ranks, by name and device.
#pragma once

#include <memory>
#include <mutex>

#include "core/op.h"

namespace ortops {

// A process's place in a group.
struct Membership {
  std::string name;
  int size, rank;
};

class Group {
 public:
  explicit Group(Membership membership) : place(std::move(membership)) {}
  virtual ~Group() = default;

  // y = the sum of x over the ranks.
  virtual void sum(const Tensor& x, void* y, Context& context) = 0;

  // Ends the group's work, and frees what it holds.
  virtual void close() {}

  // Ranks that have missed an all-reduce are out of step for good, so the first failure stays. Returns its
  // text.
  std::string fail(const std::string& cause);
  std::string failure() const;

  const Membership place;

 private:
  mutable std::mutex mutex_;
  std::string failure_;
};

// `make` runs only if the name is free and the place is valid, as it may wait for the other ranks.
void add_group(const Membership& place, Device device, const std::function<std::shared_ptr<Group>()>& make);
std::shared_ptr<Group> find_group(const std::string& name, Device device);
void release_groups();

// Why a registered group has failed, or nothing.
ORTOPS_API std::string group_failure();

// Counts registrations and releases. A CUDA graph that was captured before one may use a group that is gone.
ORTOPS_API int64_t group_changes();

}  // namespace ortops
