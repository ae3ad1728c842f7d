"""Turns table[ids], and x[rows, cols] with each index along its own axis, into plain gathers.

Hugging Face finds positions and builds masks that way. It would export as GatherND, which ORT 1.30 cannot
capture.
"""

from typing import Any

import torch

from ortops.export.traced.fusion.graph import Rewriter, aten, is_tensor, value


def _own_axes(indices: list[Any], rank: int) -> list[int] | None:
    """The axis, of `rank` after broadcasting, that each index varies along. None unless they ascend."""
    axes: list[int] = []
    for index in indices:
        sizes = enumerate(value(index).shape, start=rank - value(index).ndim)
        varying = [axis for axis, size in sizes if not (isinstance(size, int) and size == 1)]
        next_free = axes[-1] + 1 if axes else 0
        axis = varying[0] if varying else next_free  # an index of one element fits anywhere
        if len(varying) > 1 or not next_free <= axis < rank:
            return None
        axes.append(axis)
    return axes


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(aten.index.Tensor):
        source: Any = node.args[0]
        indices: Any = node.args[1]
        if not all(is_tensor(index) and value(index).dtype == torch.int64 for index in indices):
            continue
        rank = max(value(index).ndim for index in indices)
        axes = _own_axes(indices, rank)
        if axes is None:
            if len(indices) == 1 and value(source).ndim == 2:
                rewriter.replace(node, rewriter.insert(node, aten.embedding.default, source, indices[0]))
            continue

        for axis, index in enumerate(indices):
            flat = rewriter.insert(node, aten.reshape.default, index, [-1])
            source = rewriter.insert(node, aten.index_select.default, source, axis, flat)
        for axis in sorted(set(range(rank)) - set(axes)):
            source = rewriter.insert(node, aten.unsqueeze.default, source, axis)
        rewriter.replace(node, source)
