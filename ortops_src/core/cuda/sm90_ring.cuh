// How the warps of a Hopper kernel hand work to each other: a producer-consumer pipeline, and ping-pong.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "core/cuda/fragment.cuh"
#include "core/cuda/shared_memory.cuh"

namespace ortops::cuda {

// CUTLASS's barriers and fences do not tell the compiler that they order ordinary accesses too.
template <typename Sync>
__device__ __forceinline__ void in_order(Sync sync) {
  asm volatile("" ::: "memory");
  sync();
  asm volatile("" ::: "memory");
}

// Between a thread's loads from a buffer and its release to TMA. A barrier's arrival can overtake
// loads that are still queued, and the next copy would then replace what they read.
__device__ __forceinline__ void finish_shared_loads() {
  in_order([] { cutlass::arch::fence_view_async_shared(); });
}

// Between a thread's stores to a buffer and the barrier after which TMA or wgmma reads it.
__device__ __forceinline__ void publish_shared_stores() { finish_shared_loads(); }

class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) { state_.init(arrivals); }
  __device__ __forceinline__ void arrive() {
    in_order([&] { state_.arrive(); });
  }
  __device__ __forceinline__ void expect(int bytes) {
    in_order([&] { state_.expect_transaction(bytes); });
  }
  __device__ __forceinline__ void arrive_and_expect(int bytes) {
    in_order([&] { state_.arrive_and_expect_tx(bytes); });
  }
  __device__ __forceinline__ void wait(unsigned parity) {
    in_order([&] { state_.wait(parity); });
  }

 private:
  cutlass::arch::ClusterTransactionBarrier state_;
};

constexpr int kWarpgroupThreads = 128;  // a warpgroup: four warps, which run a wgmma together

// Barriers for kStages buffers that a producer fills in turn. Items are numbered from 0, and item n takes the
// buffer n % kStages.
template <unsigned kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  __device__ void init(int releases) {
    for (int i = 0; i < kStages; ++i) full[i].init(1), empty[i].init(releases);
  }

  __device__ __forceinline__ Barrier& full_of(unsigned item) { return full[item % kStages]; }
  __device__ __forceinline__ Barrier& empty_of(unsigned item) { return empty[item % kStages]; }

  __device__ __forceinline__ void wait_for_room(unsigned item) { empty_of(item).wait(~(item / kStages) % 2); }
  __device__ __forceinline__ void wait_for_release(unsigned item) { wait_for_room(item + kStages); }
  __device__ __forceinline__ void wait_for_data(unsigned item) { full_of(item).wait(item / kStages % 2); }

  // By each thread that has read the item. racecheck cannot follow one lane that speaks for its warp.
  __device__ __forceinline__ void release(unsigned item) { empty_of(item).arrive(); }

  // Once for each warp, for an item that only wgmma has read.
  __device__ __forceinline__ void release_operand(unsigned item) {
    if (is_first_lane()) release(item);
  }
};

// A consumer's place in a ring. Its barriers are reached by an address that is worked out once.
template <unsigned kStages>
class RingCursor {
 public:
  __device__ __forceinline__ explicit RingCursor(Ring<kStages>& ring)
      : ring_(pinned(shared_address(&ring))) {}

  // Gives the next item's stage, once it has arrived.
  __device__ __forceinline__ unsigned acquire() {
    const unsigned stage = stage_;
    shared_at<Ring<kStages>>(ring_).full[stage].wait(parity_);
    if (++stage_ == kStages) stage_ = 0, parity_ ^= 1;
    return stage;
  }

  __device__ __forceinline__ void release(unsigned stage) const {
    shared_at<Ring<kStages>>(ring_).empty[stage].arrive();
  }

 private:
  const uint32_t ring_;
  unsigned stage_ = 0, parity_ = 0;
};

// The first kGroups warpgroups of a block take a resource in turn. With kThreads = 32, each warp does so only
// with the same warp of the other warpgroups, whose scheduler it shares. The last pass() needs a wait() too.
template <int kGroups, int kThreads>
class Turns {
 public:
  __device__ Turns() : mine_(warp_index() / (kThreads / 32)) {
    if (mine_ + kInGroup >= kTakers) pass();
  }

  __device__ __forceinline__ void wait() const {
    if (kGroups > 1) cutlass::arch::NamedBarrier::sync(2 * kThreads, mine_);
  }

  __device__ __forceinline__ void pass() const {
    if (kGroups > 1) cutlass::arch::NamedBarrier::arrive(2 * kThreads, (mine_ + kInGroup) % kTakers);
  }

 private:
  static constexpr unsigned kInGroup = kWarpgroupThreads / kThreads, kTakers = kGroups * kInGroup;
  static_assert(kTakers <= 8, "CUTLASS keeps the other barriers");
  unsigned mine_;
};

}  // namespace ortops::cuda
