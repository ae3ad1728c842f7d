// The skeleton of the Hopper GEMMs: 16-bit, 8-bit and grouped. A producer fills a ring of stages, each with
// one step of k, and warpgroups of consumers multiply them. The GEMMs differ in their loads and epilogues.
#pragma once

#include "core/cuda/sm90_tiles.cuh"
#include "core/cuda/tile_order.cuh"

namespace ortops::cuda {

// A block's consumer warpgroups come first, and then its producer. With kProducerRegisters, the producer
// keeps so many and gives the others to the consumers, which only a whole warpgroup can do. At the launch, a
// thread of each warpgroup has kRegisters between them.
template <int kGroupCount, int kProducerRegisters, bool kHasProducerGroup = (kProducerRegisters > 0),
          int kRegisters = 512>
struct Roles {
  static constexpr int kGroups = kGroupCount, kWarps = 4 * kGroups;
  static constexpr int kThreads = 32 * kWarps + (kHasProducerGroup ? kWarpgroupThreads : 32);

  // Calls produce() in each thread of the producer, and consume(warp) in all others.
  template <typename Produce, typename Consume>
  static __device__ __forceinline__ void run(Produce produce, Consume consume) {
    if (const int warp = warp_index(); warp >= kWarps) {
      if constexpr (kProducerRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      produce();
    } else {
      if constexpr (kProducerRegisters > 0)
        cutlass::arch::warpgroup_reg_alloc<(kRegisters - kProducerRegisters) / kGroups / 8 * 8>();
      consume(warp);
    }
  }

  // The one thread of the producer that starts TMA loads.
  static __device__ __forceinline__ bool is_loader() {
    return warp_index() == kWarps && cute::elect_one_sync();
  }
};

// A __syncthreads() must follow.
template <unsigned kStages, typename... Maps>
__device__ __forceinline__ void open_ring(Ring<kStages>& ring, int releases, const Maps&... maps) {
  if (threadIdx.x) return;
  (cute::prefetch_tma_descriptor(&maps), ...);
  ring.init(releases);
  cutlass::arch::fence_barrier_init();
}

// Calls start(item) for each of a tile's steps, which commits that step's wgmmas. They overlap the wait for
// the next step, and the last one's are still running at the end.
template <unsigned kStages, typename Start>
__device__ __forceinline__ void start_steps(Ring<kStages>& ring, unsigned first, unsigned end, Start start) {
  unsigned item = first;
#pragma unroll 1  // or ptxas serialises the wgmmas
  do {
    ring.wait_for_data(item);
    start(item);
    wait_for_wgmma<1>();
    if (item != first) ring.release_operand(item - 1);
  } while (++item != end);
}

template <unsigned kStages>
__device__ __forceinline__ void finish_steps(Ring<kStages>& ring, unsigned end) {
  wait_for_wgmma<0>();
  ring.release_operand(end - 1);
}

// Starts one step's wgmmas: kSlices x 64 rows of `a` by kCols of `b`, over a panel's width.
template <typename T, int kCols, int kSlices, typename Sums>
__device__ __forceinline__ void start_panel(Operand a, Operand b, Sums* sums, bool adds) {
  const auto own = [&](int slice) -> auto& {
    return reinterpret_cast<Fragment<kCols, SumOf<T>>&>(sums[slice]);
  };
  unrolled<kSlices>([&](int slice) { pin(own(slice)); });
  begin_wgmma();
  unrolled<4 * kSlices>([&](int i) {
    const int slice = i % kSlices, bytes = i / kSlices * 32;
    Wgmma<T, kCols>::times_transposed(a.down(64 * slice).moved(bytes), b.moved(bytes), own(slice),
                                      adds || bytes);
  });
  commit_wgmma();
}

// Ping-pong: warpgroups take tiles in turn, so that one's epilogue overlaps the other's MMAs. Calls
// take(tile, first item, turns) for each of a warpgroup's tiles, which multiplies between turns.wait() and
// turns.pass().
template <int kGroups, typename Scheduler, typename Take>
__device__ __forceinline__ void take_tiles_in_turn(Scheduler& tiles, unsigned steps, int warp, Take take) {
  const Turns<kGroups, kWarpgroupThreads> turns;
  unsigned turn = warp / 4;
  for (; tiles.has(turn); turn += kGroups) take(tiles.at(turn), turn * steps, turns);
  if (turn == 0 || tiles.has(turn - 1)) turns.wait();  // for the last pass
}

// A block for each multiprocessor, or for each tile if those are fewer.
template <typename Work>
void launch_persistent(void (*kernel)(Work), int64_t tiles, int threads, int shared_bytes, const Work& work,
                       cudaStream_t stream) {
  const int64_t blocks = std::min<int64_t>(tiles, device_attribute(cudaDevAttrMultiProcessorCount));
  launch(kernel, blocks, threads, stream, work, shared_bytes, Start::kEarly);
}

}  // namespace ortops::cuda
