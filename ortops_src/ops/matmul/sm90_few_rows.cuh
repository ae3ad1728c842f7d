// The GEMM for few rows, as in decode, whose time is that of reading the weight. TMA keeps a ring of stages
// full, from before the earlier kernel's end on. The weight is mma.sync's first operand.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "core/cuda/launch.cuh"
#include "ops/matmul/sm90_few_rows_input.cuh"
#include "ops/matmul/sm90_few_rows_output.cuh"

namespace ortops::cuda::few_rows {

// A place in a block's steps, over all of its passes.
struct Cursor {
  int pass = blockIdx.x, step = 0, stage = 0;
  unsigned lap = 0;

  __device__ __forceinline__ void advance(const Work& p) {
    if (++step == p.steps) step = 0, pass += gridDim.x;
    if (++stage == p.stages) stage = 0, ++lap;
  }
};

// One thread starts every copy.
template <typename Form>
__device__ __forceinline__ void produce(const Work& p, Signals& signals, char* memory, int total) {
  // Calls copy(panel of the step, first column, first panel).
  const auto for_copies = [&](const Cursor& at, auto copy) {
    const int first = at.step * p.step_panels;
    if (!copies_by_panel<Form>(p)) return copy(0, 0, first);
#pragma unroll 1
    for (int i = 0; i < p.step_panels; ++i) copy(i, (first + i) * kPanelCols, 0);
  };
  // The weight is read once, and should not push the activations and small caches out of L2.
  const auto start_weights = [&](const Cursor& at) {
    signals.full[at.stage].arrive_and_expect(p.copied_bytes);
    for_copies(at, [&](int i, int col, int panel) {
      start_box(kEarlyEviction, p.weights, signals.full[at.stage],
                memory + at.stage * p.stage_bytes + i * 2 * p.half_rows * kLineBytes, col,
                at.pass * p.pass_cols, 0, panel);
    });
  };
  const auto start_x = [&](const Cursor& at) {
    for_copies(at, [&](int i, int col, int panel) {
      const int offset = at.stage * p.stage_bytes + p.x_offset + i * 8 * Form::kGroups * kLineBytes;
      start_box(p.inputs, signals.full[at.stage], memory + offset, col, 0, panel);
    });
  };

  const int first = min(total, p.stages);
  if (!Form::kHoldsX) cute::prefetch_tma_descriptor(&p.inputs);
  if (!p.starts_early) wait_for_earlier_kernel();
  Cursor at;
#pragma unroll 1
  for (int i = 0; i < first; ++i, at.advance(p)) start_weights(at);
  allow_early_start();
  if (!Form::kHoldsX) {
    wait_for_earlier_kernel();
    Cursor behind;
#pragma unroll 1
    for (int i = 0; i < first; ++i, behind.advance(p)) start_x(behind);
  }
#pragma unroll 1
  for (int i = first; i < total; ++i, at.advance(p)) {
    signals.empty[at.stage].wait(~at.lap % 2);
    start_weights(at);
    if (!Form::kHoldsX) start_x(at);
  }
}

// A warp's MMAs.
template <typename Form>
class Multiplier {
  using T = typename Form::T;
  using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  static constexpr int kGroups = Form::kGroups, kDepth = Form::kDepth;
  static constexpr int kChains = kGroups == 1 ? 2 : 1;  // of sums, as each MMA waits for the one before it

 public:
  __device__ Multiplier(const Work& p, uint32_t memory, int row_warp, int k_warp) : p(p) {
    const int lane = threadIdx.x % 32, x_rows = Form::kHoldsX ? p.rows : 8 * kGroups;
    const int x_row = min(lane % 8, x_rows - 1);
    unrolled<kDepth>([&](int i) {
      const int panel = kDepth * k_warp + i;
      const int line =
          (2 * panel + lane / 8 % 2) * p.half_rows + min(8 * row_warp + lane % 8, p.half_rows - 1);
      my_weights[i] = pinned(memory + pack_offset(line, lane / 16, line));
      my_x[i] = pinned(memory + p.x_offset + pack_offset(panel * x_rows + x_row, lane / 8, x_row));
    });
    x_step = pinned(p.step_panels * x_rows * kLineBytes), signals = pinned(memory + p.signals_offset);
  }

  // `steps_left` counts down over the block's passes.
  __device__ __forceinline__ void take_pass(Sums<Form>& total, int& steps_left) {
    Sums<Form> sums[kChains] = {};
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, --steps_left) {
      shared_at<Signals>(signals).full[stage].wait(parity);
      const uint32_t offset = stage * p.stage_bytes;
      unrolled<kDepth>([&](int i) {
        multiply(my_weights[i] + offset, my_x[i] + (Form::kHoldsX ? step * x_step : offset), sums);
      });
      if (steps_left > p.stages) {
        finish_shared_loads();
        shared_at<Signals>(signals).empty[stage].arrive();
      }
      if (++stage == p.stages) stage = 0, parity ^= 1;
    }
    unrolled<4 * kGroups>([&](int i) { total[i / 4][i % 4] = sums[0][i / 4][i % 4]; });
    if constexpr (kChains == 2) unrolled<4>([&](int i) { total[0][i] += sums[1][0][i]; });
  }

 private:
  static __device__ __forceinline__ Square<T> read_square(uint32_t address) {
    Square<T> square;
    uint32_t* w = square.words;
    cute::SM75_U32x4_LDSM_N::copy(shared_at<cute::uint128_t>(address), w[0], w[1], w[2], w[3]);
    return square;
  }

  // One panel. The addresses are the lane's rows for ldmatrix.
  static __device__ __forceinline__ void multiply(uint32_t weights_at, uint32_t x_at,
                                                  Sums<Form> (&sums)[kChains]) {
    Square<T> weights[4];
    unrolled<4>([&](int i) { weights[i] = read_square(weights_at ^ 32 * i); });
    unrolled<2 * kGroups>([&](int index) {
      const int group = index % kGroups, half = index / kGroups;  // of the panel's columns
      const Square<T> x = read_square((x_at ^ 64 * half) + group * 8 * kLineBytes);
      unrolled<2>([&](int i) {
        const uint32_t *a = weights[2 * half + i].words, *b = x.words + 2 * i;
        auto& s = sums[i % kChains][group];
        if constexpr (sizeof(typename Form::Q) == 1) {
          mma_8bit(s, a, b);
        } else {
          Mma::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], b[0], b[1], s[0], s[1], s[2], s[3]);
        }
      });
    });
  }

  const Work& p;
  uint32_t my_weights[kDepth], my_x[kDepth], x_step, signals;
  unsigned stage = 0, parity = 0;
};

// Few enough that the next kernel's block fits beside this one's, where their shared memory allows.
template <typename Form>
constexpr int kRegisters = sizeof(typename Form::Q) == 1 && Form::kHoldsX ? 96
                           : Form::kGroups <= 2                           ? 80
                           : Form::kGroups == 4                           ? 96
                                                                          : 168;

template <typename Form>
__global__ void __maxnreg__(kRegisters<Form>) few_rows_kernel(const __grid_constant__ Work p) {
  extern __shared__ __align__(1024) char few_rows_memory[];
  Signals& signals = *reinterpret_cast<Signals*>(few_rows_memory + p.signals_offset);
  if (threadIdx.x < p.stages) {
    signals.full[threadIdx.x].init(1);
    signals.empty[threadIdx.x].init(32 * p.row_warps * p.k_warps);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x == 32 * kWarps) cute::prefetch_tma_descriptor(&p.weights);
  int steps_left = pinned((p.passes - blockIdx.x + gridDim.x - 1) / gridDim.x * p.steps);
  __syncthreads();
  if (warp_index() == kWarps) {
    if (cute::elect_one_sync()) produce<Form>(p, signals, few_rows_memory, steps_left);
    return;
  }

  const uint32_t memory = shared_address(few_rows_memory);
  const int k_warp = pinned(warp_index() / p.row_warps), row_warp = warp_index() % p.row_warps;
  Multiplier<Form> multiplier(p, memory, row_warp, k_warp);
  Output<Form> output(p, memory, row_warp, k_warp);
  allow_early_start();
  const auto wait = [&] {
    wait_for_earlier_kernel();
    output.read_row_scales();
    output.read_addends();
  };
  if constexpr (Form::kHoldsX) {
    HeldInput<typename Form::T, typename Form::Q> input(p, memory);
    if (!p.starts_early) wait_for_earlier_kernel();
    input.read_norm_weight();
    wait();
    input.read();
    output.take_held_row_scales();
  } else {
    wait();
  }
  if (k_warp >= p.k_warps) return;
  while (true) {
    Sums<Form> sums;
    multiplier.take_pass(sums, steps_left);
    output.write(sums, steps_left == 0);
    if (steps_left == 0) break;
    output.read_addends();
  }
}

}  // namespace ortops::cuda::few_rows
