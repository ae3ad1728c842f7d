// What Hopper's and the generic kernel in tiles share. The weight's rows are the MMAs' rows, and x's rows
// (tokens) their columns. A tile has two halves of 128 weight rows: adjacent ones, or the gate's and the up
// rows. Each of eight warps has 16 rows of both halves, for all of the tile's tokens.
#pragma once

#include "core/cuda/tile_order.cuh"
#include "core/row_count.h"
#include "ops/activation/for_16_bits.cuh"
#include "ops/weight_only/tiled_gemm.h"
#include "ops/weight_only/unpacking.cuh"

namespace ortops::cuda::weight_only {

constexpr int kHalfRows = 128, kTileWarps = 8;

struct TileWork : TiledGemm {
  Format format;
  bool has_pairs;     // y has an even number of columns, and it and its addends are aligned
  int most_tokens;    // that the kernel takes in a tile
  int tokens;         // of a tile. A dense layer may have fewer
  int across;         // tiles
  int chunks, lines;  // of a row
  int splits;         // of the lines, among blocks
  float* shares;      // [splits, rows, across, 2, kHalfRows], for a second kernel to finish; or null

  // With the most ragged tiles that any routing gives.
  int64_t most_tiles() const {
    const int64_t used = std::min(experts, rows);
    return (used + (rows - used) / tokens) * across * splits;
  }
};

constexpr int kGenericTokens = 64, kNarrowTokens = 32, kWideTokens = 128;  // the last two are Hopper's

void launch_sm80(const TileWork& work, cudaStream_t stream);
void launch_sm90(const TileWork& work, cudaStream_t stream);
void launch_dense_sm90(const TiledGemm& gemm, cudaStream_t stream);

// A dense layer is one expert.
struct ExpertStarts {
  const int32_t* starts;
  int rows;
  __device__ int operator[](int expert) const { return starts ? starts[expert] : expert * rows; }
};

template <int kTokens>
using ExpertGroups = GroupsFrom<kTokens, ExpertStarts>;

// For whole warps.
template <int kTokens>
__device__ __forceinline__ auto scheduler_of(const TileWork& p) {
  // It counts in whole tiles, so lower ones are stretched to those.
  const unsigned rows = rows_in_use(p.row_count, p.rows);
  const ExpertStarts starts{p.starts, int(rows / p.tokens * kTokens + rows % p.tokens)};
  return TileScheduler<kTokens, ExpertGroups>(p.across * p.splits, starts, p.experts);
}

// One split of one tile.
struct Tile {
  __device__ __forceinline__ Tile(const TileWork& p, const GemmTile& tile)
      : p(p),
        expert(tile.group.index),
        row(p.starts ? tile.row : unsigned(tile.row) / p.most_tokens * p.tokens),
        tokens(min(tile.rows_left(), p.tokens)),
        split(tile.across / p.across),
        across(tile.across - split * p.across),
        first_line(unsigned(p.lines * split) / p.splits),
        end_line(unsigned(p.lines * (split + 1)) / p.splits) {}

  __device__ __forceinline__ int first_chunk() const { return first_line * chunks_in_line(p.format); }
  __device__ __forceinline__ int end_chunk() const {
    return min(end_line * chunks_in_line(p.format), p.chunks);
  }

  __device__ __forceinline__ int col(int half) const { return p.col_of(kHalfRows, across, half); }
  __device__ __forceinline__ int weight_row(int half) const {
    return p.weight_row_of(kHalfRows, across, half);
  }
  __device__ __forceinline__ int64_t first_scale(int half) const {
    return int64_t{expert} * p.weight.groups() * p.weight.rows + weight_row(half);
  }

  // By a warp, as the line's codes are sent for.
  __device__ __forceinline__ void prefetch_scales(int line) const {
    const int half = threadIdx.x % 32 / 16, chunks = chunks_in_line(p.format);
    prefetch_groups(p.weight, first_scale(half), min(kHalfRows, p.y_cols() - col(half)), line * chunks,
                    chunks);
  }

  // By a warp, shortly before the epilogue, which has registers for only a few loads at a time.
  __device__ __forceinline__ void prefetch_residual() const {
    const int first = col(0) + threadIdx.x % 8 * 32;
    if (!p.residual || p.shares || first >= min(p.y_cols(), col(1) + kHalfRows)) return;
#pragma unroll 1
    for (int token = row + threadIdx.x % 32 / 8; token < row + tokens; token += 4)
      prefetch_to_l2(static_cast<const uint16_t*>(p.residual) + int64_t{token} * p.y_cols() + first);
  }

  const TileWork& p;
  const int expert, row, tokens;
  const int split, across, first_line, end_line;
};

// Of a half. A quad's two rows are adjacent, so that it writes pairs of y. The later quads have them swapped,
// which spreads eight rows over all banks.
__device__ __forceinline__ int row_of_quad(int warp, int quad, int lower) {
  return 16 * warp + 2 * quad + (lower ^ quad / 4);
}

// Where a row of `line_bytes`, 64 or 128, has its first 16 bytes. The others follow by xor.
__device__ __forceinline__ uint32_t line_offset(unsigned row, unsigned line_bytes) {
  return row * line_bytes + (row * line_bytes / 8 & (line_bytes - 16));
}

// A warp's way along its rows of a tile. The stages, from `memory` on, have kLineBytes of each row.
template <typename T, Format kFormat, int kLineBytes>
class TileReader {
 public:
  __device__ __forceinline__ TileReader(const Tile& tile, int warp, uint32_t memory)
      : groups_(tile.p.weight) {
    // Pinned, or every format's addresses would be held in registers through all tiles.
    const int lane = pinned(threadIdx.x) % 32, mine = groups_.row_of_lane(),
              row = row_of_quad(warp, lane / 4, mine % 2);
    index_ = tile.first_scale(mine / 2) + row, has_row_ = tile.col(mine / 2) + row < tile.p.y_cols();
    groups_.template start<kFormat>(tile.first_chunk(), index_, has_row_);
    // ldmatrix takes one row from a lane. A lane that reads bytes has two in each half.
    unrolled<has_4_bits(kFormat) ? 1 : 2>([&](int lower) {
      const int line = has_4_bits(kFormat) ? lane / 16 * kHalfRows + row_of_quad(warp, lane % 8, lane / 8 % 2)
                                           : row_of_quad(warp, lane / 4, lower);
      my_lines_[lower] = pinned(memory + line_offset(line, kLineBytes));
    });
  }

  // For each chunk in turn. `stage` is an offset.
  __device__ __forceinline__ void fetch(unsigned chunk, uint32_t stage) {
    const bool is_second = has_4_bits(kFormat) && chunk % 2;
    stage_ = stage;
    if constexpr (has_4_bits(kFormat)) {
      const uint32_t mine = (my_lines_[0] + stage) ^ is_second * 64 % kLineBytes;
      unrolled<4>([&](int pack) { packs_[pack] = read_square<T>(mine ^ 16 * pack); });
    }
    groups_.template take<kFormat>();
    groups_.template start<kFormat>(chunk + 1, index_, has_row_);
  }

  template <typename Multiply>
  __device__ __forceinline__ void unpack(Multiply multiply) const {
    const auto codes = [&](int row, int pack) {
      return has_4_bits(kFormat) ? packs_[pack].words[row]
                                 : my_lines_[row % 2] + stage_ + row / 2 * kHalfRows * kLineBytes;
    };
    unpack_chunk<T, kFormat>(groups_, 0, codes, multiply);
  }

 private:
  GroupReader<T, 4, 1> groups_;
  int64_t index_;
  bool has_row_;
  uint32_t my_lines_[2], stage_;
  Square<T> packs_[4];
};

// for_pairs(visit) calls visit(the first half's sum, the second's). With a gate, the first takes the result.
template <typename ForPairs>
__device__ __forceinline__ void activate_pairs(const TiledGemm& p, ForPairs for_pairs) {
  if (p.gated) {
    p.gate.with_function(
        [&](auto gate) { for_pairs([&](float& first, float& up) { first = gate(first, up); }); });
  } else {
    with_16_bit_activation(p.gate.activation, [&](auto function) {
      for_pairs([&](float& first, float& second) { first = function(first), second = function(second); });
    });
  }
}

// From a warp's sums to y, or to the split's shares. y has whole pairs on 4-byte boundaries.
template <typename T, int kTokens>
__device__ __forceinline__ void write_tile(const Tile& tile, int warp, Fragment<kTokens> (&sums)[2]) {
  const TileWork& p = tile.p;
  const int quad = pinned(threadIdx.x) % 32 / 4, mine = 16 * warp + 2 * quad;
  const int first_token = tile.row + fragment_col(), tokens = tile.tokens - fragment_col();
  // Calls visit(half, token counted from the thread's first, the sums of two adjacent columns).
  const auto for_results = [&](auto visit) {
    unrolled<kTokens / 2>([&](int i) {
      const int half = i % 2, odd = i / 2 % 2, eight = i / 4;
      visit(half, 8 * eight + odd, sums[half].at(0, eight, odd), sums[half].at(1, eight, odd));
    });
  };
  for_results([&](int, int, float& left, float& right) {
    const float upper = left;
    left = quad < 4 ? left : right, right = quad < 4 ? right : upper;
  });
  if (p.shares) {
    const int64_t pitch = pinned(p.across) * 2 * kHalfRows;
    float* to =
        p.shares + (int64_t{tile.split} * p.rows + first_token) * pitch + tile.across * 2 * kHalfRows + mine;
    return for_results([&](int half, int token, float left, float right) {
      if (token < tokens) *reinterpret_cast<float2*>(to + token * pitch + half * kHalfRows) = {left, right};
    });
  }

  const auto read_pair = [](const T* from, bool exists) {
    return to_floats(Pack<T, 2>{{exists ? __ldcg(reinterpret_cast<const uint32_t*>(from)) : 0}});
  };
  const bool has_sums[2] = {tile.col(0) + mine < p.y_cols(), tile.col(1) + mine < p.y_cols()};
  if (p.bias) {
    const T* from = static_cast<const T*>(p.bias) + int64_t{tile.expert} * p.weight.rows + mine;
    const Floats<2> bias[2] = {read_pair(from + tile.weight_row(0), has_sums[0]),
                               read_pair(from + tile.weight_row(1), has_sums[1])};
    for_results(
        [&](int half, int, float& left, float& right) { left += bias[half][0], right += bias[half][1]; });
  }
  activate_pairs(p, [&](auto visit) {
    unrolled<kTokens / 16>([&](int square) {
      if (16 * square >= tile.tokens) return;
      unrolled<8>([&](int i) {
        visit(sums[0].values[2 * square + i / 4][i % 4], sums[1].values[2 * square + i / 4][i % 4]);
      });
    });
  });
  const int64_t pitch = pinned(p.y_cols()), first = first_token * pitch + tile.col(0) + mine;
  const int tokens_of[2] = {has_sums[0] ? tokens : 0, has_sums[1] && !p.gated ? tokens : 0};
  if (p.residual) {
    const T* from = static_cast<const T*>(p.residual) + first;
    for_results([&](int half, int token, float& left, float& right) {
      const Floats pair = read_pair(from + token * pitch + half * kHalfRows, token < tokens_of[half]);
      left += pair[0], right += pair[1];
    });
  }
  T* to = static_cast<T*>(p.y) + first;
  for_results([&](int half, int token, float left, float right) {
    if (token < tokens_of[half])
      store(to + token * pitch + half * kHalfRows, to_pack<T>(Floats<2>{{left, right}}));
  });
}

}  // namespace ortops::cuda::weight_only
