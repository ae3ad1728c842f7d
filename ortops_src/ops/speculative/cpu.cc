// The CPU kernels report wrong values, and then do what the CUDA kernels do.
#include "ops/eagle/cpu.h"

#include <map>

#include "core/cpu_numeric.h"
#include "ops/speculative/growth.h"
#include "ops/speculative/requests.h"

namespace ortops {
namespace {

void check_tree(const Trees& trees, int request) {
  checked_parents(trees.paths, request, trees.nodes, trees.depth);
}

void check_length(const int32_t* lengths, int64_t request) {
  require_value(lengths[request] == -1 || is_live(lengths[request]), "lengths[", request, "] is ",
                lengths[request], ", expected 0 to ", kMaxLength, ", or -1 for an idle request");
}

void check_drafts(const Trees& trees, const Drafts& drafts, int request) {
  for (int slot = 0; drafts.map_size >= 0 && slot < trees.nodes - 1; ++slot) {
    const int token = drafts.ids[request * (trees.nodes - 1) + slot];
    require_value(token >= -1 && token < drafts.map_size, "draft_ids[", request, ", ", slot, "] is ", token,
                  ", and token_map has ", drafts.map_size, " entries");
  }
}

void check_width(const PrepareParams& p, int request, const Layers& tree) {
  for (int node = 0; !p.is_dynamic && node < p.nodes; ++node) {
    require_value(tree.depths[node] > p.layer || !tree.merits[node] || tree.places[node] >= 0, "paths[",
                  request, "] has more nodes with children at layer ", tree.depths[node], " than the width, ",
                  p.width);
  }
}

void propose(const ExpandParams& p, int64_t row, Proposal* proposals) {
  std::vector<float> logits(p.vocabulary);
  cpu::load_floats(p.logits, p.dtype, row * p.vocabulary, p.vocabulary, logits.data());
  std::vector<int32_t> tokens(p.width);
  choose_best_tokens(logits, tokens);
  const float largest = logits[tokens[0]];
  double sum = 0;
  for (float logit : logits) sum += std::isnan(logit) ? 0 : std::exp(logit - largest);
  for (int token : tokens) *proposals++ = {token, log_probability(logits[token], largest, sum)};
}

// How many of a request's nodes are not padding.
int64_t checked_path_length(const MoveParams& p, int64_t request) {
  check_length(p.lengths, request);
  const int32_t* path = p.path + request * p.depth;
  const int64_t length = p.lengths[request], count = std::find(path, path + p.depth, -1) - path;
  for (int64_t column = 0; length >= 0 && column < p.depth; ++column) {
    require_value(column < count ? is_movable(p, length, column ? path[column - 1] : -1, path[column])
                                 : path[column] == -1,
                  "nodes[", request, ", ", column, "] is ", path[column], ", expected ids that ascend below ",
                  p.width * p.block_size - length, " (the slots after the request's length), and then -1");
  }
  return length < 0 ? 0 : count;
}

// `owners` has the table entry of each block that a move has touched so far.
int64_t checked_place(const MoveParams& p, int64_t request, int64_t slot, std::map<int, int64_t>& owners) {
  const int64_t place = place_of(p, request, slot), column = slot / p.block_size;
  if (!p.block_table) return place;
  const int64_t entry = request * p.width + column;
  const int block = p.block_table[entry];
  const auto require = [&](bool holds, const auto&... expected) {
    require_value(holds, "block_table[", request, ", ", column, "] is ", block, expected...);
  };
  require(place >= 0, ", expected one of the cache's ", p.blocks, " blocks");
  require(owners.emplace(block, entry).first->second == entry,
          ", and slots move in that block for another entry too");
  return place;
}

}  // namespace

void eagle_prepare_cpu(const PrepareParams& p, Context&) {
  Layers tree;
  std::vector<RowCounts> earlier(p.batch + 1);
  for (int request = 0; request < p.batch; ++request) {
    check_tree(p, request), check_length(p.lengths, request), check_drafts(p, p.drafts, request);
    read_layers(p, request, tree);
    check_width(p, request, tree);
    const RowCounts own = row_counts(p, tree);
    earlier[request + 1] = {earlier[request].before + own.before, earlier[request].here + own.here};
  }
  for (int request = 0; request < p.batch; ++request) {
    read_layers(p, request, tree);
    prepare_request(p, request, tree, earlier[request], earlier.back().here);
  }
}

void eagle_expand_cpu(const ExpandParams& p, Context& context) {
  Growth tree;
  for (int request = 0; p.layer && request < p.batch; ++request) {
    check_tree(p, request);
    tree.read(p, request);
    for (int node = 1; node < p.nodes; ++node) {
      require_value(has_sound_score(p, request, tree, node), "scores[", request, ", ", node - 1, "] is ",
                    old_score(p, request, node), ", expected at most the score of its node's parent");
    }
  }
  std::vector<Proposal> proposals(p.batch * p.rows_each * p.width);
  context.parallel_for(p.batch * p.rows_each, p.vocabulary, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) propose(p, row, &proposals[row * p.width]);
  });
  for (int request = 0; request < p.batch; ++request) grow_request(p, request, proposals.data(), tree);
}

void eagle_flatten_cpu(const FlattenParams& p, Context&) {
  Tree tree;
  for (int request = 0; request < p.batch; ++request) {
    check_tree(p, request), check_length(p.lengths, request), check_drafts(p, p.drafts, request);
    flatten_request(p, request, tree);
  }
}

void eagle_accept_cpu(const AcceptParams& p, Context&) {
  Verdict tree;
  for (int request = 0; request < p.batch; ++request) {
    check_tree(p, request), check_length(p.lengths, request);
    accept_request(p, request, tree);
  }
}

void eagle_move_cpu(const MoveParams& p, Context&) {
  std::vector<std::pair<int64_t, int64_t>> moves;  // from a place, to a place
  std::map<int, int64_t> owners;
  for (int64_t request = 0; request < p.batch; ++request) {
    const int64_t count = checked_path_length(p, request), length = p.lengths[request];
    for (int64_t column = 0; column < count; ++column) {
      if (const int node = p.path[request * p.depth + column]; node != column)
        moves.emplace_back(checked_place(p, request, length + node, owners),
                           checked_place(p, request, length + column, owners));
    }
  }
  if (p.cache != p.old_cache) std::memcpy(p.cache, p.old_cache, p.layers * p.layer_bytes());
  for (int64_t layer = 0; layer < p.layers; ++layer) {
    char* slots = static_cast<char*>(p.cache) + layer * p.layer_bytes();
    for (const auto& [from, to] : moves)
      std::memmove(slots + to * p.slot_bytes, slots + from * p.slot_bytes, p.slot_bytes);
  }
}

}  // namespace ortops
