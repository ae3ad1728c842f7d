// The generic kernel for few rows. Each warp copies its own share of the weight to a ring with cp.async, so a
// held x needs no barrier between steps. Without dependent launch all of the kernel's start is exposed, so
// its first instructions send for the weight.
#include "ops/few_rows/division.cuh"
#include "ops/few_rows/input.cuh"
#include "ops/few_rows/multiplier.cuh"

namespace ortops::cuda::few_rows {
namespace {

constexpr int kMostStages = 4;

// A pass's first row of the weight in one half, and how many the weight has from there on.
__device__ __forceinline__ int2 rows_of_half(const Work& p, int pass, int half) {
  const int col = pass * p.pass_cols + (p.gated ? 0 : half * p.half_rows);
  return {col + (p.gated ? half * p.y_cols : 0), p.y_cols - col};
}

// The norm's weight comes first, as no MMA can start without it. Then 1 KiB of each of the block's first
// 16 rows; much more would hold up x.
__device__ __forceinline__ void prefetch(const Work& p) {
  const int norm_bytes = p.norm_weight ? p.x_pairs << 1 + p.norm_is_fp32 : 0;
  if (const int at = threadIdx.x * kLineBytes; at < norm_bytes)
    prefetch_to_l2(static_cast<const char*>(p.norm_weight) + at);
  const auto [first, count] = rows_of_half(p, blockIdx.x, threadIdx.x / 64);
  const int row = threadIdx.x / 8 % 8, at = threadIdx.x % 8 * kLineBytes, row_bytes = 2 * p.weight_pairs;
  if (threadIdx.x < 128 && row < count && at < row_bytes)
    prefetch_to_l2(static_cast<const char*>(p.weight) + int64_t{first + row} * row_bytes + at);
}

// A warp's part of the ring. Eight lanes copy a line, so a lane has two rows of each half.
template <typename Form>
class WarpRing {
 public:
  int steps_left;

  __device__ __forceinline__ WarpRing(const Work& p, uint32_t memory, int row_warp, int k_warp)
      : steps_left(steps_of_block(p)),
        p(p),
        memory(memory),
        row(8 * row_warp + threadIdx.x % 32 / 8),
        k_warp(k_warp) {}

  __device__ __forceinline__ void fill() {
#pragma unroll 1
    for (int i = 0; i < p.stages; ++i) refill();
  }

  __device__ __forceinline__ uint32_t acquire() const {
    wait_for_copies<kMostStages - 1, 0>(p.stages - 1);
    sync();
    return next.stage * p.stage_bytes;
  }

  __device__ __forceinline__ void release() {
    sync();
    refill();
    --steps_left;
  }

 private:
  // Among the warps that share a panel of x.
  __device__ __forceinline__ void sync() const {
    Form::kHoldsX ? __syncwarp() : sync_warps(kFirstFreeBarrier + k_warp, p.row_warps);
  }

  __device__ __forceinline__ void refill() {
    if (next.pass < p.passes) unrolled<Form::kDepth>([&](int i) { start_panel(Form::kDepth * k_warp + i); });
    commit_copies();
    next.advance(p);
  }

  __device__ __forceinline__ void start_panel(int panel) const {
    const uint32_t stage = memory + next.stage * p.stage_bytes;
    const int pack = threadIdx.x % 8, row_bytes = 2 * p.weight_pairs;
    const int at = (next.step * p.step_panels + panel) * kLineBytes + 16 * pack;
    unrolled<4>([&](int i) {
      const auto [first, count] = rows_of_half(p, next.pass, i / 2);
      const int mine = row + i % 2 * 4, line = (2 * panel + i / 2) * p.half_rows + mine;
      start_streamed_pack(stage + pack_offset(line, pack, line),
                          static_cast<const char*>(p.weight) + at + int64_t{first + mine} * row_bytes,
                          mine < min(count, p.half_rows), at < row_bytes);
    });
    if constexpr (!Form::kHoldsX) {
#pragma unroll 1
      for (int first = row; first < p.rows; first += 8 * p.row_warps) {
        unrolled<2>([&](int i) {
          const int mine = first + 4 * i;
          start_pack(stage + p.x_offset + pack_offset(panel * 8 * Form::kGroups + mine, pack, mine),
                     static_cast<const char*>(p.x) + at + int64_t{mine} * row_bytes, mine < p.rows,
                     at < row_bytes);
        });
      }
    }
  }

  const Work& p;
  const uint32_t memory;
  const int row, k_warp;
  Cursor next;  // to be copied. Once the ring is full, its stage is that of the oldest step
};

template <typename Form>
__global__ void __launch_bounds__(32 * kWarps, 2) few_rows_sm80_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(128) char warp_rings[];
  prefetch(p);
  const uint32_t memory = shared_address(warp_rings);
  const int k_warp = warp_index() / p.row_warps, row_warp = warp_index() % p.row_warps;
  const bool multiplies = k_warp < p.k_warps;
  WarpRing<Form> ring(p, memory, row_warp, k_warp);
  take_turn();
  if constexpr (Form::kHoldsX) {
    // x is asked for first, or it would queue behind the weight.
    HeldInput<typename Form::T, typename Form::Q> input(p, memory);
    input.start_reading();
    input.start_norm_weight();
    if (multiplies) ring.fill();
    Output<Form> output(p, memory, row_warp, k_warp);
    output.read_row_scales();
    output.read_addends();
    MultiplierOf<Form> multiplier(p, memory, row_warp, k_warp);
    if constexpr (Form::kUnpacks) multiplier.start();
    input.finish_norm_weight();
    input.template finish_reading<kMostStages>(multiplies ? p.stages : 0);
    output.take_held_row_scales();
    if constexpr (Form::kUnpacks) multiplier.finish_start();
    if (multiplies) multiplier.run(ring, output);
  } else if (multiplies) {
    ring.fill();
    Output<Form> output(p, memory, row_warp, k_warp);
    output.read_row_scales();
    output.read_addends();
    Multiplier<Form>(p, memory, row_warp, k_warp).run(ring, output);
  }
}

template <typename Form>
void launch_form(Work work, cudaStream_t stream) {
  const auto kernel = few_rows_sm80_kernel<Form>;
  if (work.operand_dtype == DType::kFloat8E4M3) require_fp8(kernel);
  // Fewer warps take smaller steps, two of which must fit.
  int blocks, shared_bytes, warps = kWarps;
  do {
    blocks = divide<Form>(work, warps--);
    shared_bytes = lay_out<Form>(work, blocks, kPortableSharedBytes - sizeof(RowStatistics), kMostStages);
  } while (shared_bytes > kPortableSharedBytes);
  prefer_shared_memory_to_l1(kernel);
  launch(kernel, blocks, 32 * kWarps, stream, work, shared_bytes, Start::kEarly);
}

}  // namespace

void launch_sm80(const Work& work, cudaStream_t stream) {
  dispatch_form<kMostGenericRows>(work, [&]<typename Form>() { launch_form<Form>(work, stream); });
}

}  // namespace ortops::cuda::few_rows
