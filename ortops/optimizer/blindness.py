"""Queries that see no key. Under a finite mask they average the values, and under ours they get zeros."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from ortops.optimizer import masks, token_axes
from ortops.optimizer.encoders import before_casts, has_plain_layout, unviewed
from ortops.optimizer.graph import Graph, UnfitError
from ortops.optimizer.nodes import arguments, kind
from ortops.optimizer.proof.algebra import Dims, Domain, Expr, UnprovenError, equal, natural
from ortops.optimizer.proof.elements import stretched
from ortops.optimizer.rows import has_tokens
from ortops.optimizer.unread import drops_padding
from ortops.verify.difference import HIDING

AVERAGE_IS_READ = "a query may see no key, and the model may read the average that it then gets"
_INDEX = tuple(map(natural, "bhq"))


def is_finite(graph: Graph, term: ir.Value) -> bool:
    """Whether a bias may hide keys by a finite number."""
    numbers = {abs(number) for x in graph.behind(term) if (number := graph.number(x))}
    return math.inf not in numbers or any(-HIDING <= number < math.inf for number in numbers)


def _sees_itself(graph: Graph, mask: ir.Value, scores: Dims) -> bool:
    elements = graph.shapes.elements(Domain(dict(zip(_INDEX, scores, strict=False))))
    with suppress(UnprovenError):
        index = stretched((*_INDEX, _INDEX[2]), graph.dims(mask), scores)
        return equal(scores[2:3], scores[3:]) and bool(elements.at(mask, index))
    return False


def must_average(graph: Graph, options: masks.Options, scores: Dims) -> bool:
    """For the options that stand for a finite mask: whether they may not, as a query could be left blind.

    Padding alone does that only in a sequence without any token.
    """
    if not (mask := options.get("mask")):
        return False
    differs_by_query = options.get("causal") or options.get("window") or masks.has_query_axis(graph, mask)
    if not differs_by_query or _sees_itself(graph, mask, scores):
        return False
    graph.blinding.add(mask)
    return graph.keeps_averages


def require_no_average(graph: Graph, options: masks.Options, scores: Dims) -> None:
    """For a node whose average no bias of ours could give."""
    if must_average(graph, options, scores):
        raise UnfitError(AVERAGE_IS_READ)


def _padding(graph: Graph, attention: ir.Node) -> ir.Value | None:
    """[B,Sk], if the node hides those keys from all queries, and keeps its queries apart on axis 1."""
    mask = arguments(attention).get("mask")
    if not (mask and has_plain_layout(attention) and graph.dims(mask)[1:-1] == (1, 1)):
        return None
    return graph.once((mask, "padding"), lambda: before_casts(graph, unviewed(graph, mask)))


def _cached_keys(graph: Graph, attention: ir.Node) -> Expr:
    given = arguments(attention)
    return graph.dims(given.get("k", given["q"]))[1] - graph.dims(given["q"])[1]


def _keeps_to_padding(
    graph: Graph, attention: ir.Node, read: Mapping[ir.Value, int], padding: ir.Value
) -> bool:
    """Whether values that differ at padding, on the axes in `read`, change only padded queries."""
    given = arguments(attention)
    names = {name for name, x in given.items() if isinstance(x, ir.Value) and x in read}
    if not (has_plain_layout(attention) and names <= {*"qkv"} and set(read.values()) <= {1}):
        return False
    return (names == {"q"} and "k" in given) or _padding(graph, attention) is padding


def _reaches_only_padding(graph: Graph, blinded: Sequence[ir.Node]) -> bool:
    # A query sees its own key, the one as far from the end, unless that is padding.
    padding, *others = {_padding(graph, node) for node in blinded}
    cached = [_cached_keys(graph, node) for node in blinded]
    if others or not padding or not all(count.is_nonnegative for count in cached):
        return False
    # Without a window, only padding before the first token is blind. So the last position never is.
    is_leading = not any(arguments(node).get("window") for node in blinded)
    tokens = None if any(cached) else graph.dims(blinded[0].outputs[0])[:2]

    def is_dropped(node: ir.Node, x: ir.Value) -> bool:
        if kind(node) in ("Shape", "Size") or (
            is_leading and token_axes.takes_last(graph, node, x, spoilt[x])
        ):
            return True
        is_rows = tokens is not None and spoilt[x] == 1 and has_tokens(graph, x, tokens)
        return is_rows and drops_padding(graph, node, x, padding)

    spoilt: dict[ir.Value, int] = {}  # the values that may differ at padding, with their token axes
    for node in graph.model.graph.all_nodes():
        if node.graph is not graph.model.graph and spoilt.keys() & node.inputs:
            return False
        read = {x: spoilt[x] for x in node.inputs if x and x in spoilt and not is_dropped(node, x)}
        if not read and node not in blinded:
            continue
        if kind(node) == "ortops.Attention":
            axis = 1 if _keeps_to_padding(graph, node, read, padding) else None
        else:
            axis = token_axes.after(graph, node, read)
        if axis is None:
            return False
        spoilt |= dict.fromkeys(node.outputs, axis)
    return True


def goes_unread(graph: Graph) -> bool:
    """After the rewrites: whether the zeros reach nothing but the padding of the model's outputs."""
    blinded = [x for x in graph.nodes("ortops.Attention") if arguments(x).get("mask") in graph.blinding]
    with suppress(UnfitError):
        return not blinded or _reaches_only_padding(graph, blinded)
    return False
