// Chooses how a matrix's rows are spread over threads, for the kernels that are built on row.cuh.
#pragma once

#include <algorithm>
#include <bit>

#include "core/cuda/launch.cuh"
#include "core/cuda/row.cuh"
#include "core/row_count.h"

namespace ortops::cuda {

constexpr int kMaxRowThreads = 1024;

// Whether all of the block's rows lie past the count, if there is one.
__device__ __forceinline__ bool block_is_unused(const int32_t* row_count, int64_t rows) {
  return row_count && int64_t{blockIdx.x} * blockDim.y >= rows_in_use(row_count, rows);
}

// A row that is not held gets `most` threads.
template <typename Share>
dim3 block_for_rows(int cols, int most = kMaxRowThreads) {
  const int packs = std::max(Share::packs_in(cols), 1);
  const unsigned needed = Share::kHeld > 0 ? ceil_div(packs, Share::kHeld) : std::min(packs, most);
  const unsigned per_row = Share::kHeld == 1 && !Share::kIsRagged && needed < 32
                               ? std::bit_ceil(needed)
                               : ceil_div(needed, Share::kLanes) * Share::kLanes;
  return {per_row, per_row <= 32 ? 128 / per_row : 1};
}

// `kernel` is compiled for Share. Its parameters have `rows` and `cols`.
template <typename Share, typename Params>
void launch_rows(void (*kernel)(Params), cudaStream_t stream, const Params& p, Start start = Start::kInTurn) {
  const dim3 threads = block_for_rows<Share>(p.cols);
  launch(kernel, ceil_div(p.rows, threads.y), threads, stream, p, 0, start);
}

template <int kWidth, bool kRagged, int kMatrices, typename Body>
void dispatch_packed_rows(int64_t rows, int cols, Body body) {
  const auto holding = [&]<int kHeld>() { body.template operator()<RowShare<kWidth, kHeld, kRagged>>(); };
  const int packs = RowShare<kWidth, 0, kRagged>::packs_in(cols);
  if (packs > 4 * kMaxRowThreads) return holding.template operator()<0>();

  // An input that cannot fill the GPU is bound by latency, so it gets a thread for each pack.
  const bool small =
      rows * packs <= int64_t{kMaxRowThreads} * device_attribute(cudaDevAttrMultiProcessorCount);
  if (packs <= (small ? kMaxRowThreads : 32)) return holding.template operator()<1>();

  if constexpr (kMatrices > 1) {
    if (packs <= 2 * kMaxRowThreads) return holding.template operator()<2>();
  } else {
    // Places past the row's end cost instructions too, so take the layout that has fewer.
    const auto places = [&](int held) { return ceil_div(packs, 32 * held) * held; };
    if (packs <= kMaxRowThreads && places(3) < places(4)) return holding.template operator()<3>();
  }
  holding.template operator()<4>();
}

// Calls body.template operator()<Share>() with the RowShare for rows of T. `aligned` says that the kernel's
// tensors start on 16-byte boundaries. The kernel holds a row each of kMatrices.
template <typename T, int kMatrices = 1, typename Body>
void dispatch_rows(int64_t rows, int cols, bool aligned, Body body) {
  constexpr int kWidth = kFullPack<T>;
  if (aligned && cols % kWidth == 0) return dispatch_packed_rows<kWidth, false, kMatrices>(rows, cols, body);
  if (cols <= 128) return body.template operator()<RowShare<1, 16, false, 8>>();  // four rows share a warp
  if (aligned) return dispatch_packed_rows<kWidth, true, kMatrices>(rows, cols, body);
  cols <= 16 * kMaxRowThreads ? body.template operator()<RowShare<1, 16>>()
                              : body.template operator()<RowShare<1, 0>>();
}

// How many rows ahead a block asks L2 for: a sixteenth of it. At a fifth, lines are evicted before their use,
// and a kernel loses 15%.
inline int rows_to_prefetch(int64_t bytes_read_per_row) {
  return ceil_div(device_attribute(cudaDevAttrL2CacheSize) / 16, std::max<int64_t>(bytes_read_per_row, 1));
}

}  // namespace ortops::cuda
