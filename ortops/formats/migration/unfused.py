"""Finds the attention calls in a format 1 decoder that was exported with fused=False.

Such a file has each node's body in its place, unoptimised and with constants of its own. The bodies of format
1 are fixed for good, so each argument of a call is at a known place in it.
"""

import itertools
from collections.abc import Iterable

import onnx_ir as ir

from ortops.formats.generation import NEW_PREFIX
from ortops.formats.migration.paging import attention_node

# CachedAttention's inputs, by their names in the graph.
_SHARED = {name: name for name in ("positions", "ancestors", "alibi_slopes", "distance_bias")}
_SHARED |= {"rotary_cos": "cos", "rotary_sin": "sin"}


def _unknown(what: str) -> ValueError:
    return ValueError(f"its attention lacks the {what} that format 1 has")


def _maker(value: ir.Value | None, op: str) -> ir.Node:
    if value is None or (node := value.producer()) is None or node.op_type != op:
        raise _unknown(op)
    return node


def _input(node: ir.Node, index: int) -> ir.Value:
    if index >= len(node.inputs) or (value := node.inputs[index]) is None:
        raise _unknown(f"input of {node.op_type}")
    return value


def _first(nodes: Iterable[ir.Node], op: str) -> ir.Node:
    if (node := next((node for node in nodes if node.op_type == op), None)) is None:
        raise _unknown(op)
    return node


def _reader(node: ir.Node, op: str) -> ir.Node:
    return _first(node.outputs[0].consumers(), op)


def _number(node: ir.Node) -> float:
    """The node's second input, if that is a scalar constant, and else 0."""
    source = _input(node, 1).producer()
    if source is None or source.op_type != "Constant":
        return 0
    return source.attributes.get_int("value_int") or source.attributes.get_float("value_float") or 0


class _Call:
    """The nodes between a call's queries and its result, in the graph's order."""

    def __init__(self, queries: ir.Value, order: dict[ir.Node, int]) -> None:
        # Each body ends with Identity(CastLike(Reshape(y), queries)).
        casts = (node for node in queries.consumers() if node.op_type == "CastLike")
        ends = (cast for cast in casts if (y := _input(cast, 0).producer()) and y.op_type == "Reshape")
        self.end = _reader(_first(ends, "CastLike"), "Identity")
        found, waiting = {self.end}, [self.end]
        self.leaves: dict[str | None, ir.Value] = {}  # the graph's inputs and weights that it reads
        while waiting:
            for value in (value for value in waiting.pop().inputs if value and value is not queries):
                if (node := value.producer()) is None:
                    self.leaves[value.name] = value
                elif node not in found:
                    found.add(node)
                    waiting.append(node)
        self.nodes = sorted(found, key=order.__getitem__)

    def all(self, op: str) -> list[ir.Node]:
        return [node for node in self.nodes if node.op_type == op]

    def scale(self) -> float:
        return float(_number(_reader(_first(self.nodes, "MatMul"), "Mul")))  # the first MatMul is q.k


def _put(graph: ir.Graph, call: _Call, node: ir.Node, results: list[ir.Value]) -> None:
    """The body's nodes are left without readers."""
    graph.insert_after(call.end, node)
    for index, (old, new) in enumerate(zip(results, node.outputs, strict=True)):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.name = f"{old.name}.inlined.{index}"
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def _recover_own(graph: ir.Graph, layer: str, written: list[ir.Value], order: dict[ir.Node, int]) -> None:
    qkv = _input(_maker(_input(_maker(written[0], "Identity"), 0), "CastLike"), 1)
    call = _Call(qkv, order)
    names = _SHARED | {f"{kind}.{layer}": kind for kind in ("key_cache", "value_cache")}
    inputs = {"qkv": qkv} | {names[name]: value for name, value in call.leaves.items() if name in names}
    # Only the heads are counted up to a constant.
    attributes = {"num_heads": max(map(_number, call.all("Range")), default=0), "scale": call.scale()}
    # Every other Less compares with 0, or with a computed value.
    attributes["window"] = max(map(_number, call.all("Less")), default=0)
    for tanh in call.all("Tanh"):
        attributes["softcap"] = _number(_maker(_input(tanh, 0), "Div"))
    # x / Sqrt(mean + eps) * Cast(gains), first for the keys.
    for name, root in zip(("k_norm", "q_norm"), call.all("Sqrt"), strict=False):
        attributes["eps"] = float(_number(_maker(_input(root, 0), "Add")))
        inputs[name] = _input(_maker(_input(_reader(_reader(root, "Div"), "Mul"), 1), "Cast"), 0)
    # The caller gives every node the step's own cache_lengths.
    known = {*inputs.values(), call.leaves.get("cache_lengths")}
    if strange := [name for name, value in call.leaves.items() if value not in known]:
        raise ValueError(f"its attention reads {strange[0]}, which that of format 1 does not")
    node = attention_node("CachedAttention", inputs, attributes, 3)
    _put(graph, call, node, [call.end.outputs[0], *written])


def _recover_cross(graph: ir.Graph, kv: ir.Value, order: dict[ir.Node, int]) -> None:
    start = order[_first(kv.consumers(), "Cast")]
    q = _input(_first(itertools.islice(order, start, None), "CastLike"), 1)  # the body's only one
    call = _Call(q, order)
    node = attention_node("Attention", {"q": q, "k": kv}, {"scale": call.scale()}, 1)
    _put(graph, call, node, [*call.end.outputs])


def recover_attention(graph: ir.Graph) -> None:
    """Puts CachedAttention and Attention nodes, with what `make_paged` reads, in place of their bodies."""
    order = {node: index for index, node in enumerate(graph)}
    outputs = {value.name: value for value in graph.outputs}
    for value in graph.inputs:
        kind, _, layer = (value.name or "").partition(".")
        if kind == "cross":
            _recover_cross(graph, value, order)
        elif kind == "key_cache":
            names = [f"{NEW_PREFIX}{cache}.{layer}" for cache in ("key_cache", "value_cache")]
            if missing := [name for name in names if name not in outputs]:
                raise ValueError(f"its graph lacks {', '.join(missing)}")
            _recover_own(graph, layer, [outputs[name] for name in names], order)
