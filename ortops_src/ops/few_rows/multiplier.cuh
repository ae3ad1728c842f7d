// A warp's MMAs. The weight is mma.sync's first operand.
#pragma once

#include "core/cuda/sixteen_bit.cuh"
#include "ops/few_rows/output.cuh"
#include "ops/few_rows/unpacking_multiplier.cuh"

namespace ortops::cuda::few_rows {

template <typename Form>
class Multiplier {
  using T = typename Form::T;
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
    x_step = pinned(p.step_panels * x_rows * kLineBytes);
  }

  // Takes the block's passes, and writes their results. ring.acquire() waits for the next step, and gives its
  // stage's offset. ring.release() frees that stage.
  template <typename Ring>
  __device__ __forceinline__ void run(Ring& ring, Output<Form>& output) const {
    while (true) {
      Sums<Form> sums[kChains] = {};
#pragma unroll 1
      for (int step = 0; step < p.steps; ++step) {
        const uint32_t offset = ring.acquire();
        unrolled<kDepth>([&](int i) {
          multiply(my_weights[i] + offset, my_x[i] + (Form::kHoldsX ? step * x_step : offset), sums);
        });
        ring.release();
      }
      if constexpr (kChains == 2) unrolled<4>([&](int i) { sums[0][0][i] += sums[1][0][i]; });
      output.write(sums[0], ring.steps_left == 0);
      if (ring.steps_left == 0) break;
      output.read_addends();
    }
  }

 private:
  // One panel. The addresses are the lane's rows for ldmatrix.
  static __device__ __forceinline__ void multiply(uint32_t weights_at, uint32_t x_at,
                                                  Sums<Form> (&sums)[kChains]) {
    Square<T> weights[4];
    unrolled<4>([&](int i) { weights[i] = read_square<T>(weights_at ^ 32 * i); });
    unrolled<2 * kGroups>([&](int index) {
      const int group = index % kGroups, half = index / kGroups;  // of the panel's columns
      const Square<T> x = read_square<T>((x_at ^ 64 * half) + group * 8 * kLineBytes);
      unrolled<2>([&](int i) {
        const uint32_t *a = weights[2 * half + i].words, *b = x.words + 2 * i;
        if constexpr (sizeof(typename Form::Q) == 1) {
          mma_8bit(sums[i % kChains][group], a, b);
        } else {
          mma_16bit<T>(sums[i % kChains][group], a, b);
        }
      });
    });
  }

  const Work& p;
  uint32_t my_weights[kDepth], my_x[kDepth], x_step;
};

template <typename Form>
using MultiplierOf = std::conditional_t<Form::kUnpacks, UnpackingMultiplier<Form>, Multiplier<Form>>;

}  // namespace ortops::cuda::few_rows
