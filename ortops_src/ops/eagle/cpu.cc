#include "ops/eagle/cpu.h"

#include "core/cpu_numeric.h"
#include "ops/eagle/eagle.h"
#include "ops/eagle/rules.h"

namespace ortops {
namespace {

// For each node, how many children it has at this layer.
std::vector<int> children_at_layer(const EagleParams& p, int request) {
  const std::vector<int> parents = checked_parents(p.paths, request, p.nodes, p.depth);
  std::vector<int> depths(p.nodes, 0), children(p.nodes, 0);
  for (int node = 1; node < p.nodes && parents[node] >= 0; ++node) {
    depths[node] = depths[parents[node]] + 1;
    children[parents[node]] += depths[node] == p.layer + 1;
  }
  return children;
}

void choose_tokens(const EagleParams& p, int64_t row, std::span<int32_t> tokens) {
  std::vector<float> scores(p.vocabulary + 3);  // noise comes in fours
  cpu::load_floats(p.logits, p.dtype, row * p.vocabulary, p.vocabulary, scores.data());
  for (int token = 0; p.rand_sample && token < p.vocabulary; token += 4)
    add_gumbel_noise(&scores[token], token, p.rand_sample[row]);
  choose_best_tokens(std::span(scores).first(p.vocabulary), tokens);
}

}  // namespace

std::vector<int> checked_parents(const int32_t* paths, int request, int nodes, int depth) {
  const auto require_tree = [&](bool condition, const auto&... fault) {
    require_value(condition, "paths[", request, "] is no tree with breadth-first ids: ", fault...);
  };
  std::vector<int> parents(nodes, -1);
  const int32_t* entries = paths + int64_t{request} * nodes * depth;
  for (int entry = 0; entry < nodes * depth; ++entry) {
    const int column = entry % depth, id = entries[entry], previous = column ? entries[entry - 1] : -1;
    const char* fault = path_fault(id, previous, column, nodes);
    require_tree(!fault, fault, " (", id, " in path ", entry / depth, ")");
    if (id <= 0 || parents[id] == previous) continue;
    require_tree(parents[id] == -1, "node ", id, " has the parents ", parents[id], " and ", previous);
    parents[id] = previous;
  }
  for (int node = 0; node < nodes; ++node)
    require_tree(is_breadth_first_at(parents.data(), node), "node ", node, " is out of order");
  return parents;
}

void choose_best_tokens(std::span<const float> scores, std::span<int32_t> tokens) {
  std::vector<uint64_t> ranks(scores.size());
  for (int token = 0; token < std::ssize(scores); ++token)
    ranks[token] = token_rank(score_order(scores[token]), token);
  std::partial_sort(ranks.begin(), ranks.begin() + tokens.size(), ranks.end(), std::greater());
  std::transform(ranks.begin(), ranks.begin() + tokens.size(), tokens.begin(), token_of);
}

void eagle_draft_cpu(const EagleParams& p, Context& context) {
  const int slots = p.nodes - 1;
  std::vector<std::span<int32_t>> wanted;  // where each row's tokens go
  for (int request = 0; request < p.batch; ++request) {
    int length = p.layer == 0 ? 0 : p.draft_lens[request];
    require_value(length >= 0 && length <= slots, "draft_lens[", request, "] is ", length, ", expected 0 to ",
                  slots);
    int32_t* ids = p.new_ids + request * slots;
    std::copy_n(p.draft_ids + request * slots, length, ids);
    std::fill(ids + length, ids + slots, -1);
    for (int count : children_at_layer(p, request)) {
      require_value(count <= p.vocabulary, "a node of paths[", request, "] has ", count,
                    " children, expected at most the vocabulary's ", p.vocabulary);
      require_value(length + count <= slots, "request ", request, " gets more tokens than its ", slots,
                    " slots");
      if (count) wanted.emplace_back(ids + length, count);
      length += count;
    }
    p.new_lens[request] = length;
  }
  require_value(std::ssize(wanted) <= p.rows, "logits has ", p.rows, " rows, expected at least ",
                wanted.size(), " (one for each node with children at layer ", p.layer, ")");

  context.parallel_for(wanted.size(), p.vocabulary, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) choose_tokens(p, row, wanted[row]);
  });
}

}  // namespace ortops
