"""The places in a model's outputs that belong to padded tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ortops.optimizer.examples import Feed, marks_padding
from ortops.optimizer.graph import Graph
from ortops.optimizer.nodes import ancestors, arguments
from ortops.verify.parity import Outputs


def _from_inputs(graph: Graph, mask: ir.Value) -> Callable[[Feed], Any]:
    """Computes the mask, which standard nodes make from the model's inputs."""
    name, needed = str(mask.name), ancestors(mask)
    if not needed:
        return lambda feed: feed[name]
    nodes = [node for node in graph.model.graph if node in needed]
    read = {x for node in nodes for x in node.inputs if x}
    inputs = [str(x.name) for x in read if x.is_graph_input()]
    stored = {str(x.name): x.const_value.numpy() for x in read if x.const_value is not None}
    proto = onnx.helper.make_graph(list(map(ir.to_proto, nodes)), name, [], [])
    evaluator: Any = ReferenceEvaluator(proto, opsets=dict(graph.model.opset_imports))
    return lambda feed: evaluator.run([name], stored | {x: feed[x] for x in inputs})[0]


class Padding(NamedTuple):
    mask: Callable[[Feed], Any]  # [B,S]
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
        return Padding(_from_inputs(graph, mask), axes)

    def cleared(self, outputs: Outputs, feed: Feed) -> Outputs:
        """With zeros at padding."""
        is_padding = self.mask(feed) == self.value
        is_padding = np.logical_and.accumulate(is_padding, 1) if self.only_leading else is_padding
        cleared = {name: outputs[name].copy() for name in self.axes if name in outputs}
        for name, y in cleared.items():
            y = np.moveaxis(y, self.axes[name], 1)
            if y.shape[1] <= is_padding.shape[1] and len(is_padding) in (1, len(y)):
                y[np.broadcast_to(is_padding[:, is_padding.shape[1] - y.shape[1] :], y.shape[:2])] = 0
        return {**outputs, **cleared}


def of_blind_queries(graph: Graph) -> Padding | None:
    """A padded token may see no key, if its attention is causal or local. It gets zeros, where the source
    averages the values.
    """
    found = []
    for given in map(arguments, graph.nodes("ortops.Attention")):
        if not ((mask := given.get("mask")) and graph.knows(mask) and graph.knows(given["q"])):
            continue
        is_local = graph.shape(mask)[-2:-1] > (1,) or bool(given.get("window"))
        if not (is_local or given.get("causal")):
            continue
        shapes = zip(graph[given["q"]].shapes, graph[mask].shapes, strict=True)
        keys = tuple((*q[:1], *visible[-1:]) for q, visible in shapes)
        for x in (x for x in graph.inputs_behind(mask) if graph[x].shapes == keys):
            padding = Padding.of(graph, x, given["q"])
            found.append(padding._replace(value=marks_padding(x), only_leading=not is_local))
    return min(found, key=lambda padding: padding.only_leading, default=None)
