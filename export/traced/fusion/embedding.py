"""Folds a sum of embeddings into the LayerNorm after it."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ortops.export.ops.norm import LAYER_NORM
from ortops.export.ops.tokens import EMBED_LAYER_NORM
from ortops.export.traced.fusion.graph import (
    Rewriter,
    arguments,
    aten,
    both_orders,
    is_op,
    same_sizes,
    sole_user,
    value,
)


def _is_lookup(node: Any) -> bool:
    return is_op(node, aten.embedding.default) and value(node.args[1]).dtype == torch.int64


def _terms(operands: list[tuple[Any, Any]]) -> list[Node]:
    """A sum's lookups in the order in which they are added, from its operands each way round. Or nothing."""
    for earlier, last in operands:
        if _is_lookup(last) and sole_user(last) and isinstance(earlier, Node) and sole_user(earlier):
            terms = [earlier] if _is_lookup(earlier) else _terms(both_orders(earlier, aten.add.Tensor))
            if terms and _repeats_over(last, terms[0]):
                return [*terms, last]
    return []


def _repeats_over(lookup: Node, first: Node) -> bool:
    own, full = list(value(lookup).shape), value(first).shape
    while len(own) > 1 and same_sizes(own[:1], [1]):
        del own[0]
    alike = value(lookup).dtype == value(first).dtype and value(lookup).ndim <= len(full)
    # Two dynamic sizes are equal if they can be added, though a slice of positions hides that.
    return alike and all(
        same_sizes([mine], [theirs]) or not (isinstance(mine, int) or isinstance(theirs, int))
        for mine, theirs in zip(own, full[-len(own) :], strict=True)
    )


def rewrite(rewriter: Rewriter) -> None:
    """After the norms have been found."""
    for norm in rewriter.nodes(LAYER_NORM.overload):
        call, y = arguments(norm), sole_user(norm)
        if y is None or y.args[1:] != (0,) or y.target != operator.getitem:
            continue
        x, residual = call["x"], call["residual"]
        if call["zero_centered"] or call["row_count"] is not None:
            continue
        if residual is not None:
            terms = _terms([(x, residual), (residual, x)])
        else:
            terms = _terms(both_orders(x, aten.add.Tensor)) if sole_user(x) else []
        if 2 <= len(terms) <= 3:
            lookups = {}
            for suffix, term in zip(("", "2", "3"), terms, strict=False):
                lookups[f"table{suffix}"], lookups[f"ids{suffix}"] = term.args[:2]
            kept = {name: call[name] for name in ("weight", "bias", "eps")}
            rewriter.replace_with_op(y, EMBED_LAYER_NORM, *EMBED_LAYER_NORM.with_defaults(**lookups, **kept))
