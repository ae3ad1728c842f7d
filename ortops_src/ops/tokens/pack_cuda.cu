// PackTokens, with a block for each sequence, and TakeRows.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "core/cuda/launch.cuh"
#include "ops/tokens/tokens.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
using BlockSum = cub::BlockReduce<int, kThreads>;
using BlockScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct PackWork : PackParams {
  int* sizes;  // [batch - 1]: the rows that each sequence takes
};

__global__ void __launch_bounds__(kThreads) count_tokens_kernel(const PackWork p) {
  __shared__ BlockSum::TempStorage storage;
  take_turn();
  int count = 0;
  for (int i = threadIdx.x; i < p.length; i += kThreads)
    count += i == 0 || p.keeps(blockIdx.x * p.length + i);
  count = BlockSum(storage).Sum(count);
  if (threadIdx.x == 0) p.sizes[blockIdx.x] = count;
}

__global__ void __launch_bounds__(kThreads) pack_tokens_kernel(const PackWork p) {
  __shared__ BlockScan::TempStorage storage;
  take_turn();
  const auto scan = [&](int value, int& total) {
    BlockScan(storage).ExclusiveSum(value, value, total);
    __syncthreads();
    return value;
  };
  const int sequence = blockIdx.x, first = sequence * p.length;
  int start = 0;
  for (int i = threadIdx.x; i < sequence; i += kThreads) start += p.sizes[i];
  scan(start, start);

  int end = start;
  if (p.batch) {
    for (int base = 0, kept; base < p.length; base += kThreads, end += kept) {
      const int i = base + threadIdx.x;
      const bool keeps = i < p.length && p.keeps(first + i);
      const int row = end + scan(keeps, kept);
      if (i < p.length) p.places[first + i] = keeps ? row : -1;
      if (keeps) p.sources[row] = first + i;
    }
    const bool hides_first = p.hides_first(sequence);
    if (threadIdx.x == 0) {
      p.starts[sequence] = start, p.key_lengths[sequence] = end - start;
      if (hides_first) p.places[first] = end, p.sources[end] = first;
    }
    end += hides_first;
    // The unused rows are counted from the last: those for this sequence's padding come after the earlier
    // ones'.
    for (int i = first - start + threadIdx.x; i < first + p.length - end; i += kThreads)
      p.sources[p.batch * p.length - 1 - i] = -1;
  }
  if (threadIdx.x == 0 && blockIdx.x == gridDim.x - 1) *p.row_count = p.starts[p.batch] = end;
}

// A warp for each row.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) take_rows_kernel(const TakeParams p) {
  take_turn();
  const int64_t row = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32,
                units = p.row_bytes / sizeof(Unit);
  if (row >= p.rows) return;
  const int64_t index = p.indices[row];
  const bool exists = index >= 0 && index < p.x_rows;
  const Unit* from = static_cast<const Unit*>(p.x) + index * units;
  Unit* to = static_cast<Unit*>(p.y) + row * units;
  for (int64_t first = threadIdx.x % 32; first < units; first += 4 * 32) {
    Unit held[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) held[i] = exists && first + 32 * i < units ? from[first + 32 * i] : Unit{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + 32 * i < units) to[first + 32 * i] = held[i];
    }
  }
}

}  // namespace

void pack_tokens_cuda(const PackParams& p, Context& context) {
  PackWork work{p};
  if (p.batch > 1) {
    work.sizes = static_cast<int*>(context.scratch((p.batch - 1) * sizeof(int)));
    launch(count_tokens_kernel, p.batch - 1, kThreads, stream_of(context), work, 0, Start::kEarly);
  }
  launch(pack_tokens_kernel, std::max(p.batch, 1), kThreads, stream_of(context), work, 0, Start::kEarly);
}

void take_rows_cuda(const TakeParams& p, Context& context) {
  const bool packed = p.row_bytes % 16 == 0 && aligned_to_16(p.x, p.y);
  launch(packed ? take_rows_kernel<uint4> : take_rows_kernel<uint16_t>, ceil_div(p.rows, kThreads / 32),
         kThreads, stream_of(context), p, 0, Start::kEarly);
}

}  // namespace ortops
