#include "ops/collective/groups.h"

#include <future>
#include <map>
#include <utility>

namespace ortops {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<std::string, Device>, std::shared_ptr<Group>> groups;
  int64_t changes = 0;
};

// Never destroyed: a group's watchdog may outlive static destructors.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

const char* name_of(Device device) { return device == Device::kCuda ? "CUDA" : "the CPU"; }

}  // namespace

std::string Group::fail(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (failure_.empty())
    failure_ = concat("rank ", place.rank, " of ", place.size, " lost its group '", place.name, "': ", cause);
  return failure_;
}

std::string Group::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void add_group(const Membership& place, Device device, const std::function<std::shared_ptr<Group>()>& make) {
  require_value(place.rank >= 0 && place.rank < place.size, "rank is ", place.rank, " and size ", place.size,
                ", expected 0 <= rank < size");
  std::unique_lock lock(registry().mutex);
  require_value(!registry().groups.contains({place.name, device}), "the group '", place.name,
                "' is registered already for ", name_of(device));
  lock.unlock();
  std::shared_ptr<Group> group = make();
  lock.lock();
  registry().groups[{place.name, device}] = std::move(group);
  ++registry().changes;
}

std::shared_ptr<Group> find_group(const std::string& name, Device device) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().groups.find({name, device});
  if (found != registry().groups.end()) return found->second;
  throw RuntimeError(concat("no group '", name, "' is registered for ", name_of(device),
                            ": call ortops.Mesh(...).connect() for that device first"));
}

void release_groups() {
  std::unique_lock lock(registry().mutex);
  const auto released = std::exchange(registry().groups, {});
  ++registry().changes;
  lock.unlock();
  // Side by side: freeing one communicator waits for the GPU, where another's kernel may be stuck.
  std::vector<std::future<void>> closing;
  for (const auto& entry : released)
    closing.push_back(std::async(std::launch::async, &Group::close, entry.second));
}

std::string group_failure() {
  const std::lock_guard lock(registry().mutex);
  for (const auto& entry : registry().groups) {
    if (std::string failure = entry.second->failure(); !failure.empty()) return failure;
  }
  return {};
}

int64_t group_changes() {
  const std::lock_guard lock(registry().mutex);
  return registry().changes;
}

}  // namespace ortops
