// Reads a request's tree on one block, and plans where its rows' tokens go.
#pragma once

#include <cub/block/block_scan.cuh>

#include "ops/eagle/eagle.h"
#include "ops/eagle/rules.h"

namespace ortops::cuda {

struct RequestPlan {
  int rows;    // also counted for a request that failed, so that later ones find theirs
  int kept;    // earlier tokens
  int length;  // with the new tokens; -1 for a request that failed
};

struct RowPlan {
  int count, slot;
};

constexpr int tree_shared_bytes(int nodes) { return 2 * nodes * sizeof(int); }

// Fills a RowPlan for each of the request's rows.
template <int kThreads>
__device__ void plan_request(const EagleParams& p, int request, RequestPlan* plan, RowPlan* row_plans) {
  constexpr int kHasRow = 1 << 16;  // above any count of children, so that one scan adds up both
  static_assert(kMaxTreeNodes < kHasRow);
  extern __shared__ int parents[];  // [nodes], then children [nodes]
  int* children = parents + p.nodes;
  const int kept = p.layer == 0 ? 0 : p.draft_lens[request];
  for (int node = threadIdx.x; node < p.nodes; node += kThreads) parents[node] = -1, children[node] = 0;
  __syncthreads();

  bool failed = false;
  const int32_t* entries = p.paths + request * p.nodes * p.depth;
#pragma unroll 2
  for (int entry = threadIdx.x; entry < p.nodes * p.depth; entry += kThreads) {
    const int column = entry % p.depth;
    const int id = entries[entry], previous = column ? entries[entry - 1] : -1;
    failed |= path_fault(id, previous, column, p.nodes) != nullptr;
    if (id < 0 || previous < 0 || previous >= p.nodes) continue;
    if (column == p.layer + 1) atomicOr(&children[previous], kHasRow);
    if (id >= p.nodes) continue;
    const int earlier = atomicCAS(&parents[id], -1, previous);
    failed |= earlier != -1 && earlier != previous;
    if (earlier == -1 && column == p.layer + 1) atomicAdd(&children[previous], 1);
  }
  __syncthreads();

  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  int total = 0;
  for (int node = threadIdx.x; node - threadIdx.x < p.nodes; node += kThreads) {
    const int mine = node < p.nodes ? children[node] : 0;
    failed |= node < p.nodes && (!is_breadth_first_at(parents, node) || mine % kHasRow > p.vocabulary);
    int before, more;
    Scan(scan).ExclusiveSum(mine, before, more);
    before += total, total += more;
    if (mine) row_plans[before / kHasRow] = {mine % kHasRow, before % kHasRow};
    __syncthreads();
  }
  const int added = total % kHasRow;
  failed = __syncthreads_or(failed || kept < 0 || kept > p.nodes - 1 - added);
  if (threadIdx.x == 0) *plan = {total / kHasRow, kept, failed ? -1 : kept + added};
}

}  // namespace ortops::cuda
