#include "ops/weight_only/weight_only.h"

namespace ortops {
void weight_only_linear_cuda(const WeightOnlyParams&, Context&) { throw RuntimeError("not built yet"); }
}  // namespace ortops
