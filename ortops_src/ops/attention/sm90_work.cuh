// What the Hopper kernel's warps share: its parameters, its tiles, and the stream of steps between them.
#pragma once

#include "core/cuda/sm90_tiles.cuh"
#include "ops/attention/masking.cuh"

namespace ortops::cuda::sm90 {

enum class Scores {
  kPlain,      // a positive scale
  kAlibi,      // that, and ALiBi
  kTiledBias,  // any scale, and a bias that arrives with k
  kAny,
};

struct Work : AttentionParams {
  TileMask tile_mask;
  Schedule schedule;
  TensorMap q_map, k_map, v_map;  // [batch, head, token, column]
  TensorMap bias_map;             // [batch, head, query, key]
};

// A block has two consumer warpgroups, with 64 queries each, and one producer warpgroup. Heads are padded
// with zeros to kDim columns. Shared memory holds kStages tiles of kKeys keys, and kQueryStages of queries.
template <typename Element, Scores kScoreKind, int kPaddedDim, int kKeyCount, int kStageCount>
struct Tiling {
  using T = Element;
  static constexpr Scores kScores = kScoreKind;
  static constexpr int kDim = kPaddedDim, kPanels = kDim / kPanelCols, kKeys = kKeyCount;
  static constexpr unsigned kStages = kStageCount, kQueryStages = kDim <= 128 ? 2 : 1;
  static constexpr int kGroups = 2, kRows = 64 * kGroups, kWarps = 4 * kGroups;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroupThreads;
};

// A tile of queries that sees some key.
struct Task {
  QueryTile tile;
  TileKeys keys;
  void* y;      // of its first query
  float slope;  // ALiBi's, in the units of q.k
};

// A tile of keys for the latest task.
template <int kKeys>
struct Step {
  enum Flag {
    kFirst = 1,      // of its task
    kLast = 2,       // of its task
    kHidesKeys = 4,  // the same from every query
    kMasked = 8,     // queries differ in what they see
    kStop = 16,      // with nothing else
  };
  int flags;
  int key;
  Bits<kKeys> seen;
  int token, head, batch;  // where its keys and values lie
};

template <typename Tile>
struct Shared {
  using T = typename Tile::T;
  struct KeysAndBias {
    Panel<T, Tile::kKeys> k[Tile::kPanels];
    Panel<T, Tile::kRows> bias[Tile::kKeys / kPanelCols];
  };
  struct KeysAlone {
    Panel<T, Tile::kKeys> k[Tile::kPanels];
  };

  Panel<T, Tile::kRows> q[Tile::kQueryStages][Tile::kPanels];
  std::conditional_t<Tile::kScores == Scores::kTiledBias, KeysAndBias, KeysAlone> stages[Tile::kStages];
  Panel<T, Tile::kKeys> v[Tile::kStages][Tile::kPanels];
  Panel<T, 16> staging[Tile::kWarps];

  Ring<Tile::kQueryStages> queries;      // by task
  Ring<Tile::kStages> keys, values;      // by step
  Barrier values_landed[Tile::kStages];  // before their hidden rows are cleared

  // A record outlives its tile's buffer by up to two more.
  static_assert(Tile::kQueryStages + 2 <= 4 && Tile::kStages + 2 <= 8);
  Task tasks[4];
  Step<Tile::kKeys> steps[8];
  uint32_t unread;  // keeps loads whose only purpose is to fill a cache

  __device__ __forceinline__ Task& task(unsigned index) { return tasks[index % 4]; }
  __device__ __forceinline__ Step<Tile::kKeys>& step(unsigned index) { return steps[index % 8]; }
};

}  // namespace ortops::cuda::sm90
