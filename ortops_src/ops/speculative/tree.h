// One request's tree, as its team reads it from the paths.
#pragma once

#include "ops/eagle/rules.h"
#include "ops/speculative/speculative.h"
#include "ops/speculative/team.h"

namespace ortops {

struct Tree {
  int parents[kMaxTree];  // -1 for the root, and for an unused id
  int depths[kMaxTree];   // -1 for an unused id
  int is_malformed;

  ORTOPS_ANY_DEVICE void plant_root(int nodes) {
    team::for_each(nodes, [&](int node) {
      parents[node] = -1, depths[node] = node ? -1 : 0;
      if (node == 0) is_malformed = false;
    });
  }

  ORTOPS_ANY_DEVICE void read(const Trees& trees, int request) {
    const int32_t* entries = trees.paths + int64_t{request} * trees.nodes * trees.depth;
    plant_root(trees.nodes);
    team::for_each(trees.nodes * trees.depth, [&](int entry) {
      const int column = entry % trees.depth, id = entries[entry],
                previous = column ? entries[entry - 1] : -1;
      if (path_fault(id, previous, column, trees.nodes)) {
        team::raise(is_malformed, true);
      } else if (id > 0) {
        team::raise(depths[id], column);
        const int earlier = team::raise(parents[id], previous);
        if (earlier != -1 && earlier != previous) team::raise(is_malformed, true);
      }
    });
    require_of_each(trees.nodes, [&](int node) { return is_breadth_first_at(parents, node); });
  }

  // Leaves the root alone of a tree that fails this test, or an earlier one.
  template <typename Test>
  ORTOPS_ANY_DEVICE void require_of_each(int nodes, Test holds) {
    team::for_each(nodes, [&](int node) {
      if (!holds(node)) team::raise(is_malformed, true);
    });
    team::for_each(nodes, [&](int node) {
      if (is_malformed && node) parents[node] = depths[node] = -1;
    });
  }

  // Calls visit(ancestor) from the node itself up to the root.
  template <typename Visit>
  ORTOPS_ANY_DEVICE void for_path_to(int node, Visit visit) const {
    for (int at = depths[node] < 0 ? -1 : node; at >= 0; at = parents[at]) visit(at);
  }
};

// The nodes that the draft model reads, and their places in their layers.
struct Layers : Tree {
  uint64_t merits[kMaxTree];  // the greater comes first; 0 for a node that is not read
  int places[kMaxTree];       // -1 for a node that is not read

  // Those with children, by id.
  ORTOPS_ANY_DEVICE void choose_parents(int nodes, int width) {
    team::for_each(nodes, [&](int node) { merits[node] = 0; });
    team::for_each(nodes, [&](int node) {
      if (node && parents[node] >= 0 && parents[node] != parents[node - 1])
        merits[parents[node]] = token_rank(1, parents[node]);
    });
    assign_places(nodes, width);
  }

  // `scores` has none for the root.
  ORTOPS_ANY_DEVICE void choose_best(int nodes, int width, const float* scores) {
    team::for_each(nodes, [&](int node) {
      merits[node] = depths[node] < 0 ? 0 : token_rank(score_order(node ? scores[node - 1] : 0), node);
    });
    assign_places(nodes, width);
  }

  ORTOPS_ANY_DEVICE int count_at(int nodes, int layer) const {
    int count = 0;
    for (int node = 0; node < nodes; ++node) count += depths[node] == layer && places[node] >= 0;
    return count;
  }

 private:
  ORTOPS_ANY_DEVICE void assign_places(int nodes, int width) {
    team::for_each(nodes, [&](int node) {
      const int depth = depths[node];
      const uint64_t merit = merits[node];
      int place = 0;
      for (int other = 0; other < nodes; ++other) place += (depths[other] == depth) & (merits[other] > merit);
      places[node] = merit && place < width ? place : -1;
    });
  }
};

}  // namespace ortops
