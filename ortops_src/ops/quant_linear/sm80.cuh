// The generic kernel of QuantLinear: a block for each tile, on cp.async and mma.sync. It takes any size.
#pragma once

#include "core/cuda/shared_memory.cuh"
#include "core/cuda/tile_order.cuh"
#include "core/row_count.h"
#include "ops/quant_linear/epilogue.cuh"

namespace ortops::cuda::quant_linear::sm80 {

// Four warps down and kAcross across, each with kSlices x 16 rows, and kWarpHalf columns of each half.
template <typename Narrow, int kSliceCount, int kAcross, int kWarpHalfCols, int kStageCount>
struct Tiling {
  using Q = Narrow;
  static constexpr int kSlices = kSliceCount, kWarpHalf = kWarpHalfCols, kStages = kStageCount;
  static constexpr int kRows = 64 * kSlices, kHalf = kAcross * kWarpHalf, kThreads = 128 * kAcross;
};

constexpr int kStepTerms = 128;

// A step's rows of x, and then the weight's. A row's packs are swizzled by its index, for the banks.
template <typename Tile>
struct Stage {
  uint4 packs[Tile::kRows + 2 * Tile::kHalf][kStepTerms / 16];

  __device__ __forceinline__ uint4& at(int row, int pack) { return packs[row][pack ^ row % 8]; }

  __device__ __forceinline__ Square<__half> read_square(int lane_row, int lane_pack) {
    Square<__half> square;
    uint32_t* w = square.words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(shared_address(&at(lane_row, lane_pack)))
                 : "memory");
    return square;
  }
};

struct Work {
  TiledGemm gemm;
  bool rows_are_packs;  // each row of both operands starts on a 16-byte boundary
};

// A thread's share of the copies of kRows rows of an operand. Past k they give zeros. Rows from `end` on are
// left as they are, as nothing that is written depends on them.
template <int kRows, typename Tile>
class RowFeeder {
  static constexpr int kRowStep = Tile::kThreads / 8;
  static_assert(kRowStep % 8 == 0, "a thread's packs must be swizzled alike");

 public:
  __device__ RowFeeder(const Work& work, Stage<Tile>& first_stage, int to, const void* data, int64_t first,
                       int64_t end)
      : k_(work.gemm.k),
        rows_left_(min(end - first, int64_t{kRows}) - threadIdx.x / 8),
        from_(static_cast<const uint8_t*>(data) + (first + threadIdx.x / 8) * k_ + threadIdx.x % 8 * 16),
        to_(shared_address(&first_stage.at(to + threadIdx.x / 8, threadIdx.x % 8))) {}

  // `terms` is how many of its 16 this thread has. Each call takes the next step.
  __device__ __forceinline__ void start(int stage, int terms, bool rows_are_packs) {
    const auto place = [&](int i) -> uint32_t {
      return to_ + stage * sizeof(Stage<Tile>) + i * kRowStep * kStepTerms;
    };
    if (rows_are_packs) {
      unrolled<kRows / kRowStep>([&](int i) {
        asm volatile(
            "{ .reg .pred on, skip; setp.lt.s32 on, %2, %3; setp.le.s32 skip, %4, 0;"
            "@on cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(place(i)),
            "l"(from_ + i * kRowStep * k_), "r"(i * kRowStep), "r"(rows_left_), "r"(terms)
            : "memory");
      });
    } else {
#pragma unroll 1
      for (int i = 0; i * kRowStep < rows_left_; ++i) {
#pragma unroll 4
        for (int j = 0; j < 16; ++j)
          shared_at<uint8_t>(place(i) + j) = j < terms ? __ldcg(from_ + i * kRowStep * k_ + j) : 0;
      }
    }
    from_ += kStepTerms;
  }

 private:
  int64_t k_;
  int rows_left_;
  const uint8_t* from_;
  uint32_t to_;
};

template <typename Tile>
using Sums = Fragment<2 * Tile::kWarpHalf, SumOf<typename Tile::Q>>[Tile::kSlices];

// A warp's part of a step. `top` and `left` are its place in the tile.
template <typename Tile>
__device__ __forceinline__ void multiply(Stage<Tile>& stage, int top, int left, Sums<Tile>& sums) {
  const int lane = threadIdx.x % 32;
  // fp8 needs registers for its parts of the sums.
#pragma unroll(std::is_same_v<typename Tile::Q, int8_t> || Tile::kSlices == 1 ? 4 : 1)
  for (int part = 0; part < kStepTerms / 32; ++part) {
    Square<__half> x[Tile::kSlices];
    unrolled<Tile::kSlices>(
        [&](int slice) { x[slice] = stage.read_square(top + 16 * slice + lane % 16, 2 * part + lane / 16); });
    unrolled<2 * Tile::kWarpHalf / 16>([&](int i) {
      const int first =
          Tile::kRows + 16 * i / Tile::kWarpHalf * Tile::kHalf + left + 16 * i % Tile::kWarpHalf;
      const Square<__half> weights =
          stage.read_square(first + lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2);
      unrolled<2 * Tile::kSlices>([&](int j) {
        mma_8bit(sums[j / 2].values[2 * i + j % 2], x[j / 2].words, weights.words + j % 2 * 2);
      });
    });
  }
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 2) quant_linear_kernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(128) uint4 generic_memory[];
  auto* stages = reinterpret_cast<Stage<Tile>*>(generic_memory);
  const TiledGemm& p = work.gemm;
  take_turn();
  const int64_t rows = rows_in_use(p.row_count, p.m);
  const TileOrder<Tile::kRows> order(rows, p.across);
  if (blockIdx.x >= order.count()) return;
  const uint2 place = order.place(blockIdx.x);
  const int64_t first_row = int64_t{place.y} * Tile::kRows;
  const Halves halves = p.halves_of(place.x, Tile::kHalf);

  const unsigned steps = ceil_div(p.k, kStepTerms);
  RowFeeder<Tile::kRows, Tile> x(work, *stages, 0, p.x, first_row, rows);
  RowFeeder<Tile::kHalf, Tile> first(work, *stages, Tile::kRows, p.weight, halves.first, p.y_cols),
      second(work, *stages, Tile::kRows + Tile::kHalf, p.weight, halves.second, p.n);
  const auto start = [&](unsigned step) {
    if (step < steps) {
      const int stage = step % Tile::kStages,
                terms = min(int(p.k) - int(step * kStepTerms + threadIdx.x % 8 * 16), 16);
      x.start(stage, terms, work.rows_are_packs);
      first.start(stage, terms, work.rows_are_packs);
      second.start(stage, terms, work.rows_are_packs);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
#pragma unroll 1
  for (int step = 0; step < Tile::kStages - 1; ++step) start(step);

  const int warp = threadIdx.x / 32, top = warp % 4 * 16 * Tile::kSlices, left = warp / 4 * Tile::kWarpHalf;
  const Halves mine{halves.first + left, halves.second + left};
  unrolled<Tile::kSlices>(
      [&](int slice) { p.prefetch<Tile::kWarpHalf>(first_row + top + 16 * slice, mine); });
  Sums<Tile> sums = {};
#pragma unroll 1
  for (unsigned step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Tile::kStages - 2) : "memory");
    __syncthreads();
    start(step + Tile::kStages - 1);
    if (first_row + top < rows) multiply(stages[step % Tile::kStages], top, left, sums);
  }
  __syncthreads();

  using Result = Strip<Tile::kWarpHalf>;
  auto& staging = reinterpret_cast<typename Result::Staging*>(generic_memory)[warp];
  unrolled<Tile::kSlices>(
      [&](int slice) { Result(p, first_row + top + 16 * slice, rows, mine).write(sums[slice], staging); });
}

template <typename Tile>
void launch_tiles(const QuantLinearParams& p, cudaStream_t stream) {
  constexpr int kSharedBytes = Tile::kStages * sizeof(Stage<Tile>);
  static_assert(kSharedBytes <= kPortableSharedBytes);
  const auto kernel = quant_linear_kernel<Tile>;
  if (p.operand_dtype == DType::kFloat8E4M3) require_fp8(kernel);
  const Work work{TiledGemm(p, Tile::kHalf), p.k % 16 == 0 && aligned_to_16(p.x, p.weight)};
  launch(kernel, ceil_div(p.m, Tile::kRows) * work.gemm.across, Tile::kThreads, stream, work, kSharedBytes,
         Start::kEarly);
}

}  // namespace ortops::cuda::quant_linear::sm80
