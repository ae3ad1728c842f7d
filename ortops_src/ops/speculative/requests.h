// What EaglePrepare, EagleFlatten and EagleAccept do for one request, on both devices.
#pragma once

#include "ops/speculative/tree.h"

namespace ortops {

ORTOPS_ANY_DEVICE bool is_live(int length) { return length >= 0 && length <= kMaxLength; }

// In the target's vocabulary.
ORTOPS_ANY_DEVICE int draft_token(const Trees& trees, const Drafts& drafts, int request, int node) {
  const int token = drafts.ids[request * (trees.nodes - 1) + node - 1];
  if (drafts.map_size < 0) return token;
  return token >= 0 && token < drafts.map_size ? drafts.token_map[token] : -1;
}

ORTOPS_ANY_DEVICE void read_layers(const PrepareParams& p, int request, Layers& tree) {
  tree.read(p, request);
  if (p.is_dynamic) return tree.choose_best(p.nodes, p.width, p.scores + request * (p.nodes - 1));
  tree.choose_parents(p.nodes, p.width);
}

// Rows of the draft model's results, at the layer before and at this one.
struct RowCounts {
  int before, here;
};

// A fixed tree has the rows that EagleDraft expects. A dynamic one has all that it could need.
ORTOPS_ANY_DEVICE RowCounts row_counts(const PrepareParams& p, const Layers& tree) {
  if (p.is_dynamic) return {p.layer == 1 ? 1 : p.width, p.width};
  return {tree.count_at(p.nodes, p.layer - 1), tree.count_at(p.nodes, p.layer)};
}

// `earlier` counts the rows of the requests before this one, and `all_rows` those of the whole batch.
ORTOPS_ANY_DEVICE void prepare_request(const PrepareParams& p, int request, const Layers& tree,
                                       RowCounts earlier, int all_rows) {
  const int length = p.lengths[request], first = request * p.width, columns = p.layer * p.width;
  bool* ancestors = p.ancestors + int64_t{first} * columns;
  team::for_each(p.width * columns, [&](int entry) {
    ancestors[entry] = false;
    if (entry >= p.width) return;
    const int token = first + entry;
    p.input_ids[token] = p.positions[token] = p.hidden_rows[token] = -1;
    if (p.is_dynamic || token >= all_rows) p.logit_rows[token] = -1;
    if (entry == 0) p.cache_lengths[request] = is_live(length) ? length + columns - p.width : -1;
  });
  team::for_each(p.nodes, [&](int node) {
    const int place = tree.places[node], token = first + place;
    if (tree.depths[node] != p.layer || place < 0) return;
    p.input_ids[token] = draft_token(p, p.drafts, request, node);
    if (is_live(length)) p.positions[token] = length + p.layer - 1;
    if (const int above = tree.places[tree.parents[node]]; above >= 0)
      p.hidden_rows[token] = earlier.before + above;
    p.logit_rows[earlier.here + place] = token;
    tree.for_path_to(node, [&](int at) {
      if (at && tree.places[at] >= 0)
        ancestors[place * columns + (tree.depths[at] - 1) * p.width + tree.places[at]] = true;
    });
  });
}

ORTOPS_ANY_DEVICE void flatten_request(const FlattenParams& p, int request, Tree& tree) {
  const int length = p.lengths[request];
  bool* ancestors = p.ancestors + int64_t{request} * p.nodes * p.nodes;
  team::for_each(p.nodes * p.nodes, [&](int entry) { ancestors[entry] = false; });
  tree.read(p, request);
  team::for_each(p.nodes, [&](int node) {
    const int depth = tree.depths[node], token = request * p.nodes + node;
    const bool is_read = depth >= 0 && is_live(length) && (!p.max_length || length + depth < p.max_length);
    p.input_ids[token] = !is_read ? -1 : node ? draft_token(p, p.drafts, request, node) : p.roots[request];
    p.positions[token] = is_read ? length + depth : -1;
    if (p.node_uniform) p.node_uniform[token] = depth < 0 ? 0 : p.uniform[request * p.depth + depth];
    tree.for_path_to(node, [&](int at) { ancestors[node * p.nodes + at] = true; });
  });
}

struct Verdict : Tree {
  bool matches[kMaxTree];
  int best;  // the greater for a deeper node, and then for a lower id
};

ORTOPS_ANY_DEVICE void accept_request(const AcceptParams& p, int request, Verdict& tree) {
  const int length = p.lengths[request], first = request * p.nodes;
  tree.read(p, request);
  team::for_each(p.nodes, [&](int node) {
    const int parent = tree.parents[node], token = p.input_ids[first + node];
    tree.matches[node] = node == 0 || (parent >= 0 && token >= 0 && token == p.target_ids[first + parent]);
    if (node == 0) tree.best = 0;
  });
  team::for_each(p.nodes, [&](int node) {
    bool is_accepted = tree.matches[node];
    tree.for_path_to(node, [&](int at) { is_accepted &= tree.matches[at]; });
    if (is_accepted) team::raise(tree.best, tree.depths[node] * kMaxTree + kMaxTree - 1 - node);
  });
  const int count = is_live(length) ? tree.best / kMaxTree + 1 : 0;
  team::for_each(p.depth, [&](int column) {
    int node = kMaxTree - 1 - tree.best % kMaxTree;
    while (tree.depths[node] > column) node = tree.parents[node];
    const int entry = request * p.depth + column;
    const bool exists = column < count;
    p.tokens[entry] = exists ? p.target_ids[first + node] : -1;
    p.path[entry] = exists ? node : -1;
    p.positions[entry] = exists ? length + column : -1;
    p.hidden_rows[entry] = exists ? first + node : -1;
    if (column) return;
    p.logit_rows[request] = count ? entry + count - 1 : -1;
    p.new_lengths[request] = count ? length + count : -1;
  });
}

// Whether EagleMove takes `node` after `previous`, which is -1 at first.
ORTOPS_ANY_DEVICE bool is_movable(const MoveParams& p, int64_t length, int previous, int node) {
  return node > previous && length + node < p.width * p.block_size;
}

// A request's slot among those of a layer, or -1 if its block is not in the cache. The table has the slot.
ORTOPS_ANY_DEVICE int64_t place_of(const MoveParams& p, int64_t request, int64_t slot) {
  if (!p.block_table) return request * p.block_size + slot;
  const int64_t block = p.block_table[request * p.width + slot / p.block_size];
  return block >= 0 && block < p.blocks ? block * p.block_size + slot % p.block_size : -1;
}

}  // namespace ortops
