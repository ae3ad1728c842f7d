// The check of `eps`, for every op that normalises.
#pragma once

#include <cmath>

#include "core/op.h"

namespace ortops {

inline void check_eps(const Call& call) {
  const float eps = call.attribute<float>("eps");
  call.require(std::isfinite(eps) && eps >= 0, "eps is ", eps,
               ", expected a finite number that is not negative");
}

}  // namespace ortops
