"""The steps of speculative decoding, a request at a time."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.eagle import best_first
from ortops.export.ops.speculative import Accepted, DraftLayer, FlatTree, Grown

Tree = dict[int, list[int]]  # each node's path from the root, by id


def _trees(paths: Tensor) -> Iterator[tuple[int, Tree]]:
    for request, rows in enumerate(paths.tolist()):
        found = {node: row[: column + 1] for row in rows for column, node in enumerate(row) if node >= 0}
        yield request, dict(sorted((found | {0: [0]}).items()))


def _padding(like: Tensor, *shapes: Iterable[int]) -> list[Tensor]:
    return [like.new_full(tuple(shape), -1) for shape in shapes]


def _read_at(tree: Tree, layer: int, width: int, scores: Tensor | None) -> list[int]:
    """The nodes of a layer that the draft model reads, in their order."""
    nodes = [node for node, path in tree.items() if len(path) == layer + 1]
    if scores is None:
        return [node for node in nodes if any(node in path[:-1] for path in tree.values())][:width]
    order = best_first(torch.cat([scores.new_zeros(1), scores])[nodes])
    return [nodes[index] for index in order[:width].tolist()]


def _mapped(draft_ids: Tensor, token_map: Tensor | None) -> Tensor:
    return draft_ids if token_map is None else torch.cat([token_map, token_map.new_full([1], -1)])[draft_ids]


def eagle_prepare(
    paths: Tensor,
    draft_ids: Tensor,
    lengths: Tensor,
    layer: int,
    width: int,
    *,
    scores: Tensor | None = None,
    token_map: Tensor | None = None,
) -> DraftLayer:
    batch, tokens = len(paths), _mapped(draft_ids, token_map)
    ids, positions, hidden_rows, logit_rows = _padding(paths, *[(batch, width)] * 3, [batch * width])
    ancestors = paths.new_zeros((batch, width, layer * width), dtype=torch.bool)
    rows_above = rows_here = 0
    for request, tree in _trees(paths):
        own_scores = None if scores is None else scores[request]
        read = [_read_at(tree, depth, width, own_scores) for depth in range(layer + 1)]
        for place, node in enumerate(read[layer]):
            ids[request, place] = tokens[request, node - 1]
            if lengths[request] >= 0:
                positions[request, place] = lengths[request] + layer - 1
            if (parent := tree[node][-2]) in read[layer - 1]:
                hidden_rows[request, place] = rows_above + read[layer - 1].index(parent)
            logit_rows[rows_here + place] = request * width + place
            for depth, ancestor in enumerate(tree[node]):
                if depth and ancestor in read[depth]:
                    ancestors[request, place, (depth - 1) * width + read[depth].index(ancestor)] = True
        rows_above += len(read[layer - 1]) if scores is None else width if layer > 1 else 1
        rows_here += len(read[layer]) if scores is None else width
    cache_lengths = torch.where(lengths < 0, -1, lengths + (layer - 1) * width)
    return DraftLayer(ids, positions, cache_lengths, ancestors, hidden_rows, logit_rows)


def eagle_expand(
    logits: Tensor, paths: Tensor, draft_ids: Tensor, scores: Tensor, layer: int, width: int
) -> Grown:
    logits, nodes = widen(logits), paths.shape[1]
    new_paths, new_ids = _padding(paths, paths.shape, draft_ids.shape)
    new_scores = torch.full_like(scores, -math.inf, dtype=logits.dtype)
    for request, whole in _trees(paths if layer else new_paths):
        tree = {node: path for node, path in whole.items() if len(path) <= layer + 1}
        tokens = dict(enumerate(draft_ids[request].tolist(), 1))
        totals = dict(enumerate([0.0, *scores[request].tolist()]))
        for place, parent in enumerate(_read_at(tree, layer, width, scores[request])):
            row = logits[request * width + place if layer else request]
            chances = row.nan_to_num(-math.inf, math.inf, -math.inf).log_softmax(0)
            chances = chances.nan_to_num(-math.inf, neginf=-math.inf)
            # These ids have gaps, and are breadth-first.
            for node, token in enumerate(best_first(row)[:width].tolist(), nodes + parent * width):
                tree[node], tokens[node] = [*tree[parent], node], token
                totals[node] = float(totals[parent] + chances[token])
        kept = sorted(node for _, node in sorted((-totals[node], node) for node in tree)[:nodes])
        for new, node in enumerate(kept):
            new_paths[request, new, : len(tree[node])] = paths.new_tensor([*map(kept.index, tree[node])])
            if new:
                new_ids[request, new - 1], new_scores[request, new - 1] = tokens[node], totals[node]
    return Grown(new_paths, new_ids, new_scores)


def eagle_flatten(
    paths: Tensor,
    draft_ids: Tensor,
    roots: Tensor,
    lengths: Tensor,
    *,
    uniform: Tensor | None = None,
    token_map: Tensor | None = None,
    max_length: int = 0,
) -> FlatTree:
    batch, nodes = shape = paths.shape[:2]
    tokens = torch.cat([roots[:, None], _mapped(draft_ids, token_map)], 1)
    ids, positions = _padding(paths, shape, shape)
    ancestors = paths.new_zeros((batch, nodes, nodes), dtype=torch.bool)
    numbers = paths.new_zeros((0, nodes) if uniform is None else shape, dtype=torch.float32)
    for request, tree in _trees(paths):
        for node, path in tree.items():
            ancestors[request, node, path] = True
            position = int(lengths[request]) + len(path) - 1
            if lengths[request] >= 0 and position < (max_length or math.inf):
                ids[request, node], positions[request, node] = tokens[request, node], position
            if uniform is not None:
                numbers[request, node] = uniform[request, len(path) - 1]
    return FlatTree(ids, positions, ancestors, numbers.flatten())


def eagle_accept(paths: Tensor, input_ids: Tensor, target_ids: Tensor, lengths: Tensor) -> Accepted:
    batch, nodes, depth = paths.shape
    result = Accepted(*_padding(paths, *[(batch, depth)] * 4, [batch], [batch]))
    for request, tree in _trees(paths):
        drafts, targets, length = input_ids[request], target_ids[request], int(lengths[request])
        if length < 0:
            continue
        sound = [
            path
            for path in tree.values()
            if (drafts[path[1:]] == targets[path[:-1]]).all() and (drafts[path[1:]] >= 0).all()
        ]
        best = max(sound, key=len)
        for column, node in enumerate(best):
            result.tokens[request, column], result.nodes[request, column] = targets[node], node
            result.positions[request, column] = length + column
            result.hidden_rows[request, column] = request * nodes + node
        result.logit_rows[request] = request * depth + len(best) - 1
        result.new_lengths[request] = length + len(best)
    return result


def eagle_move(cache: Tensor, lengths: Tensor, nodes: Tensor, block_table: Tensor | None = None) -> Tensor:
    def slot_of(tensor: Tensor, request: int, slot: int) -> Tensor:
        if block_table is None:
            return tensor[..., request, slot, :, :]
        column, offset = divmod(slot, cache.shape[-3])
        return tensor[..., int(block_table[request, column]), offset, :, :]

    moved = cache.clone()
    for request, (length, path) in enumerate(zip(lengths.tolist(), nodes.tolist(), strict=True)):
        for column, node in enumerate(path):
            if min(length, node) >= 0 and node != column:
                slot_of(moved, request, length + column).copy_(slot_of(cache, request, length + node))
    return moved
