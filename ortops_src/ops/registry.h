#pragma once

#include "core/op.h"

namespace ortops {

constexpr const char* kDomain = "ai.ortops";

ORTOPS_API const std::vector<Op>& all_ops();

}  // namespace ortops
