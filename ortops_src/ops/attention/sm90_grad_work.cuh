// What the Hopper backward kernel's warps share: its parameters, its tiles, and the steps between them.
#pragma once

#include "core/cuda/sm90_tiles.cuh"
#include "ops/attention/sm90_grad_scores.cuh"

namespace ortops::cuda::sm90 {

// Tiles of keys, by their numbers in the sequence. Every one of them adds to a tile of queries' dq, in order.
struct alignas(8) KeySpan {
  int begin, end;
};

struct GradPipeline : GradWork {
  KeySpan* spans;             // by Schedule::index_of
  int* turns;                 // [span, unit]: the tile of keys that may add next
  unsigned* tickets;          // the next tile of keys to take
  float* tile_facts;          // [span, kRowFacts, query], so that TMA can load them; kMean is negated
  float* dq_sums;             // [panel, rows, kPanelCols], as in SumChunk
  int parts;                  // of each group of heads; by_key has a head for each
  Tokens dk_parts, dv_parts;  // in fp32, if there are several
  TensorMap q_map, k_map, v_map, dy_map;  // [batch, head, token, column]
};

// A block has two consumer warpgroups and a producer warpgroup. Each consumer has 64 keys of its own. dk and
// dv of a wide head do not fit its registers, so there both have the same keys, half of the scores' queries,
// and half of the columns of dk and dv.
template <typename Element, GradOptions kOptionKind, int kPaddedDim>
struct GradTiling {
  using T = Element;
  static constexpr GradOptions kOptions = kOptionKind;
  static constexpr bool kPlain = kOptions == GradOptions::kPlain, kWide = kPaddedDim > 128;
  static constexpr int kDim = kPaddedDim, kPanels = kDim / kPanelCols;
  static constexpr int kSlabs = kDim == 64 ? 2 : 1;  // of 64 queries, so that each consumer has a chunk of dq
  static constexpr int kKeys = kWide ? 64 : 128, kQueries = 64 * kSlabs;
  static constexpr int kUnits = kSlabs * kPanels / 2;  // of a step: pairs of chunks
  static constexpr bool kHoldsKeys = kDim == 64;       // and values, in registers
  static constexpr unsigned kKeyStages = kHoldsKeys ? 2 : 1, kDyStages = kWide ? 1 : 2;
  // A step's q is needed a turn before its dy, and a turn after it.
  static constexpr unsigned kQueryStages = kDim == 128 ? 3 : kDyStages;
  static constexpr int kConsumers = 2 * kWarpgroupThreads, kThreads = kConsumers + kWarpgroupThreads;

  // A consumer's. Its GEMMs hold 208 at head size 128, and with fewer than 240 ptxas would serialise them.
  static constexpr int kRegisters = kDim == 128 ? 240 : kDim == 64 && kPlain ? 224 : 232;

  // Where a consumer's chunk of a unit lies in the step's dq.
  static __device__ __forceinline__ int chunk_row(int group) { return kSlabs == 2 ? 64 * group : 0; }
  static __device__ __forceinline__ int chunk_panel(unsigned unit, int group) {
    return kSlabs == 2 ? 0 : unit % kUnits * 2 + group;
  }
};

// A tile of keys that some query sees.
template <int kKeys>
struct GradTask {
  QueryTile tile;  // of by_key, so its queries are the keys
  Sequence sequence;
  int kv_head;
  Bits<kKeys> seen;
  int steps;  // 0 ends the kernel
};

// A tile of one head's queries for the latest task.
struct alignas(16) GradStep {
  enum Flag {
    kMasked = 1,     // some score does not count
    kOverruns = 2,   // into the next packed sequence
    kStartsSum = 4,  // of dq
    kEndsSum = 8,
    kStop = 16,  // with nothing else
  };
  int64_t row;  // of its first query, as in row_index
  int flags, head, query, rows;
  int key_tile, span;
};

// As start_box, for bytes that are adjacent, and that start and end on 16-byte boundaries.
__device__ __forceinline__ void start_bytes(const void* from, Barrier& arrival, void* to, int bytes) {
  cute::SM90_BULK_COPY_G2S::copy(from, reinterpret_cast<uint64_t*>(&arrival), to, bytes);
}

// 64 queries by a panel's columns. A row's pairs of columns are swizzled, to spread over the banks.
struct alignas(1024) SumChunk {
  float2 pairs[64][kPanelCols / 2];

  __device__ __forceinline__ float2& at(int warp_row, int half, int eight) {
    return pairs[warp_row + fragment_row(half)][4 * (eight ^ fragment_row(0) % 4) + threadIdx.x % 4];
  }
};

template <typename Tile>
struct GradShared {
  using T = typename Tile::T;
  static constexpr unsigned kRecords = 4;

  Panel<T, Tile::kKeys> k[Tile::kKeyStages][Tile::kPanels], v[Tile::kPanels];
  Panel<T, Tile::kQueries> q[Tile::kQueryStages][Tile::kPanels], dy[Tile::kDyStages][Tile::kPanels];
  // [key, query]: each slab's gradients, and for a wide head then the weights.
  Panel<T, Tile::kKeys> scores[Tile::kSlabs + Tile::kWide];
  SumChunk chunks[2][2];  // [unit, consumer]
  alignas(16) float facts[Tile::kQueryStages][kRowFacts<Tile::kPlain>][Tile::kQueries];

  PhiloxKeys dropout_keys;

  Ring<Tile::kKeyStages> keys;       // by task
  Ring<1> values;                    // by task
  Ring<Tile::kQueryStages> queries;  // by step, with the facts
  Ring<Tile::kDyStages> upstream;    // by step
  Ring<kRecords> records;            // by step, for the adders
  Ring<2> sums;  // by unit: an adder hands out its chunks, and the consumers give them back

  // A record outlives its tile's buffer by at least one more.
  GradTask<Tile::kKeys> tasks[kRecords];
  GradStep steps[kRecords];

  __device__ __forceinline__ GradTask<Tile::kKeys>& task(unsigned index) { return tasks[index % kRecords]; }
  __device__ __forceinline__ GradStep& step(unsigned index) { return steps[index % kRecords]; }
};

}  // namespace ortops::cuda::sm90
