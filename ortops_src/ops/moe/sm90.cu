// The grouped GEMM on Hopper. Weights of 8 bits widen in the consumers' registers. The gather lets it start
// only once all before the gather has ended, so only the loads of x wait for the earlier kernel.
#include "core/cuda/sm90_gemm.cuh"
#include "ops/moe/grouped.cuh"

namespace ortops::cuda::moe {
namespace {

constexpr int kPlaces = 128;  // of a tile
using Block = Roles<2, 40>;

// A tile takes the least width that holds its places, as that of its box of x and of its MMAs.
constexpr int kWidthCount = 5;
constexpr __host__ __device__ int width_at(int index) { return index ? 32 * index : 16; }
__device__ __forceinline__ int width_index_of(const GemmTile& tile) {
  return tile.rows_left() <= 16 ? 0 : (min(tile.rows_left(), kPlaces) + 31) / 32;
}
static_assert(width_at(kWidthCount - 1) == kPlaces && kPlaces <= kSparePlaces);

struct Work {
  TensorMap weight_map;  // which counts in pairs of bytes
  TensorMap x_maps[kWidthCount];
  GroupedGemm gemm;
  unsigned steps;  // of each tile
};

// With kAbreast = 1 the warpgroups take tiles in ping-pong. With 2 they take adjacent tiles at once and share
// x, which saves a quarter of the loads, and overlaps no epilogue. A step has 128 bytes of each weight row.
template <typename Element, typename Weight, int kAbreastCount>
struct Shared {
  using T = Element;
  using W = Weight;
  static constexpr int kAbreast = kAbreastCount, kPanels = sizeof(T) / sizeof(W);  // the latter of x
  static constexpr unsigned kStages = 12 / (kAbreast + kPanels);

  struct Stage {
    Panel<W, 2 * kSliceRows> weights[kAbreast];
    Panel<T, kPlaces> x[kPanels];
  } stages[kStages];
  Panel<T, kPlaces> staging[Block::kGroups];
  Ring<kStages> ring;

  // One of the tiles that the scheduler's tile stands for.
  static __device__ GemmTile part_of(GemmTile tile, int part) {
    tile.across = tile.across * kAbreast + part;
    return tile;
  }
};

// One thread starts a tile's loads. For the block's first, the weight fills the ring before x is there.
template <typename Memory>
__device__ __forceinline__ void load_tile(const Work& work, Memory& shared, const GemmTile& tile,
                                          unsigned first) {
  constexpr int kPanels = Memory::kPanels, kSlices = 2 * Memory::kAbreast;
  const GroupedGemm& p = work.gemm;
  const int width = width_index_of(tile),
            bytes = (kSlices * kSliceRows + kPanels * width_at(width)) * 2 * kPanelCols;
  int rows[kSlices];
  unrolled<kSlices>(
      [&](int i) { rows[i] = p.weight_row(tile, i % 2, p.col_of(shared.part_of(tile, i / 2), i % 2)); });
  // A weight that is read once should not push x out of L2.
  const uint64_t eviction = tile.group.rows <= kPlaces ? kEarlyEviction : kNormalEviction;
  const auto start_weight = [&](int step) {
    auto& weights = shared.stages[(first + step) % shared.kStages].weights;
    Barrier& arrival = shared.ring.full_of(first + step);
    shared.ring.wait_for_room(first + step);
    arrival.arrive_and_expect(bytes);
    unrolled<kSlices>([&](int i) {
      start_box(eviction, work.weight_map, arrival, weights[i / 2].packs[i % 2 * kSliceRows],
                step * kPanelCols, rows[i]);
    });
  };

  const int early = first ? 0 : min(work.steps, shared.kStages);
#pragma unroll 1
  for (int step = 0; step < early; ++step) start_weight(step);
  if (early) wait_for_earlier_kernel();
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    if (step >= early) start_weight(step);
    unrolled<kPanels>([&](int panel) {
      start_box(work.x_maps[width], shared.ring.full_of(first + step),
                &shared.stages[(first + step) % shared.kStages].x[panel],
                (step * kPanels + panel) * kPanelCols, tile.row);
    });
  }
}

// The scheduler takes a whole warp.
template <typename Memory>
__device__ __forceinline__ void produce(const Work& work, Memory& shared) {
  if (warp_index() != Block::kWarps) return;
  auto tiles = scheduler_of<kPlaces>(work.gemm, Memory::kAbreast);
  for (unsigned turn = 0; tiles.has(turn); ++turn) {
    const GemmTile tile = tiles.at(turn);
    if (Block::is_loader()) load_tile(work, shared, tile, turn * work.steps);
    __syncwarp();
  }
  wait_for_earlier_kernel();  // also without a tile, as the next kernel waits for this one alone
}

// Starts the wgmmas of a quarter of the stage. More codes at once would not fit the registers.
template <typename T, typename W, int kCols, typename Stage>
__device__ __forceinline__ void start_widened(Stage& stage, int quarter, int warp,
                                              Fragment<kPlaces> (&sums)[2], bool adds) {
  Square<T> squares[2][2];  // by 16 terms, and by slice
  unrolled<16>([&](int i) {
    const int sixteen = i / 8, slice = i / 4 % 2, word = i % 4;
    const int row = slice * kSliceRows + 16 * warp + fragment_row(word % 2);
    const auto* pairs = reinterpret_cast<const uint16_t*>(&stage.weights[0].at(row, 2 * quarter + sixteen));
    squares[sixteen][slice].words[word] = widened_pair<T, W>(pairs[word / 2 * 4 + threadIdx.x % 4]).words[0];
  });
  const auto own = [&](int slice) -> auto& { return reinterpret_cast<Fragment<kCols>&>(sums[slice]); };
  unrolled<16>([&](int i) { cute::warpgroup_fence_operand(squares[i / 8][i / 4 % 2].words[i % 4]); });
  unrolled<2>([&](int slice) { pin(own(slice)); });
  begin_wgmma();
  unrolled<4>([&](int i) {
    const Operand x = Operand(&stage.x[quarter / 2]).moved(quarter % 2 * 64 + i / 2 * 32);
    Wgmma<T, kCols>::times_transposed(squares[i / 2][i % 2], x, own(i % 2), adds || i >= 2);
  });
  commit_wgmma();
}

// The tile's first kCols places.
template <int kCols, typename Memory, typename Turns>
__device__ __forceinline__ void multiply(Memory& shared, unsigned first, unsigned end, int warp,
                                         Fragment<kPlaces> (&sums)[2], Turns turns) {
  using T = typename Memory::T;
  using W = typename Memory::W;
  start_steps(shared.ring, first, end, [&](unsigned item) {
    auto& stage = shared.stages[item % shared.kStages];
    if constexpr (std::is_same_v<T, W>) {
      start_panel<T, kCols, 2>(Operand(&stage.weights[warp / 4 % Memory::kAbreast]), Operand(stage.x), sums,
                               item != first);
    } else {
      unrolled<4>([&](int quarter) {
        start_widened<T, W, kCols>(stage, quarter, warp % 4, sums, quarter || item != first);
        quarter < 3 ? wait_for_wgmma<1>() : wait_for_wgmma<0>();  // or ptxas serialises all of them
      });
    }
  });
  turns.pass();
  finish_steps(shared.ring, end);
  unrolled<2>([&](int slice) { pin(reinterpret_cast<Fragment<kCols>&>(sums[slice])); });
}

// The warpgroup transposes a slice through its panel, and writes whole lines of y.
template <typename T>
__device__ __forceinline__ void write_slice(const GroupedGemm& p, const GemmTile& tile, int col,
                                            Fragment<kPlaces>& sums, Panel<T, kPlaces>& staging, int warp) {
  const auto meet = [&] {
    in_order([&] { cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, Block::kGroups + warp / 4); });
  };
  meet();
  unrolled<kPlaces / 16>([&](int i) {
    if (16 * i < tile.rows_left()) staging.write_transposed(16 * i, warp % 4, square_of<T>(sums, i));
  });
  meet();
  const int row = threadIdx.x % kWarpgroupThreads / 8, pack = threadIdx.x % 8;
  T* to = static_cast<T*>(p.y) + int64_t{tile.row + row} * p.y_cols() + col + 8 * pack;
  const int rows = col + 8 * pack < p.y_cols() ? tile.rows_left() - row : 0;
  unrolled<kPlaces / 16>([&](int i) {
    if (16 * i < rows)
      *reinterpret_cast<uint4*>(to + int64_t{16} * i * p.y_cols()) = staging.at(row + 16 * i, pack);
  });
}

template <typename Memory>
__device__ __forceinline__ void consume(const Work& work, Memory& shared, int warp) {
  const GroupedGemm& p = work.gemm;
  auto tiles = scheduler_of<kPlaces>(p, Memory::kAbreast);
  constexpr int kTakers = Block::kGroups / Memory::kAbreast;
  take_tiles_in_turn<kTakers>(
      tiles, work.steps, warp % (4 * kTakers), [&](GemmTile tile, unsigned first, auto turns) {
        tile = shared.part_of(tile, warp / 4 % Memory::kAbreast);
        const Epilogue<typename Memory::T> epilogue(p, tile, warp % 4 * 16);
        const unsigned end = first + work.steps;
        Fragment<kPlaces> sums[2] = {};
        turns.wait();
        [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
          const int index = width_index_of(tile);
          ((index == kIndex && (multiply<width_at(kIndex)>(shared, first, end, warp, sums, turns), true)) ||
           ...);
        }(std::make_integer_sequence<int, kWidthCount>());
        epilogue.apply(sums, tile.rows_left());
        write_slice(p, tile, p.col_of(tile, 0), sums[0], shared.staging[warp / 4], warp);
        if (!p.gated) write_slice(p, tile, p.col_of(tile, 1), sums[1], shared.staging[warp / 4], warp);
      });
}

template <typename Memory>
__global__ void __launch_bounds__(Block::kThreads, 1)
    moe_gemm_sm90_kernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) uint4 moe_memory[];
  auto& shared = *reinterpret_cast<Memory*>(moe_memory);
  see_ended_kernels();
  open_ring(shared.ring, 4 * Memory::kAbreast, work.weight_map, work.x_maps[0]);
  __syncthreads();
  allow_early_start();
  Block::run([&] { produce(work, shared); }, [&](int warp) { consume(work, shared, warp); });
}

template <typename Memory>
void launch_tiles(const GroupedGemm& p, cudaStream_t stream) {
  static_assert(sizeof(Memory) <= 227 << 10);
  const int64_t pairs = int64_t{p.layer.terms} * sizeof(typename Memory::W) / 2;
  Work work{tensor_map(p.layer.weight, pairs, {{int64_t{p.experts} * p.layer.rows, pairs, kSliceRows}})};
  for (int i = 0; i < kWidthCount; ++i)
    work.x_maps[i] = tensor_map(p.x, p.layer.terms, {{p.places + kSparePlaces, p.layer.terms, width_at(i)}});
  work.gemm = p, work.steps = ceil_div(pairs, kPanelCols);
  launch_persistent(moe_gemm_sm90_kernel<Memory>, p.most_tiles(kPlaces), Block::kThreads, sizeof(Memory),
                    work, stream);
}

// Where the MMAs set the pace, and k is so long that the epilogue hardly counts.
bool suits_two_abreast(const GroupedGemm& p) { return p.places >= 256 * p.experts && p.layer.terms > 2048; }

template <typename T>
void launch_grouped(const GroupedGemm& p, cudaStream_t stream) {
  if (!p.layer.scale && suits_two_abreast(p)) return launch_tiles<Shared<T, T, 2>>(p, stream);
  dispatch_weight<T>(p.weight_dtype, [&]<typename W>() { launch_tiles<Shared<T, W, 1>>(p, stream); });
}

}  // namespace

void grouped_gemm_sm90(const GroupedGemm& p, cudaStream_t stream) {
  p.dtype == DType::kFloat16 ? launch_grouped<__half>(p, stream) : launch_grouped<__nv_bfloat16>(p, stream);
}

}  // namespace ortops::cuda::moe
