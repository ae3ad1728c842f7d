"""From format 1 to 2: a padded batch over dense KV caches becomes a flat step over paged ones.

Only attention tells tokens apart. Every other node works on the last axis, and so takes [tokens, size] as it
took [batch, tokens, size].
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortops import _C
from ortops.formats.generation import CROSS, NEW_PREFIX, TABLE_PREFIX, cache_axes, group_of, table_axes

_SAMPLING = ("uniform", "temperature", "top_k", "top_p", "logit_bias")
_PER_TOKEN = ("input_ids", "positions", "hidden_rows")


def attention_node(
    op: str, inputs: Mapping[str, ir.Value | None], attributes: Mapping[str, float], outputs: int
) -> ir.Node:
    ordered = [inputs.get(argument.name) for argument in _C.OPS[op].inputs]
    while ordered[-1] is None:
        ordered.pop()
    return ir.node(op, ordered, attributes, domain=_C.DOMAIN, num_outputs=outputs)


def _named(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {value.name or "": value for value in values}


def require_format1_decoder(graph: ir.Graph) -> None:
    inputs, outputs = _named(graph.inputs), _named(graph.outputs)
    missing = {"input_ids", "positions", "logit_rows", "key_cache.0"} - inputs.keys()
    if missing := missing | ({"logits", f"{NEW_PREFIX}key_cache.0"} - outputs.keys()):
        raise ValueError(f"its graph lacks {', '.join(sorted(missing))}")


def _size(value: ir.Value | None, axis: int) -> int:
    if (
        value is None
        or len(value.shape or ()) <= axis
        or not isinstance(size := (value.shape or [])[axis], int)
    ):
        raise ValueError("its attention has a cache of unknown shape")
    return size


class _Pager:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._inputs = graph, _named(graph.inputs)
        self._head_size = _size(self._inputs["key_cache.0"], 3)
        axes = {"positions": "tokens", "query_starts": "bounds", "cache_lengths": "sequences"}
        self._step = {name: self._input(name, [axis]) for name, axis in axes.items()}
        self._step |= {name: self._input(name, [1], ir.DataType.INT64) for name in ("max_queries", "balance")}

    def _input(self, name: str, axes: Sequence[int | str], kind: ir.DataType = ir.DataType.INT32) -> ir.Value:
        """The graph's own with these axes, or else a new one."""
        if name not in self._inputs:
            self._inputs[name] = ir.Value(name=name, type=ir.TensorType(kind))
            self._graph.inputs.append(self._inputs[name])
        self._inputs[name].shape = ir.Shape(axes)
        return self._inputs[name]

    def flatten_tokens(self) -> None:
        for name in self._inputs.keys() & _PER_TOKEN:
            self._input(name, ["tokens"])
        if "ancestors" in self._inputs:
            self._input("ancestors", ["tokens", "tree"])
        if features := _named(self._graph.outputs).get("features"):
            features.shape = ir.Shape(["tokens", _size(features, 2)])
        for node in self._graph:
            if node.op_type == "Concat" and node.attributes.get_int("axis") == 2:  # EAGLE-3's features
                node.attributes["axis"] = ir.AttrInt64("axis", 1)

    def page_attention(self) -> None:
        for node in [node for node in self._graph if node.domain == _C.DOMAIN]:
            if node.op_type in ("CachedAttention", "Attention"):
                names = (argument.name for argument in _C.OPS[node.op_type].inputs)
                given = {name: value for name, value in zip(names, node.inputs, strict=False) if value}
                (self._cross if node.op_type == "Attention" else self._own)(node, given)

    def _own(self, node: ir.Node, given: dict[str, ir.Value]) -> None:
        group = group_of(node.attributes.get_int("window"))
        axes = cache_axes(group, _size(given.get("key_cache"), 2), _size(given.get("key_cache"), 3))
        for cache in (given["key_cache"], given["value_cache"], *node.outputs[1:]):
            cache.shape = ir.Shape(axes)
        self._replace(node, given | self._step, group, {name: x.value for name, x in node.attributes.items()})

    def _cross(self, node: ir.Node, given: dict[str, ir.Value]) -> None:
        # [batch, source, 2 * H * D] holds a token's keys and then its values, as a slot does.
        heads = _size(given.get("k"), 2) // (2 * self._head_size)
        given["k"].shape = ir.Shape(cache_axes(CROSS, 2 * heads, self._head_size))
        lengths = self._input("source_lengths", ["sequences"])
        inputs = self._step | {"qkv": given["q"], "key_cache": given["k"], "cache_lengths": lengths}
        self._replace(
            node, inputs, CROSS, {"num_heads": heads, "scale": node.attributes.get_float("scale", math.nan)}
        )

    def _replace(
        self, node: ir.Node, inputs: dict[str, ir.Value], group: str, attributes: dict[str, float]
    ) -> None:
        inputs["block_table"] = self._input(TABLE_PREFIX + group, table_axes(group))
        paged = attention_node("PagedAttention", inputs, attributes, len(node.outputs))
        paged.name = node.name
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], [paged], node.outputs, paged.outputs
        )


def _drop_sampling(model: ir.Model) -> None:
    graph = model.graph
    if tokens := _named(graph.outputs).get("tokens"):
        graph.outputs.remove(tokens)
    passes.RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if value.name in _SAMPLING]:
        graph.inputs.remove(value)


def make_paged(model: ir.Model) -> None:
    """In place. The graph's attention must be ai.ortops nodes."""
    _drop_sampling(model)
    pager = _Pager(model.graph)
    pager.flatten_tokens()
    pager.page_attention()
