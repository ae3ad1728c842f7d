// A block's dot products with rows of 4-bit codes. An item is two halves of eight adjacent rows, and a unit
// is one chunk of an item. Each warp streams an equal run of the units through a ring of its own.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "core/cuda/sixteen_bit.cuh"
#include "ops/weight_only/unpacking.cuh"

namespace ortops::cuda::moe {

// Each half's first row, which is a multiple of 8.
struct ItemRows {
  int expert, first, second;
};

// By half. The lanes of a quad have one row's four packs, so each has scales of its own.
struct alignas(16) UnitStage {
  uint4 packs[2][32];
  uint16_t scales[2][4][8];
  uint8_t zero_points[2][4][8];
};

// rows_of(item) gives its ItemRows.
template <typename T, int kWarps, int kMostStages, typename RowsOf>
class CodeStream {
  using Format = weight_only::Format;
  static constexpr int kChunkCols = weight_only::kChunkCols;

 public:
  // Starts the first copies. `ring` has `stages` for each warp, and `sums` is [items + kWarps, 16].
  __device__ __forceinline__ CodeStream(const QuantizedWeight& weight, UnitStage* ring, int stages,
                                        float* sums, int items, RowsOf rows_of)
      : weight(weight),
        ring_(ring + threadIdx.x / 32 * stages),
        sums_(sums),
        stages_(stages),
        chunks_((weight.cols + kChunkCols - 1) / kChunkCols),
        units_each_((items * chunks_ + kWarps - 1) / kWarps),
        rows_of_(rows_of) {
    const int first = threadIdx.x / 32 * units_each_;
    used_ = {first / chunks_, first % chunks_, min(units_each_, items * chunks_ - first)}, fetched_ = used_;
    aim();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) fetch(ring_[stage]);
  }

  // x_of(item) is in shared memory. A __syncthreads() must follow.
  template <typename XOf>
  __device__ __forceinline__ void run(XOf x_of) {
    int stage = 0;
    while (used_.left > 0) {
      const int item = used_.item;
      const T* x = x_of(item);
      float sums[2][4] = {};
#pragma unroll 1
      do {
        wait_for_copies<kMostStages - 1, 1>(stages_ - 1);
        __syncwarp();
        weight.kind == Codes::kFp4 ? multiply<Format::kFp4>(ring_[stage], x, sums)
                                   : multiply<Format::kInt4ByPack>(ring_[stage], x, sums);
        __syncwarp();
        fetch(ring_[stage]);
        stage = stage + 1 == stages_ ? 0 : stage + 1;
      } while (!advance(used_) && used_.left > 0);
      // The runs are in order, so no two have the same sum of item and warp.
      float* mine = sums_ + (item + threadIdx.x / 32) * 16 + fragment_row(0);
      if (fragment_col() == 0)
        unrolled<2>([&](int half) { mine[8 * half] = sums[0][2 * half] + sums[1][2 * half]; });
    }
  }

  // `row` counts over both halves.
  __device__ __forceinline__ float total(int item, int row) const {
    float sum = 0;
    for (int warp = item * chunks_ / units_each_; warp * units_each_ < (item + 1) * chunks_; ++warp)
      sum += sums_[(item + warp) * 16 + row];
    return sum;
  }

 private:
  struct Place {
    int item, chunk, left;  // the last counts units
  };

  // Gives whether that ended an item.
  __device__ __forceinline__ bool advance(Place& place) const {
    --place.left;
    if (++place.chunk < chunks_) return false;
    return place.chunk = 0, ++place.item, true;
  }

  __device__ __forceinline__ void aim() {
    if (fetched_.left > 0) rows_ = rows_of_(fetched_.item);
  }

  // Lanes 0 to 7 also bring the scales, and 8 to 15 the zero points.
  __device__ __forceinline__ void fetch(UnitStage& to) {
    if (fetched_.left > 0) {
      const int lane = threadIdx.x % 32, pack = lane % 4,
                col = fetched_.chunk * kChunkCols + pack * kPackCodes;
      const auto row_of = [&](int half) { return half ? rows_.second : rows_.first; };
      const auto exists = [&](int half) { return (col < weight.cols) & (row_of(half) < weight.rows); };
      unrolled<2>([&](int half) {
        const int64_t row = rows_.expert * weight.rows + row_of(half) + lane / 4;
        start_streamed_pack(shared_address(&to.packs[half][lane]),
                            static_cast<const char*>(weight.codes) + row * weight.row_bytes() + col / 2, true,
                            exists(half));
      });
      const int half = lane / 4 % 2;
      const int64_t group =
          int64_t{rows_.expert * weight.groups() + (col >> weight.group_shift)} * weight.rows + row_of(half);
      start_pack(shared_address(to.scales[half][pack]), static_cast<const T*>(weight.scale) + group, lane < 8,
                 exists(half));
      if (lane / 8 == 1 && weight.zero_point && exists(half))
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to.zero_points[half][pack])),
            "l"(weight.zero_point + group)
            : "memory");
      if (advance(fetched_)) aim();
    }
    commit_copies();
  }

  // Every column of the MMAs has the same x, in the order of the lanes' codes.
  template <Format kFormat>
  __device__ __forceinline__ void multiply(const UnitStage& from, const T* x, float (&sums)[2][4]) const {
    const int lane = threadIdx.x % 32, pack = lane % 4, col = used_.chunk * kChunkCols + pack * kPackCodes;
    Pack<uint32_t, 4> codes[2];
    uint32_t groups[2];
    unrolled<2>([&](int half) {
      codes[half] = __builtin_bit_cast(Pack<uint32_t, 4>, from.packs[half][lane]);
      const uint32_t zero_point =
          weight.zero_point ? from.zero_points[half][pack][lane / 4] : kMiddleZeroPoint;
      groups[half] = weight_only::group_of<T>(from.scales[half][pack][lane / 4], zero_point);
    });
    unrolled<2>([&](int part) {
      Pack<T, 8> weights[4];
      unrolled<4>([&](int i) {
        weights[i] = weight_only::unpacked<T, kFormat>(codes[i % 2].words[2 * part + i / 2], groups[i % 2]);
      });
      unrolled<4>([&](int eight) {
        const Pack values =
            col + 8 * eight < weight.cols ? load_mutable<4>(x + col + 8 * eight + 4 * part) : Pack<T, 4>{};
        const uint32_t a[] = {weights[0].words[eight], weights[1].words[eight], weights[2].words[eight],
                              weights[3].words[eight]};
        mma_16bit<T>(sums[eight % 2], a, values.words);
      });
    });
  }

  const QuantizedWeight& weight;
  UnitStage* const ring_;
  float* const sums_;
  const int stages_, chunks_, units_each_;
  const RowsOf rows_of_;
  Place used_, fetched_;
  ItemRows rows_ = {};  // of the latter
};

}  // namespace ortops::cuda::moe
