"""The places in a model's outputs that belong to padded tokens."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.optimizer.examples import Feed, marks_padding
from ortops.optimizer.graph import Graph, arguments


class Padding(NamedTuple):
    mask: str  # an input [B,S]
    axes: dict[str, int]  # of each output [B,...] that has one for the mask's last tokens
    value: int = 0  # of the mask, at padding

    @staticmethod
    def of(graph: Graph, mask: ir.Value, queries: ir.Value) -> "Padding":
        """`queries` [B,S,...] has fewer tokens than the mask where there is a cache."""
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
        y[feed[self.mask][:, -y.shape[1] :] == self.value] = 0
        return y


def of_blind_queries(graph: Graph) -> Padding | None:
    """In a decoder, a padded token may see no key. It gets zeros, where the source averages the values."""
    for given in map(arguments, graph.nodes("ortops.Attention")):
        if "mask" in given and (given.get("causal") or graph.shape(given["mask"])[-2:-1] > (1,)):
            keys = graph[given["mask"]].reshaped(lambda shape: (*shape[:1], *shape[-1:])).shapes
            for mask in graph.inputs_behind(given["mask"]):
                if graph[mask].shapes == keys:
                    return Padding.of(graph, mask, given["q"])._replace(value=marks_padding(mask))
    return None
