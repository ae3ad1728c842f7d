#include <cstring>

#include "core/cpu_numeric.h"
#include "ops/norm/norm.h"
#include "ops/tokens/tokens.h"

namespace ortops {
namespace {

void check_indices(const char* name, const int32_t* indices, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; ++i)
    require_value(indices[i] >= -1 && indices[i] < limit, name, " holds ", indices[i], ", expected -1 to ",
                  limit - 1);
}

// y = the lookups' sum, which is rounded after each term.
template <typename T>
void sum_lookups(const EmbedParams& p, int64_t token, T* y) {
  for (int i = 0; i < p.lookup_count; ++i) {
    const Lookup& lookup = p.lookups[i];
    const int64_t row = lookup.row_of(token);
    require_value(row >= 0, "an id is ", lookup.ids[token % lookup.period], ", and its table has ",
                  lookup.size, " rows");
    const T* term = static_cast<const T*>(lookup.table) + row * p.cols;
    for (int col = 0; col < p.cols; ++col) y[col] = i ? T(float(y[col]) + float(term[col])) : term[col];
  }
}

}  // namespace

void pack_tokens_cpu(const PackParams& p, Context&) {
  const int tokens = p.batch * p.length;
  std::fill_n(p.places, tokens, -1);
  std::fill_n(p.sources, tokens, -1);
  int rows = 0;
  const auto append = [&](int token) { p.places[token] = rows, p.sources[rows++] = token; };
  for (int sequence = 0; sequence < p.batch; ++sequence) {
    const int first = sequence * p.length;
    p.starts[sequence] = rows;
    for (int token = first; token < first + p.length; ++token) {
      if (p.keeps(token)) append(token);
    }
    p.key_lengths[sequence] = rows - p.starts[sequence];
    if (p.hides_first(sequence)) append(first);
  }
  *p.row_count = p.starts[p.batch] = rows;
}

void take_rows_cpu(const TakeParams& p, Context&) {
  check_indices("indices", p.indices, p.rows, p.x_rows);
  for (int64_t row = 0; row < p.rows; ++row) {
    char* to = static_cast<char*>(p.y) + row * p.row_bytes;
    p.indices[row] < 0
        ? std::memset(to, 0, p.row_bytes)
        : std::memcpy(to, static_cast<const char*>(p.x) + p.indices[row] * p.row_bytes, p.row_bytes);
  }
}

void embed_cpu(const EmbedParams& p, Context& context) {
  if (p.sources) check_indices("sources", p.sources, p.rows, p.lookups[0].period);
  cpu::dispatch_float(p.dtype, [&]<typename T>() {
    const auto row_at = [&](int64_t row) { return static_cast<T*>(p.y) + row * p.cols; };
    for (int64_t row = 0; row < p.rows; ++row) {
      const int64_t token = p.sources ? p.sources[row] : row;
      token < 0 ? void(std::fill_n(row_at(row), p.cols, T(0.0f))) : sum_lookups(p, token, row_at(row));
    }
    NormParams norm{};
    norm.x = norm.y = p.y, norm.weight = p.weight, norm.bias = p.bias;
    norm.rows = p.rows, norm.cols = p.cols;
    norm.dtype = p.dtype, norm.weight_dtype = p.weight_dtype;
    norm.eps = p.eps, norm.subtract_mean = true;
    norm_cpu(norm, context);
    for (int64_t row = 0; p.sources && row < p.rows; ++row) {
      if (p.sources[row] < 0) std::fill_n(row_at(row), p.cols, T(0.0f));
    }
  });
}

}  // namespace ortops
