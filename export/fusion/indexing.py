"""Turns x[rows, cols], with each index along its own axis, into plain gathers.

Hugging Face builds attention masks that way. It would export as GatherND, which no CUDA graph can hold.
"""

from typing import Any

import torch

from ortops.export.fusion.graph import Rewriter, aten, is_tensor, value


def _varying_axis(index: Any, rank: int) -> int | None:
    """The one axis, of `rank` after broadcasting, where an integer index is not of size 1."""
    shape = value(index).shape
    axes = [
        rank - len(shape) + i for i, size in enumerate(shape) if not (isinstance(size, int) and size == 1)
    ]
    return axes[0] if len(axes) == 1 else None


def rewrite(rewriter: Rewriter) -> None:
    for node in rewriter.nodes(aten.index.Tensor):
        source: Any = node.args[0]
        indices: Any = node.args[1]
        if not all(is_tensor(index) and value(index).dtype == torch.int64 for index in indices):
            continue
        rank = max(value(index).ndim for index in indices)
        # An index of one element has no axis of its own, and takes the next free one.
        axes: list[int] = []
        for index in indices:
            is_single = all(isinstance(size, int) and size == 1 for size in value(index).shape)
            axis = (axes[-1] + 1 if axes else 0) if is_single else _varying_axis(index, rank)
            if axis is None or axis >= rank or (axes and axis <= axes[-1]):
                break
            axes.append(axis)
        if len(axes) < len(indices):
            continue

        for axis, index in enumerate(indices):
            flat = rewriter.insert(node, aten.reshape.default, index, [-1])
            source = rewriter.insert(node, aten.index_select.default, source, axis, flat)
        for axis in sorted(set(range(rank)) - set(axes)):
            source = rewriter.insert(node, aten.unsqueeze.default, source, axis)
        rewriter.replace(node, source)
