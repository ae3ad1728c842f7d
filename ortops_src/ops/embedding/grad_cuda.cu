// The tokens are sorted by their rows, so that each row has a run of them. A frequent id would leave one
// thread with a long sum, so a run's later chunks are added up first, each on its own. Ids outside the table
// are skipped.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "core/cuda/launch.cuh"
#include "core/cuda/pack.cuh"
#include "ops/embedding/embedding.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 256, kChunk = 32;

struct Work : EmbeddingGradParams {
  unsigned *sorted_rows, *sorted_tokens;  // [tokens]
  int2* runs;                             // [rows]: where each begins and ends, or zeros
  float* chunk_sums;                      // [chunks, cols], of the part that continues a run
};

// A thread's item, and its first column there.
template <int kWidth>
struct Share {
  __device__ explicit Share(int cols) {
    const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    item = index / (cols / kWidth), col = index % (cols / kWidth) * kWidth;
  }
  int64_t item;
  int col;
};

__global__ void __launch_bounds__(kThreads) list_tokens_kernel(const Work p) {
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token < p.tokens) p.sorted_rows[token] = p.row_of(token), p.sorted_tokens[token] = token;
}

__global__ void __launch_bounds__(kThreads) bound_runs_kernel(const Work p) {
  const int place = blockIdx.x * kThreads + threadIdx.x;
  if (place >= p.tokens) return;
  const unsigned row = p.sorted_rows[place];
  if (row == p.rows) return;
  if (place == 0 || p.sorted_rows[place - 1] != row) p.runs[row].x = place;
  if (place + 1 == p.tokens || p.sorted_rows[place + 1] != row) p.runs[row].y = place + 1;
}

// Of a run's tokens from `begin` to the end of that chunk.
template <typename T, int kWidth>
__device__ __forceinline__ Floats<kWidth> sum_in_chunk(const Work& p, int begin, int run_end, int col) {
  const int end = min(run_end, (begin / kChunk + 1) * kChunk);
  Floats<kWidth> sum{};
#pragma unroll 4
  for (int place = begin; place < end; ++place)
    sum +=
        to_floats(load<kWidth>(static_cast<const T*>(p.dy) + int64_t{p.sorted_tokens[place]} * p.cols + col));
  return sum;
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) sum_chunks_kernel(const Work p) {
  const auto [chunk, col] = Share<kWidth>(p.cols);
  if (chunk * kChunk >= p.tokens) return;
  const int begin = chunk * kChunk;
  const unsigned row = p.sorted_rows[begin];
  if (row == p.rows || p.runs[row].x == begin) return;
  store(p.chunk_sums + chunk * p.cols + col,
        to_pack<float>(sum_in_chunk<T, kWidth>(p, begin, p.runs[row].y, col)));
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) embedding_grad_kernel(const Work p) {
  const auto [row, col] = Share<kWidth>(p.cols);
  if (row >= p.rows) return;
  Pack<T, kWidth> residual{};
  if (p.residual) residual = load<kWidth>(static_cast<const T*>(p.residual) + row * p.cols + col);
  const int2 run = p.runs[row];
  Floats<kWidth> sum = sum_in_chunk<T, kWidth>(p, run.x, run.y, col);
#pragma unroll 4
  for (int chunk = run.x / kChunk + 1; chunk * kChunk < run.y; ++chunk)
    sum += to_floats(load<kWidth>(p.chunk_sums + int64_t{chunk} * p.cols + col));
  store(static_cast<T*>(p.dtable) + row * p.cols + col, to_pack<T>(sum += to_floats(residual)));
}

// Fills sorted_rows, sorted_tokens and runs.
void sort_tokens(Work& p, Context& context) {
  const cudaStream_t stream = stream_of(context);
  const auto two_lists = [&] {
    auto* first = static_cast<unsigned*>(context.scratch(2 * sizeof(unsigned) * p.tokens));
    return cub::DoubleBuffer(first, first + p.tokens);
  };
  cub::DoubleBuffer<unsigned> rows = two_lists(), tokens = two_lists();
  const auto launch_on_lists = [&](auto kernel) {
    p.sorted_rows = rows.Current(), p.sorted_tokens = tokens.Current();
    launch(kernel, ceil_div(p.tokens, kThreads), kThreads, stream, p);
  };
  size_t bytes = 0;
  const auto sort = [&](void* memory) {  // it is stable
    const int bits = std::bit_width(static_cast<unsigned>(p.rows));
    check(cub::DeviceRadixSort::SortPairs(memory, bytes, rows, tokens, p.tokens, 0, bits, stream),
          "sorting the ids");
  };
  launch_on_lists(list_tokens_kernel);
  sort(nullptr);
  sort(context.scratch(bytes));
  launch_on_lists(bound_runs_kernel);
}

template <typename T, int kWidth>
void launch_sums(Work p, Context& context) {
  const auto launch_for = [&](auto kernel, int64_t items) {
    launch(kernel, ceil_div(items * (p.cols / kWidth), kThreads), kThreads, stream_of(context), p);
  };
  if (const int64_t chunks = ceil_div(p.tokens, kChunk); chunks > 1) {
    p.chunk_sums = static_cast<float*>(context.scratch(chunks * p.cols * sizeof(float)));
    launch_for(sum_chunks_kernel<T, kWidth>, chunks);
  }
  launch_for(embedding_grad_kernel<T, kWidth>, p.rows);
}

}  // namespace

void embedding_grad_cuda(const EmbeddingGradParams& p, Context& context) {
  Work work{p};
  work.runs = static_cast<int2*>(context.scratch(p.rows * sizeof(int2)));
  check(cudaMemsetAsync(work.runs, 0, p.rows * sizeof(int2), stream_of(context)), "zeroing the runs");
  if (p.tokens) sort_tokens(work, context);
  dispatch_float(p.dtype, [&]<typename T>() {
    const bool packed = p.cols % kFullPack<T> == 0 && aligned_to_16(p.dy, p.residual, p.dtable);
    packed ? launch_sums<T, kFullPack<T>>(work, context) : launch_sums<T, 1>(work, context);
  });
}

}  // namespace ortops
