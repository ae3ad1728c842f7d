"""Each value's shape, in terms of the inputs' sizes. A size that no rule gives is an unknown of its own."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import sympy

from ortops.formats import guards
from ortops.optimizer.nodes import attribute, inputs_of, kind, made_by
from ortops.optimizer.probing import Facts
from ortops.optimizer.proof.algebra import (
    ONE,
    ZERO,
    Broadcast,
    Dims,
    Domain,
    Expr,
    Index,
    UnprovenError,
    natural,
)
from ortops.optimizer.proof.elements import Element, Elements

BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)
# Ops without a schema in onnx. Their first result has their first input's shape.
_LIKE_INPUT = (
    *("SimplifiedLayerNormalization", "ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization"),
    *("ms.Gelu", "ms.BiasGelu", "ms.FastGelu", "ms.QuickGelu", "ms.RotaryEmbedding"),
    *("ortops.LayerNorm", "ortops.RMSNorm", "ortops.AdaptiveNorm", "ortops.QKNormRoPE", "ortops.Softmax"),
    "ortops.MoE",
)
# Or but for its last axis, which their weights and attributes fix.
_BY_ROW = (
    *("ms.Attention", "ms.MultiHeadAttention", "ms.GroupQueryAttention", "ms.MatMulNBits", "ms.FusedGemm"),
    *("ms.EmbedLayerNormalization", "ortops.Linear", "ortops.FusedLinear", "ortops.Attention"),
    *("ortops.Quantize", "ortops.QuantLinear", "ortops.LayerNormQuant", "ortops.RMSNormQuant"),
    "ortops.WeightOnlyLinear",
)


class Shapes:
    """The trials give ranks and types. They also veto a size, but never vouch for one."""

    def __init__(self, model: ir.Model, facts: Mapping[ir.Value, Facts]) -> None:
        self._model, self._facts = model, facts
        self._dims: dict[ir.Value, Dims] = {}
        self._learnt: dict[Expr, Expr] = {}  # what a node would fail without
        self._tried: list[dict[Expr, Expr]] = [{} for _ in next(iter(facts.values())).shapes]
        self._sizes = self.elements(Domain())
        named: dict[object, Expr] = {}
        for x in (x for x in model.graph.inputs if x in facts and not x.is_initializer()):
            self._dims[x] = tuple(self._declared(x, axis, named) for axis in range(len(facts[x].shapes[0])))
        for node in model.graph:
            self.infer(node)

    def of(self, value: ir.Value) -> Dims:
        if value.const_value is not None:
            return tuple(map(sympy.Integer, value.const_value.shape.numpy()))
        if value not in self._dims:
            raise UnprovenError
        return tuple(map(self._current, self._dims[value]))

    def elements(
        self,
        domain: Domain,
        read: Callable[[ir.Value, Index], Element] | None = None,
        given: Collection[ir.Value] = (),
    ) -> Elements:
        return Elements(self.of, self._dtype, domain, read, given)

    def number(self, value: ir.Value) -> float | None:
        """Of a value with one element, which is the same at every size."""
        with suppress(UnprovenError):
            if all(size == 1 for size in self.of(value)):
                found = self._sizes.at(value, (ZERO,) * len(self.of(value)))
                return float(found) if isinstance(found, int | float) else None
        return None

    def in_trials(self, dims: Sequence[Expr]) -> tuple[Dims, ...]:
        return tuple(tuple(size.xreplace(tried) for size in dims) for tried in self._tried)

    def learn(self, loose: Sequence[Expr], exact: Sequence[Expr]) -> None:
        """Sizes that a node requires to be equal."""
        for first, second in zip(loose, exact, strict=True):
            pair = self._current(first), self._current(second)
            for old, new in (pair, pair[::-1]):
                if isinstance(old, sympy.Symbol | Broadcast | sympy.Min) and not new.has(old):
                    self._learnt = {key: x.xreplace({old: new}) for key, x in self._learnt.items()} | {
                        old: new
                    }
                    self._sizes.at.cache_clear()
                    break

    def _current(self, size: Expr) -> Expr:
        while self._learnt and (changed := size.xreplace(self._learnt)) != size:
            size = changed
        return size

    def _dtype(self, value: ir.Value) -> int:
        if value not in self._facts:
            raise UnprovenError
        return self._facts[value].dtype

    def _unknown(self, value: ir.Value, axis: int) -> Expr:
        size = natural("size")
        for tried, shape in zip(self._tried, self._facts[value].shapes, strict=True):
            tried[size] = sympy.Integer(shape[axis])
        return size

    def _declared(self, x: ir.Value, axis: int, named: dict[object, Expr]) -> Expr:
        """Axes of one name are equal, unless an example says otherwise."""
        stated = x.shape[axis] if x.shape is not None else ir.SymbolicDim(None)
        if isinstance(stated, int) and stated >= 0:
            return sympy.Integer(stated)
        name = getattr(stated, "value", None)
        sizes = tuple(shape[axis] for shape in self._facts[x].shapes)
        is_named = name is not None and any(map(str.isalpha, str(name)))
        return named.setdefault((str(name), sizes) if is_named else (x, axis), self._unknown(x, axis))

    def infer(self, node: ir.Node) -> None:
        try:
            results = self._by_rule(node)
        except UnprovenError:
            results = []
        for place, y in enumerate(node.outputs):
            if y not in self._facts:
                continue
            shapes, dims = self._facts[y].shapes, results[place] if place < len(results) else None
            dims = dims if dims is not None and len(dims) == len(shapes[0]) else [None] * len(shapes[0])
            self._dims[y] = tuple(
                size
                if size is not None
                and all(size.xreplace(t) == shape[axis] for t, shape in zip(self._tried, shapes, strict=True))
                else self._unknown(y, axis)
                for axis, size in enumerate(dims)
            )

    def _by_rule(self, node: ir.Node) -> Sequence[Sequence[Expr | None] | None]:
        op, (x, second, third) = kind(node), inputs_of(node, 3)
        if op in BROADCASTING:
            return [self.broadcast(*map(self.of, filter(None, node.inputs)))]
        if (
            op in _LIKE_INPUT
        ):  # a further result is the sum with a residual, or statistics that a trial vetoes
            return [self.of(x)] * len(node.outputs)
        if op in (*_BY_ROW, "ortops.EmbedLayerNorm") and node.outputs[0] in self._facts:
            rows = self.of(second if op == "ortops.EmbedLayerNorm" else x)
            shapes = (self._facts[y].shapes[0] if y in self._facts else () for y in node.outputs)
            return [(*rows[: len(shape) - 1], *map(sympy.Integer, shape[-1:])) for shape in shapes]
        if op in ("MatMul", "ms.FusedMatMul"):
            return [self._matmul(node, self.of(x), self.of(second))]
        if op == "ms.GatherBlockQuantized" and node.outputs[0] in self._facts:
            return [self._gathered(node, self.of(x), self.of(second))]
        if op == "Reshape":
            return [self._reshaped(node, self.of(x), second)]
        if op == "Flatten":
            axis = attribute(node, "axis", 1)
            return [[math.prod(part, start=ONE) for part in (self.of(x)[:axis], self.of(x)[axis:])]]
        if op == "Expand":
            return [self.broadcast(self.of(x), self._sizes.listed(second))]
        if op == "ConstantOfShape":
            return [self._sizes.listed(x)]
        if op == "Tile":
            return [
                [size * count for size, count in zip(self.of(x), self._sizes.listed(second), strict=True)]
            ]
        if op == "Range":
            (start,), (end,), (step,) = map(self._sizes.listed, (x, second, third))
            if not (step.is_Integer and step > 0):
                raise UnprovenError
            return [[Domain().divide(end - start + step - 1, step)[0]]]
        if op == "Slice":
            return [[_or_none(lambda a: self._sizes.cut(node, a).length, a) for a in range(len(self.of(x)))]]
        if op == "Concat":
            return [self._joined(list(map(self.of, filter(None, node.inputs))), attribute(node, "axis"))]
        return self._by_schema(node)

    def broadcast(self, *shapes: Sequence[Expr]) -> list[Expr]:
        rank = max(map(len, shapes))
        columns = list(zip(*((ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True))
        for sizes in columns:
            for cut in (size for size in sizes if isinstance(size, sympy.Min) and len(size.args) == 2):
                # table[:n] fits beside n elements only if the table is long enough.
                if cut.args[0].is_Integer and cut.args[0] > 1 and cut.args[1] in sizes:
                    self.learn([cut], [cut.args[1]])
        return [Broadcast(*map(self._current, sizes)) for sizes in columns]

    def _matmul(self, node: ir.Node, a: Dims, b: Dims) -> list[Expr]:
        if min(len(a), len(b)) < 2 or attribute(node, "transBatchA") or attribute(node, "transBatchB"):
            raise UnprovenError
        rows, inner = a[-2:][:: -1 if attribute(node, "transA") else 1]
        same, columns = b[-2:][:: -1 if attribute(node, "transB") else 1]
        self.learn([inner], [same])
        return [*self.broadcast(a[:-2], b[:-2]), rows, columns]

    def _gathered(self, node: ir.Node, table: Dims, ids: Dims) -> list[Expr]:
        """A table of bytes packs several codes into each, so a trial gives the fixed sizes after the ids'."""
        axis = attribute(node, "gather_axis", 0) % len(table)
        if not all(size.is_Integer for size in table):
            raise UnprovenError
        rest = self._facts[node.outputs[0]].shapes[0][axis + len(ids) :]
        return [*table[:axis], *ids, *map(sympy.Integer, rest)]

    def _joined(self, shapes: list[Dims], axis: int) -> list[Expr]:
        joined, axis = list(shapes[0]), axis % len(shapes[0])
        for shape in shapes[1:]:
            self.learn(shape[:axis] + shape[axis + 1 :], joined[:axis] + joined[axis + 1 :])
            joined[axis] += shape[axis]
        return joined

    def _reshaped(self, node: ir.Node, dims: Dims, target: Any) -> list[Expr | None]:
        if (guard := made_by(target, "Where")) and self.number(guard.inputs[2]) == guards.IMPOSSIBLE_SIZE:
            target = guard.inputs[1]
        if not target or not self.of(target)[0].is_Integer:
            raise UnprovenError
        sizes = []
        for axis in range(self.of(target)[0]):
            size = sympy.sympify(_or_none(self._sizes.at, target, (sympy.Integer(axis),)))
            if size == 0 and not attribute(node, "allowzero"):
                size = dims[axis]
            sizes.append(size if size is not None and Domain().at_most(0, size) else None)
        if sizes.count(None) == 1:
            others = math.prod((size for size in sizes if size is not None), start=ONE)
            sizes[sizes.index(None)] = (
                sympy.cancel(math.prod(dims, start=ONE) / others) if others != 0 else None
            )
        return sizes

    def _fixed_integers(self, x: ir.Value) -> Any:
        """As an array, if they are few, as axes and sizes are."""
        dims = self.of(x)
        if self._dtype(x) != ir.DataType.INT64 or not all(size.is_Integer and size <= 16 for size in dims):
            return None
        listed = _or_none(self._sizes.listed, x)
        is_fixed = listed is not None and all(number.is_Integer for number in listed)
        return np.array(listed, np.int64).reshape(list(map(int, dims))) if is_fixed else None

    def _by_schema(self, node: ir.Node) -> list[list[Expr | None] | None]:
        """onnx's own inference, which passes named sizes through and computes with fixed ones."""
        opset = self._model.opset_imports.get("", 0)
        if node.domain or not onnx.defs.has(node.op_type, opset):
            raise UnprovenError
        sizes: dict[str, Expr] = {}
        types, known = {}, {}
        for x in filter(None, node.inputs):
            sizes |= {f"size {hash(size)}": size for size in self.of(x)}
            stated = [int(size) if size.is_Integer else f"size {hash(size)}" for size in self.of(x)]
            types[str(x.name)] = onnx.helper.make_tensor_type_proto(self._dtype(x), stated)
            if (numbers := self._fixed_integers(x)) is not None:
                known[str(x.name)] = onnx.numpy_helper.from_array(numbers)
        try:
            schema = onnx.defs.get_schema(node.op_type, opset)
            found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, known)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise UnprovenError from error
        return [
            [
                sympy.Integer(size.dim_value) if size.HasField("dim_value") else sizes.get(size.dim_param)
                for size in found[y.name].tensor_type.shape.dim
            ]
            if y.name in found
            else None
            for y in node.outputs
        ]


def _or_none(prove: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return prove(*arguments)
    except UnprovenError:
        return None
