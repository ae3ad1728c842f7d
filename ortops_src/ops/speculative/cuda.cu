// A block for each request, and for EagleMove a thread for each column of a KV cache's slots.
#include "core/cuda/launch.cuh"
#include "ops/speculative/requests.h"

namespace ortops {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

struct PrepareWork : PrepareParams {
  RowCounts* counts;  // [batch]; null where every request has the same
};

__global__ void __launch_bounds__(kThreads) eagle_count_kernel(const PrepareWork p) {
  __shared__ Layers tree;
  take_turn();
  read_layers(p, blockIdx.x, tree);
  if (threadIdx.x == 0) p.counts[blockIdx.x] = row_counts(p, tree);
}

__global__ void __launch_bounds__(kThreads) eagle_prepare_kernel(const PrepareWork p) {
  __shared__ Layers tree;
  const int request = blockIdx.x;
  take_turn();
  read_layers(p, request, tree);
  if (!p.counts) {
    const RowCounts each = row_counts(p, tree);
    return prepare_request(p, request, tree, {request * each.before, request * each.here},
                           p.batch * each.here);
  }
  RowCounts earlier{};
  int all_rows = 0;
  for (int other = threadIdx.x % 32; other < p.batch; other += 32) {
    const RowCounts its = p.counts[other];
    all_rows += its.here;
    if (other < request) earlier.before += its.before, earlier.here += its.here;
  }
  prepare_request(p, request, tree,
                  {__reduce_add_sync(~0u, earlier.before), __reduce_add_sync(~0u, earlier.here)},
                  __reduce_add_sync(~0u, all_rows));
}

__global__ void __launch_bounds__(kThreads) eagle_flatten_kernel(const FlattenParams p) {
  __shared__ Tree tree;
  take_turn();
  flatten_request(p, blockIdx.x, tree);
}

__global__ void __launch_bounds__(kThreads) eagle_accept_kernel(const AcceptParams p) {
  __shared__ Verdict tree;
  take_turn();
  accept_request(p, blockIdx.x, tree);
}

// An entry only moves down, and never onto one that has yet to move.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) eagle_move_kernel(const MoveParams p) {
  constexpr int kAtOnce = 4;
  const int64_t units = p.slot_bytes / sizeof(Unit), index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / units, layer = row / p.batch, request = row % p.batch;
  take_turn();
  const int length = p.lengths[request];
  if (layer >= p.layers || !is_live(length)) return;
  Unit* column = static_cast<Unit*>(p.cache) + layer * p.blocks * p.block_size * units + index % units;
  bool goes_on = true;
  int previous = -1;
  for (int64_t first = 0; goes_on; first += kAtOnce) {
    int nodes[kAtOnce];
    int64_t targets[kAtOnce];  // -1 for a node that stays
    Unit held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      nodes[i] = first + i < p.depth ? p.path[request * p.depth + first + i] : -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; previous = nodes[i++]) {
      goes_on &= is_movable(p, length, previous, nodes[i]);
      const bool moves = goes_on && nodes[i] != first + i;
      const int64_t source = moves ? place_of(p, request, int64_t{length} + nodes[i]) : -1;
      targets[i] = source >= 0 ? place_of(p, request, length + first + i) : -1;
      if (targets[i] >= 0) held[i] = column[source * units];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (targets[i] >= 0) column[targets[i] * units] = held[i];
    }
  }
}

template <typename Unit>
void launch_move(const MoveParams& p, cudaStream_t stream) {
  launch(eagle_move_kernel<Unit>, ceil_div(p.layers * p.batch * (p.slot_bytes / sizeof(Unit)), kThreads),
         kThreads, stream, p, 0, Start::kEarly);
}

}  // namespace

void eagle_prepare_cuda(const PrepareParams& p, Context& context) {
  PrepareWork work{p};
  if (!p.is_dynamic && p.batch > 1) {
    work.counts = static_cast<RowCounts*>(context.scratch(p.batch * sizeof(RowCounts)));
    launch(eagle_count_kernel, p.batch, kThreads, stream_of(context), work, 0, Start::kEarly);
  }
  launch(eagle_prepare_kernel, p.batch, kThreads, stream_of(context), work, 0, Start::kEarly);
}

void eagle_flatten_cuda(const FlattenParams& p, Context& context) {
  launch(eagle_flatten_kernel, p.batch, kThreads, stream_of(context), p, 0, Start::kEarly);
}

void eagle_accept_cuda(const AcceptParams& p, Context& context) {
  launch(eagle_accept_kernel, p.batch, kThreads, stream_of(context), p, 0, Start::kEarly);
}

void eagle_move_cuda(const MoveParams& p, Context& context) {
  const cudaStream_t stream = stream_of(context);
  if (p.cache != p.old_cache) {
    check(cudaMemcpyAsync(p.cache, p.old_cache, p.layers * p.layer_bytes(), cudaMemcpyDeviceToDevice, stream),
          "copying the KV cache");
  }
  if (!p.batch) return;
  aligned_to_16(p.cache) && p.slot_bytes % 16 == 0 ? launch_move<uint4>(p, stream)
                                                   : launch_move<uint16_t>(p, stream);
}

}  // namespace ortops
