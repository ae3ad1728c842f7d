// The kernels for dbias. A block owns a tile of it, and passes in a fixed order over all that the bias is
// broadcast to. A bias with few tiles is added up in parts, and then the parts are.
#include "ops/attention/grad_facts.cuh"
#include "ops/attention/grad_tile_pair.cuh"

namespace ortops::cuda {
namespace {

constexpr int kSumThreads = 128;

struct BiasWork : GradWork {
  int query_tiles, key_tiles, own_heads;  // of the bias
  unsigned tiles;                         // of all its planes
  unsigned sharers;                       // the pairs of a batch entry and a head that read one plane
  int sharer_parts, query_parts;          // query_parts is 1 for a bias with a query axis
  float* parts;                           // [sharer_parts * query_parts, bias_elements]
};

// The block's tile of the bias, times bias_scale. It is in shared memory, as the fragments fill the
// registers.
template <typename Tile>
class HeldBias {
 public:
  __device__ __forceinline__ void read(const BiasWork& p, int batch, int head, int query, int key) {
    const QueryTile own{{batch, 0, 0, p.bias.queries}, head};
    Fragment<Tile::kCols> bias = {};
    add_bias<typename Tile::T>(p, own, query, key, bias);
    unrolled<bias.kEights>([&](int i) {
      fours_[i][threadIdx.x] = {bias.values[i][0], bias.values[i][1], bias.values[i][2], bias.values[i][3]};
    });
  }

  __device__ __forceinline__ void add_to(float scale, Fragment<Tile::kCols>& scores) const {
    unrolled<scores.kEights>([&](int i) {
      const float4 four = fours_[i][threadIdx.x];
      const float bias[] = {four.x, four.y, four.z, four.w};
      unrolled<4>([&](int j) { scores.values[i][j] = fmaf(scores.values[i][j], scale, bias[j]); });
    });
  }

 private:
  float4 fours_[Tile::kCols / 8][Tile::kThreads];
};

// Adds the gradients of one head's scores. Along an axis that the bias lacks, all tiles add up.
template <typename T, typename Pair = TilePair<T>>
__device__ __forceinline__ void add_gradients(const BiasWork& p, QueryTile tile, int own_key,
                                              const HeldBias<typename Pair::Tile>& bias,
                                              Fragment<Pair::kKeys>& sums) {
  const int end = p.bias.query_stride ? min(tile.first + 1, tile.sequence.queries) : tile.sequence.queries;
  for (; tile.first < end; tile.first += p.query_parts * Pair::kQueries) {
    const Pair pair(p, tile);
    KeyRange keys{pair.keys().begin / Pair::kKeys * Pair::kKeys, pair.keys().end};
    if (p.bias.key_stride) keys = {max(keys.begin, own_key), min(keys.end, own_key + 1)};
    for (int key = keys.begin; key < keys.end; key += Pair::kKeys) {
      RowFacts facts = read_facts(p, tile, pair.query());
      typename Pair::Scores scores = {}, gradients = {};
      pair.multiply(key, scores, &gradients);
      if (p.softcap) scale_scores(p, scores[0]);
      bias.add_to(p.softcap ? 1 : p.scale, scores[0]);
      if (p.alibi_slopes) add_alibi(tile, __ldg(p.alibi_slopes + tile.head), pair.query(), key, scores[0]);
      if (pair.hide(key, scores[0])) {  // a hidden key's value may be NaN
        gradients[0].for_all([&](float& gradient, int half, int eight, int odd) {
          if (scores[0].at(half, eight, odd) == -INFINITY) gradient = 0;
        });
      }
      if (p.seed) apply_dropout(p, tile, pair.query(), key, gradients[0]);
      sums.for_all([&](float& sum, int half, int eight, int odd) {
        const float weight =
            weight_of<false>(p, scores[0].at(half, eight, odd), facts(half, kShift), facts(half, kExcess));
        sum += weight * (gradients[0].at(half, eight, odd) * p.keep_scale - facts(half, kMean));
      });
    }
  }
}

template <typename T, typename Pair = TilePair<T>, typename Tile = typename Pair::Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    attention_bias_grad_kernel(const __grid_constant__ BiasWork p) {
  const unsigned part = blockIdx.x / p.tiles, own = blockIdx.x % p.tiles;
  const int key = own % p.key_tiles * Pair::kKeys, query = own / p.key_tiles % p.query_tiles * Pair::kQueries;
  const int plane = own / p.key_tiles / p.query_tiles, batch = plane / p.own_heads,
            head = plane % p.own_heads;
  const int sharing_heads = p.heads / p.own_heads;
  const bool faulty = p.query_starts.data && p.query_schedule.is_faulty(p);

  __shared__ HeldBias<Tile> bias;
  bias.read(p, batch, head, query + threadIdx.x / 32 * 16, key);
  Fragment<Pair::kKeys> sums = {};
  for (unsigned sharer = part % p.sharer_parts; !faulty && sharer < p.sharers; sharer += p.sharer_parts) {
    const unsigned entry = sharing_heads == 1 ? sharer : sharer / sharing_heads;  // a division is slow
    const QueryTile tile{sequence_at(p, batch + entry), head + int(sharer - entry * sharing_heads),
                         query + int(part / p.sharer_parts) * Pair::kQueries};
    add_gradients<T>(p, tile, key, bias, sums);
  }

  extern __shared__ uint4 tiles[];
  const auto staged = reinterpret_cast<float (*)[Pair::kKeys + 1]>(tiles);
  __syncthreads();
  sums.for_all([&](float sum, int half, int eight, int odd) {
    staged[threadIdx.x / 32 * 16 + fragment_row(half)][8 * eight + fragment_col() + odd] = sum;
  });
  __syncthreads();
  const int rows = min(p.bias.queries - query, Pair::kQueries), cols = min(p.bias.keys - key, Pair::kKeys);
  const int row_terms = p.bias.query_stride ? 1 : Pair::kQueries,
            col_terms = p.bias.key_stride ? 1 : Pair::kKeys;
  float* const to = p.parts + part * p.bias_elements + p.bias.offset(batch, head, query) + key;
  const int col = threadIdx.x % Pair::kKeys;
  for (int row = threadIdx.x / Pair::kKeys; row < rows && col < cols; row += Tile::kThreads / Pair::kKeys) {
    float sum = 0;
    for (int i = 0; i < row_terms; ++i)
      for (int j = 0; j < col_terms; ++j) sum += staged[row + i][col + j];
    to[row * p.bias.query_stride + col] = faulty ? NAN : p.bias_scale * sum;
  }
}

__global__ void __launch_bounds__(kSumThreads) add_bias_parts_kernel(const __grid_constant__ BiasWork p) {
  const int64_t index = int64_t{blockIdx.x} * kSumThreads + threadIdx.x;
  if (index >= p.bias_elements) return;
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < p.sharer_parts * p.query_parts; ++part)
    sum += p.parts[part * p.bias_elements + index];
  p.dbias[index] = sum;
}

template <typename T, typename Tile = typename TilePair<T>::Tile>
void launch_parts(BiasWork p, Context& context) {
  const Broadcast& bias = p.bias;
  const int own_batch = bias.batch_stride ? p.batch : 1;
  p.own_heads = bias.head_stride ? p.heads : 1;
  p.query_tiles = ceil_div(bias.queries, Tile::kRows), p.key_tiles = ceil_div(bias.keys, Tile::kCols);
  const int64_t tiles = int64_t{own_batch} * p.own_heads * p.query_tiles * p.key_tiles;
  const int64_t sharers = int64_t{p.batch / own_batch} * (p.heads / p.own_heads);
  if (sharers > INT_MAX)
    throw RuntimeError(concat(sharers, " heads share the bias, more than the kernel counts"));
  p.tiles = tiles, p.sharers = sharers;

  const auto up_to = [](int64_t wanted, int64_t most) {
    return std::max<int64_t>(std::min(wanted, most), 1);
  };
  const int64_t wanted = 2 * Tile::kBlocks * device_attribute(cudaDevAttrMultiProcessorCount) / tiles;
  p.sharer_parts = up_to(wanted, p.sharers);
  p.query_parts = bias.query_stride ? 1 : up_to(wanted / p.sharer_parts, ceil_div(p.queries, Tile::kRows));
  const int parts = p.sharer_parts * p.query_parts;
  p.parts =
      parts == 1 ? p.dbias : static_cast<float*>(context.scratch(parts * p.bias_elements * sizeof(float)));

  static_assert(Tile::kRows * (Tile::kCols + 1) * sizeof(float) <= Tile::shared_bytes(2),
                "the sums pass through");
  const cudaStream_t stream = stream_of(context);
  launch(attention_bias_grad_kernel<T>, parts * tiles, Tile::kThreads, stream, p, Tile::shared_bytes(2));
  if (parts > 1)
    launch(add_bias_parts_kernel, ceil_div(p.bias_elements, kSumThreads), kSumThreads, stream, p);
}

}  // namespace

void launch_bias_grad(const GradWork& work, Context& context) {
  if (work.dbias && work.bias_elements)
    dispatch_float(work.dtype, [&]<typename T>() { launch_parts<T>({work}, context); });
}

}  // namespace ortops::cuda
