"""The steps of speculative decoding in standard ONNX. B is the batch, T the nodes, and W the width."""

import math

from onnx import TensorProto

from ortops.bodies.builder import Body
from ortops.bodies.eagle import best_tokens
from ortops.bodies.trees import Trees, beaten, both, count, find, or_padding, pairs, some, take, with_root


def _int32(op: Body, *values: str) -> list[str]:
    return [op("Cast", value, to=TensorProto.INT32) for value in values]


def _flat(op: Body, values: str) -> str:
    return op.reshape(values, op("Size", values))


def _is_set(op: Body, values: str) -> str:
    return op("GreaterOrEqual", values, op.integer(0))


def _lengths(op: Body) -> tuple[str, str]:
    """[B,1]: the lengths, and whether each request is live."""
    lengths = op.unsqueeze(op.int64("lengths"), 1)
    return lengths, _is_set(op, lengths)


def _drafts(op: Body) -> str:
    """In the target's vocabulary."""
    ids = op.int64("draft_ids")
    if not op.has("token_map"):
        return ids
    return op("Gather", op("Concat", op.int64("token_map"), op.ints(-1), axis=0), ids)


def _compacted(op: Body, values: str) -> str:
    """Moves the padding of a vector to its end."""
    size, is_set = op("Size", values), _is_set(op, values)
    places = op("Where", is_set, op("CumSum", op.int64(is_set), op.integer(0), exclusive=1), size)
    blank = op("Expand", op.integer(-1), op("Add", size, op.ints(1)))
    return op("Slice", op("ScatterElements", blank, places, values), op.ints(0), op.unsqueeze(size, 0))


def eagle_prepare(op: Body) -> list[str]:
    layer, width, is_dynamic = op.option("layer"), op.option("width"), op.has("scores")
    trees, (lengths, is_live) = Trees(op, "paths"), _lengths(op)
    places = trees.places(width, with_root(op, op("Identity", 0), "scores") if is_dynamic else None)
    nodes, exists = find(op, trees.only_at(layer, places), op.integer(width))
    ids = or_padding(op, exists, take(op, with_root(op, op.integer(-1), _drafts(op)), nodes))
    positions = or_padding(op, op("And", exists, is_live), op("Add", lengths, op.integer(layer - 1)))
    cache_lengths = or_padding(op, is_live, op("Add", lengths, op.integer((layer - 1) * width)))

    if is_dynamic:
        first_above = op("Mul", trees.requests, op.integer(width if layer > 1 else 1))
    else:
        counts = count(op, _is_set(op, trees.only_at(layer - 1, places)), 1)
        first_above = op.unsqueeze(op("CumSum", counts, op.integer(0), exclusive=1), 1)
    above = take(op, places, take(op, trees.parents, nodes))
    hidden_rows = or_padding(op, op("And", exists, _is_set(op, above)), op("Add", first_above, above))
    rows = op("Add", op("Mul", trees.requests, op.integer(width)), op.count_to(op.integer(width)))
    rows = _flat(op, or_padding(op, exists, rows))

    slots = op("Add", op("Mul", op("Sub", trees.depths, op.integer(1)), op.integer(width)), places)
    slots = op.unsqueeze(or_padding(op, _is_set(op, places), slots), 2)
    in_slot = op.fp32(op("Equal", slots, op.count_to(op.integer(layer * width))))  # [B,T,columns]
    is_node = op("Equal", op.unsqueeze(or_padding(op, exists, nodes), 2), op.count_to(trees.nodes))
    seen = op("MatMul", op("MatMul", op.fp32(is_node), op.fp32(trees.ancestors)), in_slot)
    return [
        *_int32(op, ids, positions, _flat(op, cache_lengths)),
        op("Greater", seen, 0),
        *_int32(op, hidden_rows, rows if is_dynamic else _compacted(op, rows)),
    ]


def _proposals(op: Body, width: int) -> tuple[str, str]:
    """[rows, W]: each row's best tokens, and their log-probabilities."""
    tokens = op.slice(best_tokens(op, op.integer(width)), 0, 0, -1)
    logits = op("Where", op("IsNaN", op.fp32("logits")), -math.inf, op.fp32("logits"))
    chosen = take(op, logits, tokens)
    largest = op.slice(chosen, 1, 0, 1)
    total = op("ReduceSum", op("Exp", op("Sub", logits, largest)), op.ints(1))
    chances = op("Sub", op("Sub", chosen, largest), op("Log", total))
    return tokens, op("Where", op("IsNaN", chances), -math.inf, chances)


def eagle_expand(op: Body) -> list[str]:
    """The candidates are the old nodes, and then the proposals."""
    layer, width, one = op.option("layer"), op.option("width"), op.integer(1)
    trees = Trees(op, "paths" if layer else op("Expand", op.integer(-1), op("Shape", "paths")))
    old_scores = with_root(op, op("Identity", 0), "scores")
    rows_each = width if layer else 1
    proposed = op.count_to(op.integer(rows_each * width))
    expanded, has_node = find(
        op, trees.only_at(layer, trees.places(width, old_scores)), op.integer(rows_each)
    )
    parents, has_parent = (
        op("Gather", values, op("Div", proposed, op.integer(width)), axis=1)
        for values in (expanded, has_node)
    )
    tokens, chances = (
        op.reshape(values, trees.batch, op.integer(rows_each * width)) for values in _proposals(op, width)
    )

    def joined(old: str, new: str) -> str:
        return op("Concat", old, new, axis=1)

    scores = joined(old_scores, op("Add", take(op, old_scores, parents), chances))
    child_keys = op("Add", op("Mul", parents, op.integer(width)), op("Mod", proposed, op.integer(width)))
    keys = joined(trees.ids, op("Add", child_keys, trees.nodes))
    exists = joined(op("And", trees.used, op("LessOrEqual", trees.depths, op.integer(layer))), has_parent)
    better = count(op, op("And", beaten(op, scores, keys), op.unsqueeze(exists, 1)))
    kept = op("And", exists, op("Less", better, trees.nodes))
    new_ids = or_padding(op, kept, count(op, op("And", pairs(op, "Less", keys), op.unsqueeze(kept, 1))))
    sources, is_used = find(op, new_ids, trees.nodes)

    # Each old node's path in the new ids, plus 1. A proposal adds itself to its parent's.
    columns = op.count_to(trees.columns)
    in_column = op.int64(op("Equal", op.unsqueeze(trees.depths, 2), columns))
    marks = op("Mul", in_column, op.unsqueeze(op("Add", take(op, new_ids, trees.ids), one), 2))
    old_paths = op.int64(op("MatMul", op.fp32(trees.ancestors), op.fp32(marks)))
    anchors = op.unsqueeze(take(op, joined(trees.ids, parents), sources), 2)
    paths = op("Sub", take(op, old_paths, op("Expand", anchors, op("Shape", "paths"))), one)
    is_new = op.unsqueeze(op("GreaterOrEqual", sources, trees.nodes), 2)
    ends = op("And", is_new, op("Equal", columns, op.integer(layer + 1)))
    paths = or_padding(op, op.unsqueeze(is_used, 2), op("Where", ends, op.unsqueeze(trees.ids, 2), paths))

    tokens = take(op, joined(with_root(op, op.integer(-1), op.int64("draft_ids")), tokens), sources)
    ids, scores = (
        op.slice(values, 1, 1, 2**31)
        for values in (
            or_padding(op, is_used, tokens),
            op("Where", is_used, take(op, scores, sources), -math.inf),
        )
    )
    return [*_int32(op, paths, ids), scores]


def eagle_flatten(op: Body) -> list[str]:
    trees, (lengths, is_live) = Trees(op, "paths"), _lengths(op)
    positions, is_read = op("Add", lengths, trees.depths), op("And", trees.used, is_live)
    if max_length := op.option("max_length"):
        is_read = op("And", is_read, op("Less", positions, op.integer(max_length)))
    tokens = op("Concat", op.unsqueeze(op.int64("roots"), 1), _drafts(op), axis=1)
    numbers = op.empty()
    if op.has("uniform"):
        numbers = _flat(op, op("Where", trees.used, take(op, "uniform", trees.depths), 0))
    ids, positions = _int32(op, *(or_padding(op, is_read, values) for values in (tokens, positions)))
    return [ids, positions, trees.ancestors, numbers]


def eagle_accept(op: Body) -> list[str]:
    trees, (lengths, is_live) = Trees(op, "paths"), _lengths(op)
    drafts, targets = op.int64("input_ids"), op.int64("target_ids")
    matches = op("And", op("Equal", drafts, take(op, targets, trees.parents)), _is_set(op, drafts))
    fails = op("And", op("Not", matches), op("Greater", trees.ids, op.integer(0)))
    is_sound = op("And", trees.used, op("Not", some(op, op("And", trees.ancestors, op.unsqueeze(fails, 1)))))
    is_beaten = some(op, op("And", beaten(op, op.fp32(trees.depths), trees.ids), op.unsqueeze(is_sound, 1)))
    is_best = both(op, is_sound, op("Not", is_beaten), is_live)
    on_path = some(op, op("And", trees.ancestors, op.unsqueeze(is_best, 2)), 1)
    nodes, exists = find(op, or_padding(op, on_path, trees.depths), trees.columns)

    positions = op("Add", lengths, op.count_to(trees.columns))
    hidden_rows = op("Add", op("Mul", trees.requests, trees.nodes), nodes)
    added = op.unsqueeze(count(op, exists, 1), 1)
    last_rows = op("Add", op("Mul", trees.requests, trees.columns), op("Sub", added, op.integer(1)))
    return _int32(
        op,
        *(or_padding(op, exists, x) for x in (take(op, targets, nodes), nodes, positions, hidden_rows)),
        *(_flat(op, or_padding(op, is_live, x)) for x in (last_rows, op("Add", lengths, added))),
    )


def _dense_moves(op: Body) -> tuple[str, str]:
    """[B,slots]: whether each slot gets another, and which of all the slots, end to end."""
    lengths, is_live = _lengths(op)
    batch, slots = op.size("cache", -4), op.size("cache", -3)
    columns = op("Sub", op.count_to(slots), lengths)
    is_inside = both(op, is_live, _is_set(op, columns), op("Less", columns, op.size("nodes", 1)))
    padded = with_root(op, op.integer(-1), op.int64("nodes"))
    nodes = take(op, padded, op("Add", or_padding(op, is_inside, columns), op.integer(1)))
    firsts = op.unsqueeze(op("Mul", op.count_to(batch), slots), 1)
    return _is_set(op, nodes), op("Add", firsts, op("Add", lengths, nodes))


def _paged_moves(op: Body) -> tuple[str, str]:
    """The same, as [blocks, block size]."""
    (lengths, is_live), nodes = _lengths(op), op.int64("nodes")
    blocks, size = op.size("cache", -4), op.size("cache", -3)
    columns, spare = op.count_to(op.size(nodes, 1)), op("Mul", blocks, size)
    moves = op("And", is_live, op("Greater", nodes, columns))
    table = with_root(op, op.integer(-1), op.int64("block_table"))  # a column for the nodes that stay

    def places(offsets: str) -> str:
        slots = op("Add", lengths, offsets)
        block = take(op, table, op("Add", or_padding(op, moves, op("Div", slots, size)), op.integer(1)))
        return _flat(op, op("Where", moves, op("Add", op("Mul", block, size), op("Mod", slots, size)), spare))

    unmoved = op("Expand", op.integer(-1), op.unsqueeze(op("Add", spare, op.integer(1)), 0))
    sources = op.slice(op("ScatterElements", unmoved, places(columns), places(nodes)), 0, 0, -1)
    sources = op.reshape(sources, blocks, size)
    return _is_set(op, sources), sources


def eagle_move(op: Body) -> list[str]:
    cache = op.fp32("cache")
    moves, sources = _paged_moves(op) if op.has("block_table") else _dense_moves(op)
    sizes = op("Shape", cache, end=-4), op.unsqueeze(op("Size", moves), 0), op("Shape", cache, start=-2)
    end_to_end = op("Reshape", cache, op("Concat", *sizes, axis=0), allowzero=1)
    moved = op("Gather", end_to_end, op("Where", moves, sources, op.integer(0)), axis=-3)
    # The last node goes element by element, so the output may be bound to the input.
    return [op("CastLike", op("Where", op.unsqueeze(moves, 2, 3), moved, cache), "cache")]


BODIES = {
    "EaglePrepare": eagle_prepare,
    "EagleExpand": eagle_expand,
    "EagleFlatten": eagle_flatten,
    "EagleAccept": eagle_accept,
    "EagleMove": eagle_move,
}
