// AllReduce: the sum of a tensor over a registered group of ranks.
#include "ops/collective/groups.h"

namespace ortops {
namespace {

OutputShapes infer_all_reduce(const Call& call) {
  const int64_t size = call.attribute<int64_t>("size"), rank = call.attribute<int64_t>("rank");
  call.require(rank >= 0 && rank < size, "rank is ", rank, " and size ", size, ", expected 0 <= rank < size");
  return {call.input("x").shape};
}

template <Device kDevice>
void all_reduce(const Call& call, Context& context) {
  const std::string& name = call.attribute<std::string>("group");
  const std::shared_ptr<Group> group = find_group(name, kDevice);
  // A graph holds one rank's weights, so in another place it would give a wrong sum.
  const int64_t size = call.attribute<int64_t>("size"), rank = call.attribute<int64_t>("rank");
  require_value(size == group->place.size && rank == group->place.rank, "the node is for rank ", rank, " of ",
                size, " in the group '", name, "', and this process is rank ", group->place.rank, " of ",
                group->place.size);
  if (const std::string failure = group_failure(); !failure.empty()) throw RuntimeError(failure);
  group->sum(call.input("x"), call.output("y").data, context);
}

}  // namespace

static Op all_reduce_op() {
  return {
      .name = "AllReduce",
      // `after` is never read. It is the result of the all-reduce before, so that all ranks keep one order.
      .inputs = {{"x", floats()}, {"after", floats(), kOptional}},
      .outputs = {{"y", like("x")}},
      .attributes = {{"group", std::string(), kRequired},
                     {"size", int64_t{0}, kRequired},
                     {"rank", int64_t{0}, kRequired}},
      .infer = infer_all_reduce,
      .cpu = all_reduce<Device::kCpu>,
      .cuda = ORTOPS_IF_CUDA(all_reduce<Device::kCuda>),
  };
}

const Registered kOps{all_reduce_op};

}  // namespace ortops
