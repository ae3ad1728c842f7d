"""The places in a model's outputs that belong to padded tokens."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.optimizer.examples import Feed, marks_padding
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import arguments


class Padding(NamedTuple):
    mask: str  # an input [B,S]
    axes: dict[str, int]  # of each output [B,...] that has one for the mask's last tokens
    value: int = 0  # of the mask, at padding
    only_leading: bool = False  # later padding sees the tokens before it

    @staticmethod
    def of(graph: Graph, mask: ir.Value, queries: ir.Value) -> "Padding":
        """`queries` [B,S,...] has fewer tokens than the mask where there is a KV cache."""
        wanted = [graph[x].reshaped(lambda shape: shape[:2]).shapes for x in (mask, queries)]
        axes = {}
        for y in filter(graph.knows, graph.model.graph.outputs):
            for axis in reversed(range(1, len(graph.shape(y)))):
                if tuple((shape[0], shape[axis]) for shape in graph[y].shapes) in wanted:
                    axes[str(y.name)] = axis
        return Padding(str(mask.name), axes)

    def cleared(self, name: str, y: Any, feed: Feed) -> Any:
        if not (axis := self.axes.get(name)):
            return y
        y = np.moveaxis(y, axis, 1).copy()
        is_padding = feed[self.mask] == self.value
        is_padding = np.logical_and.accumulate(is_padding, 1) if self.only_leading else is_padding
        y[is_padding[:, -y.shape[1] :]] = 0
        return y


def of_blind_queries(graph: Graph) -> Padding | None:
    """In a decoder, a padded token may see no key. It gets zeros, where the source averages the values."""
    found = []
    for given in map(arguments, graph.nodes("ortops.Attention")):
        mask = given.get("mask")
        is_per_query = bool(mask) and graph.shape(given["mask"])[-2:-1] > (1,)
        if not (is_per_query or (mask and given.get("causal"))):
            continue
        shapes = zip(graph[given["q"]].shapes, graph[given["mask"]].shapes, strict=True)
        keys = tuple((*q[:1], *visible[-1:]) for q, visible in shapes)
        for x in (x for x in graph.inputs_behind(given["mask"]) if graph[x].shapes == keys):
            padding = Padding.of(graph, x, given["q"])
            found.append(padding._replace(value=marks_padding(x), only_leading=not is_per_query))
    return min(found, key=lambda padding: padding.only_leading, default=None)
