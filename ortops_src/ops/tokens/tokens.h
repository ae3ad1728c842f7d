// The ops before and after an encoder's layers: PackTokens and TakeRows, which leave its padding out, and
// EmbedLayerNorm.
#pragma once

#include "core/math.h"
#include "core/op.h"

namespace ortops {

struct PackParams {
  const void* mask;  // [batch, length] of mask_dtype
  DType mask_dtype;
  int batch, length;
  int32_t* places;       // [batch, length]: each token's row, or -1
  int32_t* sources;      // [batch * length]: each row's token, or -1
  int32_t* starts;       // [batch + 1]
  int32_t* key_lengths;  // [batch]
  int32_t* row_count;    // [1]

  ORTOPS_ANY_DEVICE bool keeps(int token) const {
    return mask_dtype == DType::kBool    ? static_cast<const uint8_t*>(mask)[token] != 0
           : mask_dtype == DType::kInt32 ? static_cast<const int32_t*>(mask)[token] != 0
                                         : static_cast<const int64_t*>(mask)[token] != 0;
  }

  // Poolers read a sequence's first token whatever the mask says. A hidden one is packed after the keys.
  ORTOPS_ANY_DEVICE bool hides_first(int sequence) const { return length && !keeps(sequence * length); }
};

struct TakeParams {
  const void* x;           // [x_rows, row_bytes]
  const int32_t* indices;  // [rows]
  void* y;                 // [rows, row_bytes]
  int64_t x_rows, rows, row_bytes;
};

struct Lookup {
  const void* table;  // [size, cols]
  int64_t size;
  const int64_t* ids;  // [period], repeated over the tokens
  int64_t period;

  // Negative ids count from the end. The result is negative for an id outside the table.
  ORTOPS_ANY_DEVICE int64_t row_of(int64_t token) const {
    const int64_t id = ids[token < period ? token : token % period];
    return id >= size ? -1 : id < 0 ? id + size : id;
  }
};

constexpr int kMaxLookups = 3;

struct EmbedParams {
  Lookup lookups[kMaxLookups];  // the first has an id for each token
  int lookup_count;
  const void *weight, *bias;  // [cols] of weight_dtype; bias may be null
  const int32_t* sources;     // [rows], or null for every token in order
  void* y;                    // [rows, cols]
  int64_t rows;
  int cols;
  DType dtype, weight_dtype;
  float eps;
};

void pack_tokens_cpu(const PackParams& params, Context& context);
void pack_tokens_cuda(const PackParams& params, Context& context);
void take_rows_cpu(const TakeParams& params, Context& context);
void take_rows_cuda(const TakeParams& params, Context& context);
void embed_cpu(const EmbedParams& params, Context& context);
void embed_cuda(const EmbedParams& params, Context& context);

}  // namespace ortops
