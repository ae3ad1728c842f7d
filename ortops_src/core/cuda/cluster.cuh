// Clusters of blocks, for kernels that are also compiled for GPUs without them.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"

namespace ortops::cuda {

// The most blocks that a cluster of this kernel can have: 1 without clusters, and up to 8.
template <typename Params>
int largest_cluster(void (*kernel)(Params), dim3 threads, int shared_bytes) {
  if (!uses_sm90_kernels() || attributes_of(kernel).ptxVersion < 90) return 1;
  allow_all_shared_memory(kernel);
  const cudaLaunchConfig_t config{
      .gridDim = 8, .blockDim = threads, .dynamicSmemBytes = size_t(shared_bytes)};
  int blocks;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config), "querying the kernel");
  return std::clamp(blocks, 1, 8);
}

// Counts the bytes that a block receives from its cluster. It is in shared memory, and is used once.
class Inbox {
 public:
  // Every thread of the cluster calls this. Then all of its blocks run, and may send.
  __device__ __forceinline__ void open(int bytes) {
#if __CUDA_ARCH__ >= 900
    const uint32_t barrier = shared_address(this);
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
    __syncthreads();  // the init is a whole warp's instruction, which racecheck takes for a race without this
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
              barrier),
          "r"(bytes)
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  // To the same place in the block `rank`. Unlike a plain store, this needs no fence.
  __device__ __forceinline__ void send(unsigned rank, float4* place, float4 value) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            in_block(rank, place)),
        "r"(in_block(rank, this)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
#endif
  }

  __device__ __forceinline__ void send(unsigned rank, float2* place, float2 value) {
#if __CUDA_ARCH__ >= 900
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
                     in_block(rank, place)),
                 "r"(in_block(rank, this)), "f"(value.x), "f"(value.y)
                 : "memory");
#endif
  }

  __device__ __forceinline__ void wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared.b64 full, [%0], 0; @!full bra again; }" ::
            "r"(shared_address(this))
        : "memory");
#endif
  }

 private:
  static __device__ __forceinline__ uint32_t in_block(unsigned rank, const void* mine) {
    uint32_t address = shared_address(mine);
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
    return address;
  }

  uint64_t barrier_;
};

}  // namespace ortops::cuda
