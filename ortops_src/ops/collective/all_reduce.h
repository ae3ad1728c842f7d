// AllReduce: the sum of a tensor over a registered group of ranks.
#pragma once

#include "core/op.h"

namespace ortops {}  // namespace ortops
