// EagleExpand for one request, on both devices: the best of a tree's nodes and of their new children.
#pragma once

#include "ops/speculative/tree.h"

namespace ortops {

// One of a row's best tokens.
struct Proposal {
  int token;
  float log_probability;
};

// `sum` is that of e^(logit - largest) over the row. The result never lets a child outrank its parent.
ORTOPS_ANY_DEVICE float log_probability(float logit, float largest, float sum) {
  const float result = logit - largest - logf(sum);
  return result == result ? fminf(result, 0) : -INFINITY;
}

// Candidates are the old nodes, by id, and then the proposals, by row.
struct Growth : Layers {
  static constexpr int kMost = kMaxTree + kMaxWidth * kMaxWidth;
  // A token_rank of the score and a key, or 0. Keys ascend breadth-first, and so favour parents on a tie.
  uint64_t ranks[kMost];
  uint32_t kept_keys[kMost];  // all ones for a candidate that is dropped
  int new_ids[kMost];         // -1 for a candidate that is dropped
  int expanded[kMaxWidth];    // each row's node, or -1
};

ORTOPS_ANY_DEVICE float old_score(const ExpandParams& p, int request, int node) {
  return node ? p.scores[request * (p.nodes - 1) + node - 1] : 0;
}

ORTOPS_ANY_DEVICE bool has_sound_score(const ExpandParams& p, int request, const Tree& tree, int node) {
  return tree.parents[node] < 0 || tree.depths[node] > p.layer ||
         old_score(p, request, node) <= old_score(p, request, tree.parents[node]);
}

// `proposals` is [batch * rows_each, width].
ORTOPS_ANY_DEVICE void grow_request(const ExpandParams& p, int request, const Proposal* proposals,
                                    Growth& tree) {
  const int first_slot = request * (p.nodes - 1), candidates = p.nodes + p.rows_each * p.width;
  int32_t* paths = p.new_paths + int64_t{request} * p.nodes * p.depth;
  proposals += request * p.rows_each * p.width;
  team::for_each(p.nodes * p.depth, [&](int entry) {
    paths[entry] = entry ? -1 : 0;
    if (entry < p.nodes - 1) p.new_ids[first_slot + entry] = -1, p.new_scores[first_slot + entry] = -INFINITY;
  });
  if (p.layer == 0) {
    tree.plant_root(p.nodes);
  } else {
    tree.read(p, request);
    tree.require_of_each(p.nodes, [&](int node) { return has_sound_score(p, request, tree, node); });
  }
  team::for_each(p.rows_each, [&](int row) { tree.expanded[row] = -1; });
  tree.choose_best(p.nodes, p.width, p.scores + first_slot);
  team::for_each(p.nodes, [&](int node) {
    if (tree.depths[node] == p.layer && tree.places[node] >= 0) tree.expanded[tree.places[node]] = node;
  });

  const auto parent_of = [&](int i) {
    return i < p.nodes ? tree.parents[i] : tree.expanded[(i - p.nodes) / p.width];
  };
  const auto score_of = [&](int i) {
    return i < p.nodes ? old_score(p, request, i)
                       : old_score(p, request, parent_of(i)) + proposals[i - p.nodes].log_probability;
  };
  team::for_each(candidates, [&](int i) {
    const int parent = parent_of(i),
              key = i < p.nodes ? i : p.nodes + parent * p.width + (i - p.nodes) % p.width;
    const bool exists = parent >= 0 && tree.depths[parent] < p.layer + (i >= p.nodes);
    tree.ranks[i] = exists ? token_rank(score_order(score_of(i)), key) : 0;
  });
  team::for_each(candidates, [&](int i) {
    const uint64_t rank = tree.ranks[i];
    int better = 0;
    for (int other = 0; other < candidates; ++other) better += tree.ranks[other] > rank;
    tree.kept_keys[i] = i == 0 || (rank && better < p.nodes - 1) ? (i ? token_of(rank) : 0) : ~0u;
  });
  team::for_each(candidates, [&](int i) {
    const uint32_t key = tree.kept_keys[i];
    int id = 0;
    for (int other = 0; other < candidates; ++other) id += tree.kept_keys[other] < key;
    tree.new_ids[i] = key == ~0u ? -1 : id;
  });
  team::for_each(candidates, [&](int i) {
    const int id = tree.new_ids[i], parent = parent_of(i);
    if (id <= 0) return;
    p.new_ids[first_slot + id - 1] =
        i < p.nodes ? p.draft_ids[first_slot + i - 1] : proposals[i - p.nodes].token;
    p.new_scores[first_slot + id - 1] = score_of(i);
    paths[id * p.depth + tree.depths[parent] + 1] = id;
    tree.for_path_to(parent, [&](int at) { paths[id * p.depth + tree.depths[at]] = tree.new_ids[at]; });
  });
}

}  // namespace ortops
