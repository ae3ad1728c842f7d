// What the CPU kernels of the tree ops share.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ortops {

// Each node's parent in a request's tree, with -1 for the root and unused ids. Throws for a malformed tree.
std::vector<int> checked_parents(const int32_t* paths, int request, int nodes, int depth);

// Fills `tokens`, best first.
void choose_best_tokens(std::span<const float> scores, std::span<int32_t> tokens);

}  // namespace ortops
