// Hopper's kernel for few rows. TMA keeps a ring of stages full, from before the earlier kernel's end on.
#include "core/cuda/sm90_tiles.cuh"
#include "ops/few_rows/division.cuh"
#include "ops/few_rows/input.cuh"
#include "ops/few_rows/multiplier.cuh"

namespace ortops::cuda::few_rows {
namespace {

static_assert(kLinePairs == kPanelCols);
constexpr int kMostStages = 16;

// A large weight takes a whole multiprocessor's memory. Two of its blocks side by side are far slower.
constexpr int kSharedBytes = 226 << 10;

struct HopperWork : Work {
  TensorMap weights;
  TensorMap inputs;  // unless x is held
};

// They follow the statistics.
struct Signals {
  Barrier full[kMostStages], empty[kMostStages];
};

// A tensor map can count in panels only if they are whole. Otherwise each is a copy of its own.
template <typename Form>
__host__ __device__ __forceinline__ bool copies_by_panel(const Work& p) {
  return (sizeof(typename Form::Q) == 1 || Form::kUnpacks) && p.weight_pairs % kPanelCols != 0;
}

// One thread starts every copy.
template <typename Form>
__device__ __forceinline__ void produce(const HopperWork& p, Signals& signals, char* memory, int total) {
  // Calls copy(panel of the step, first column, first panel).
  const auto for_copies = [&](const Cursor& at, auto copy) {
    const int first = at.step * p.step_panels;
    if (!copies_by_panel<Form>(p)) return copy(0, 0, first);
#pragma unroll 1
    for (int i = 0; i < p.step_panels; ++i) copy(i, (first + i) * kPanelCols, 0);
  };
  // The weight is read once, and should not push the activations and small caches out of L2.
  const auto start_weights = [&](const Cursor& at) {
    // A pass beyond the weight only holds its multiprocessor, and TMA is slow to fill in zeros.
    const int row = Form::kUnpacks && at.pass * p.pass_cols >= p.y_cols ? 0 : at.pass * p.pass_cols;
    signals.full[at.stage].arrive_and_expect(p.copied_bytes);
    for_copies(at, [&](int i, int col, int panel) {
      start_box(kEarlyEviction, p.weights, signals.full[at.stage],
                memory + at.stage * p.stage_bytes + i * 2 * p.half_rows * kLineBytes, col, row, 0, panel);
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

// The ring, for a warp that multiplies.
struct RingReader {
  const Work& p;
  const uint32_t signals;
  int steps_left;
  unsigned stage = 0, parity = 0;

  __device__ __forceinline__ uint32_t acquire() const {
    shared_at<Signals>(signals).full[stage].wait(parity);
    return stage * p.stage_bytes;
  }

  __device__ __forceinline__ void release() {
    if (steps_left-- > p.stages) {
      finish_shared_loads();
      shared_at<Signals>(signals).empty[stage].arrive();
    }
    if (++stage == p.stages) stage = 0, parity ^= 1;
  }
};

// Few enough that the next kernel's block fits beside this one's, where their shared memory allows.
template <typename Form>
constexpr int kRegisters = Form::kUnpacks || (sizeof(typename Form::Q) == 1 && Form::kHoldsX) ? 96
                           : Form::kGroups <= 2                                               ? 80
                           : Form::kGroups == 4                                               ? 96
                                                                                              : 168;

// After the warps that multiply comes one that starts the TMA loads.
template <typename Form>
__global__ void __maxnreg__(kRegisters<Form>) few_rows_kernel(const __grid_constant__ HopperWork p) {
  extern __shared__ __align__(1024) char few_rows_memory[];
  Signals& signals =
      *reinterpret_cast<Signals*>(few_rows_memory + p.statistics_offset + sizeof(RowStatistics));
  if (threadIdx.x < p.stages) {
    signals.full[threadIdx.x].init(1);
    signals.empty[threadIdx.x].init(32 * p.row_warps * p.k_warps);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x == 32 * kWarps) cute::prefetch_tma_descriptor(&p.weights);
  const int steps = pinned(steps_of_block(p));
  __syncthreads();
  if (warp_index() == kWarps) {
    if (cute::elect_one_sync()) produce<Form>(p, signals, few_rows_memory, steps);
    return;
  }

  const uint32_t memory = shared_address(few_rows_memory);
  const int k_warp = pinned(warp_index() / p.row_warps), row_warp = warp_index() % p.row_warps;
  MultiplierOf<Form> multiplier(p, memory, row_warp, k_warp);
  RingReader ring{p, pinned(shared_address(&signals)), steps};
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
    input.start_norm_weight();
    input.finish_norm_weight();
    if constexpr (Form::kUnpacks) multiplier.start();
    wait();
    input.start_reading();
    if constexpr (Form::kUnpacks) multiplier.finish_start();
    input.finish_reading();
    output.take_held_row_scales();
  } else {
    wait();
  }
  if (k_warp < p.k_warps) multiplier.run(ring, output);
}

// A 4-bit GEMM is so short that its ring should fill while the kernel before it runs, so each takes about
// half of a multiprocessor's memory. But two blocks of one kernel must never meet there, or it takes twice as
// long. An MLP's GEMMs follow another one at once: if that has a block on every multiprocessor, each has room
// for just one of theirs. All others take a little more than half. Gives the bytes, and sets the blocks.
template <typename Form>
int lay_out_in_halves(Work& work, int& blocks) {
  constexpr int kUnderHalf = 111 << 10, kOverHalf = 114 << 10;
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const auto bytes_in = [&](int room) -> int {
    return lay_out<Form>(work, blocks, room - 1024, kMostStages) + sizeof(Signals);
  };
  if (4 * blocks < 3 * multiprocessors) return bytes_in(kSharedBytes);
  blocks = multiprocessors, work.passes = std::max(work.passes, blocks);
  const bool is_of_mlp = work.gated || work.x_pairs > 2 * work.y_cols;
  const bool is_vocabulary = !work.gated && work.y_cols > 30000;
  if (const int room = is_of_mlp ? kUnderHalf : kOverHalf;
      work.rows <= 2 && !is_vocabulary && bytes_in(room) <= room)
    return is_of_mlp ? bytes_in(room) : room;
  return std::max(bytes_in(kSharedBytes), kOverHalf);
}

template <typename Form>
void launch_form(HopperWork work, cudaStream_t stream) {
  int blocks = divide<Form>(work);
  const int shared_bytes = Form::kUnpacks
                               ? lay_out_in_halves<Form>(work, blocks)
                               : lay_out<Form>(work, blocks, kSharedBytes, kMostStages) + sizeof(Signals);
  const bool by_panel = copies_by_panel<Form>(work);
  const int64_t pairs = work.weight_pairs, cols = by_panel ? pairs : kPanelCols;
  const MapAxis panels{pairs / cols, cols, by_panel ? 1 : work.step_panels};
  const int halves = work.gated ? 2 : 1;
  work.weights =
      tensor_map(work.weight, cols,
                 {{work.y_cols, pairs, work.pass_cols}, {halves, work.y_cols * pairs, halves}, panels});
  if (!Form::kHoldsX) work.inputs = tensor_map(work.x, cols, {{work.rows, pairs, 8 * Form::kGroups}, panels});
  const auto kernel = few_rows_kernel<Form>;
  prefer_shared_memory_to_l1(kernel);
  launch(kernel, blocks, 32 * (kWarps + 1), stream, work, shared_bytes, Start::kEarly);
}

}  // namespace

void launch_sm90(const Work& work, cudaStream_t stream) {
  dispatch_form<kMostRows<__half>>(work, [&]<typename Form>() { launch_form<Form>({work}, stream); });
}

}  // namespace ortops::cuda::few_rows
