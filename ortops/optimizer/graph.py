"""A model under rewriting, with what its trials showed of each value and what can be proved of it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ortops import _C
from ortops.optimizer.nodes import attribute, is_used, kind, made_by
from ortops.optimizer.probing import Facts, Shape
from ortops.optimizer.proof.algebra import Dims, UnprovenError, equal
from ortops.optimizer.proof.shapes import Shapes
from ortops.runtime import arrays

Made = TypeVar("Made")

_NEVER_REWRITTEN = {
    **dict.fromkeys(["If", "Loop", "Scan"], "the nodes of a subgraph are not rewritten"),
    **dict.fromkeys(["MatMulInteger", "QLinearMatMul", "QAttention"], "it is quantised"),
    "GroupQueryAttention": "it has a KV cache; `ortops export` writes decoders for generation",
}


class UnfitError(Exception):
    """Says why a node stays as it is."""


class Graph:
    """New nodes go last, and `tidy` puts them in their places."""

    def __init__(
        self,
        model: ir.Model,
        facts: dict[ir.Value, Facts],
        keeps_averages: bool = False,
        will_be_narrowed: bool = False,
    ) -> None:
        """With `keeps_averages`, a query that a finite mask leaves without a key has the source's result.

        With `will_be_narrowed`, our fp32 nodes are going to run in 16 bits.
        """
        self.keeps_averages, self.will_be_narrowed = keeps_averages, will_be_narrowed
        self.blinding: set[ir.Value] = set()  # the masks that may give such a query zeros
        self.model, self._facts = model, facts
        self.shapes = Shapes(model, facts)
        self.trials = range(len(next(iter(facts.values())).shapes))
        self._reasons: dict[ir.Node, str] = {}
        self._made: dict[object, Any] = {}
        nodes = list(model.graph.all_nodes())
        taken = {value.name for value in (*facts, *(y for node in nodes for y in node.outputs))}
        taken |= {node.name for node in nodes}
        self._names = (name for n in itertools.count() if (name := f"ortops_{n}") not in taken)

    def nodes(self, *kinds: str) -> list[Any]:
        return [node for node in self.model.graph if kind(node) in kinds]

    def knows(self, value: ir.Value) -> bool:
        return value in self._facts

    def __getitem__(self, value: ir.Value) -> Facts:
        if value not in self._facts:
            raise UnfitError("a subgraph or a sequence has a part in it")
        return self._facts[value]

    def shape(self, value: ir.Value) -> Shape:
        """In the first trial. It holds for all inputs only in its rank, and for a constant."""
        return self[value].shapes[0]

    def dims(self, value: ir.Value) -> Dims:
        """For all inputs."""
        try:
            return self.shapes.of(value)
        except UnprovenError:
            raise UnfitError("a subgraph or a sequence has a part in it") from None

    def size(self, value: ir.Value, axis: int) -> int:
        if not (size := self.dims(value)[axis]).is_Integer:
            raise UnfitError("its width or its heads are not known to be the same for all inputs")
        return int(size)

    def same_shape(self, first: ir.Value, second: ir.Value) -> bool:
        return equal(self.dims(first), self.dims(second))

    def dtypes(self) -> set[int]:
        """Of the values between nodes. uint8 counts as int8."""
        found = {self._facts[y].dtype for node in self.model.graph for y in node.outputs if y in self._facts}
        return {ir.DataType.INT8 if dtype == ir.DataType.UINT8 else dtype for dtype in found}

    def is_constant(self, value: ir.Value | None, depth: int = 4) -> bool:
        """A weight that no run can replace, or simple work on such."""
        if value is None or value not in self._facts or value.is_graph_input():
            return False
        if node := made_by(value, "Identity", "Cast", "Transpose", "Add"):
            return depth > 0 and all(self.is_constant(x, depth - 1) for x in node.inputs)
        return value.const_value is not None

    def constant(self, value: Any) -> Any:
        """The array of a constant, or else None."""
        return self.reader(value)() if self.is_constant(value) else None

    def reader(self, value: Any) -> Callable[[], Any]:
        """Gives a constant's array later, when its nodes may be gone."""
        if (node := value.producer()) is None:
            return value.const_value.numpy  # type: ignore[no-any-return]
        first, *others = map(self.reader, node.inputs)

        def read() -> Any:
            x = first().transpose(attribute(node, "perm")) if node.op_type == "Transpose" else first()
            return np.asarray(x + others[0]() if others else x, arrays.NUMPY_DTYPES.get(self[value].dtype))

        return read

    def behind(self, value: ir.Value) -> set[ir.Value]:
        """The value, and those whose elements it is made from."""
        found, waiting = set(), [value]
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                if (node := value.producer()) and node.op_type not in ("Shape", "Size"):
                    waiting += filter(None, node.inputs)
        return found

    def inputs_behind(self, value: ir.Value) -> list[ir.Value]:
        return [x for x in self.behind(value) if x.is_graph_input()]

    def number(self, value: ir.Value | None) -> float | None:
        """Of a value with one element, which no input or size changes."""
        return None if value is None else self.shapes.number(value)

    def weight(self, make: Callable[[], Any], dtype: int, shape: Sequence[int]) -> ir.Value:
        """Made when it is written, so that a large model is not in memory twice."""
        name, numpy_dtype = next(self._names), arrays.NUMPY_DTYPES[dtype]
        tensor = ir.LazyTensor(
            lambda: ir.tensor(np.array(make(), numpy_dtype, order="C").reshape(shape)),
            ir.DataType(dtype),
            ir.Shape(shape),
            name=name,
        )
        value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=tensor.shape)
        self.model.graph.register_initializer(value)
        self._facts[value] = Facts(dtype, (tuple(shape),) * len(self.trials))
        return value

    def literal(self, given: Any, dtype: int = ir.DataType.INT64) -> ir.Value:
        return self.weight(lambda: given, dtype, np.shape(given))

    def once(self, key: object, make: Callable[[], Made]) -> Made:
        """Shares a new value, or options that hold some, between the layers that need it."""
        made = self._made.get(key)
        values = (x for x in (made.values() if isinstance(made, dict) else [made]) if isinstance(x, ir.Value))
        if made is None or any((x.producer() or x).graph is None for x in values):  # unused, and removed
            self._made[key] = made = make()
        return made

    def add(self, node: ir.Node, results: Sequence[Facts | None]) -> Sequence[ir.Value]:
        node.name = next(self._names)
        for value, facts in zip(node.outputs, results, strict=True):
            value.name = next(self._names) if facts else ""
            if facts:
                self._facts[value] = facts
                value.type = ir.TensorType(ir.DataType(facts.dtype))
                value.shape = ir.Shape([None] * len(facts.shapes[0]))
        self.model.graph.append(node)
        self.shapes.infer(node)
        return node.outputs

    def standard(self, op: str, inputs: Sequence[ir.Value], result: Facts, **attributes: Any) -> ir.Value:
        """Only for ops that are spelt alike in every opset."""
        return self.add(ir.node(op, inputs, attributes), [Facts(result.dtype, result.shapes)])[0]

    def cast(self, x: ir.Value, dtype: int) -> ir.Value:
        if self[x].dtype == dtype:
            return x
        return self.once(
            (x, dtype), lambda: self.standard("Cast", [x], Facts(dtype, self[x].shapes), to=int(dtype))
        )

    def reshape(self, x: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """A size of 0 keeps that axis, and -1 takes the rest."""

        def changed(shape: Shape) -> Shape:
            return np.broadcast_to(0, shape).reshape([size or shape[i] for i, size in enumerate(sizes)]).shape

        return self.once(
            (x, *sizes, "reshape"),
            lambda: self.standard("Reshape", [x, self.literal(sizes)], self[x].reshaped(changed)),
        )

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        result = self[x].reshaped(lambda shape: [shape[axis] for axis in order])
        return self.standard("Transpose", [x], result, perm=list(order))

    def squeeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        result = self[x].reshaped(lambda shape: [n for axis, n in enumerate(shape) if axis not in axes])
        return self.once((x, *axes, "squeeze"), lambda: self.over_axes("Squeeze", x, axes, result))

    def unsqueeze(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        result = self[x].reshaped(lambda shape: np.expand_dims(np.broadcast_to(0, shape), tuple(axes)).shape)
        return self.once((x, *axes, "unsqueeze"), lambda: self.over_axes("Unsqueeze", x, axes, result))

    def over_axes(self, op: str, x: ir.Value, axes: Sequence[int], result: Facts, **others: Any) -> ir.Value:
        """For an op whose axes became an input in opset 13."""
        if self.model.opset_imports[""] < 13:
            return self.standard(op, [x], result, axes=list(axes), **others)
        return self.standard(op, [x, self.literal(axes)], result, **others)

    def ours(self, op: str, **given: Any) -> Sequence[ir.Value]:
        """One of our nodes, from its inputs and attributes by name. The op's own checks judge each trial."""
        signature, given = _C.OPS[op], {name: x for name, x in given.items() if x is not None}
        inputs = [given.get(known.name) for known in signature.inputs]
        attributes = {known.name: given.get(known.name, known.default) for known in signature.attributes}
        on_host = {
            e.name: self.constant(given[e.name]) for e in signature.inputs if e.on_host and e.name in given
        }
        addresses = [on_host[e.name].ctypes.data if e.name in on_host else 0 for e in signature.inputs]
        try:
            plans = [
                signature.check(
                    [
                        x and (address, self[x].dtype, self[x].shapes[trial])
                        for x, address in zip(inputs, addresses, strict=True)
                    ],
                    list(attributes.values()),
                )
                for trial in self.trials
            ]
        except (TypeError, ValueError) as error:
            raise UnfitError(str(error)) from error
        results = [
            planned[0] and Facts(planned[0][0], tuple(tuple(shape) for _, shape in planned))
            for planned in zip(*plans, strict=True)
        ]
        while inputs[-1] is None:
            inputs.pop()
        while results[-1] is None:
            results.pop()
        self.model.opset_imports[_C.DOMAIN] = 1
        written = {name: int(x) if isinstance(x, bool) else x for name, x in attributes.items()}
        return self.add(ir.node(op, inputs, written, domain=_C.DOMAIN, num_outputs=len(results)), results)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """An output of the model keeps its name."""
        if not is_used(old):
            return
        if self[old].shapes != self[new].shapes:
            raise UnfitError("it broadcasts its result")
        self.shapes.learn(self.dims(old), self.dims(new))
        new = self.cast(new, self[old].dtype)
        if old.is_graph_output():
            old.name, new.name = new.name, old.name
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def replace_node(self, old: ir.Node, results: Sequence[ir.Value]) -> None:
        for value, new in zip(old.outputs, results, strict=False):
            self.replace(value, new)

    @contextmanager
    def attempt(self, node: ir.Node) -> Iterator[None]:
        """A block that raises UnfitError leaves the node, and the report gives the reason."""
        try:
            yield
        except UnfitError as error:
            self._reasons.setdefault(node, str(error))

    def require_plain(self, node: ir.Node, inputs: int, attributes: Mapping[str, Any]) -> None:
        """The node has no further inputs or outputs. Of `attributes`, a None allows any value."""
        if any(node.inputs[inputs:]) or any(map(is_used, node.outputs[1:])):
            raise UnfitError("it has a KV cache, or further inputs or results")
        for name in node.attributes:
            if name not in attributes or attributes[name] not in (None, attribute(node, name)):
                raise UnfitError(f"its attribute {name} is {attribute(node, name)}")

    def tidy(self) -> None:
        self.model.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)

    def left(self) -> dict[ir.Node, str]:
        """The standard nodes that could not be rewritten, and why."""
        nodes = (node for node in self.model.graph if node.domain != _C.DOMAIN)
        reasons = ((node, self._reasons.get(node) or _NEVER_REWRITTEN.get(node.op_type)) for node in nodes)
        return {node: reason for node, reason in reasons if reason}
