"""What the check learns before it picks sizes: where a model may behave differently, and what sizes cost."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ortops.export.traced.tracing import stored_inputs, tensors_in

_SETTINGS = re.compile("window|chunk_size|max_distance|original_max_position")
_DIVISIONS = {"div", "floordiv", "floor_divide", "truediv"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "add", "sub", "rsub", "mod", "remainder", "fmod", "tril"}
_COMPARISONS |= {"triu", "clamp", "clamp_min", "clamp_max", "sym_min", "sym_max", "minimum", "maximum"}
_ENDLESS = 2**20  # a number that stands for "none"
_MATMULS = {"linear", "matmul", "mm", "bmm"}


def in_settings(module: torch.nn.Module) -> set[int]:
    """Such as a sliding window, in the attributes of a module's parts and of their configs."""
    holders = {id(x): x for part in module.modules() for x in (part, vars(part).get("config", part))}
    settings = [getattr(holder, "__dict__", {}) for holder in holders.values()]
    settings += [own["rope_parameters"] for own in settings if isinstance(own.get("rope_parameters"), dict)]
    return {
        value
        for own in settings
        for name, value in own.items()
        if type(value) is int and 1 < value < _ENDLESS and _SETTINGS.search(name)
    }


def _op(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")


def in_graph(program: ExportedProgram) -> set[int]:
    """The constants that sizes and positions are compared with. In `i // 16 - j // 16 < 4` that is 64."""
    scalars = {
        node: float(x.item())
        for node, (_, x) in stored_inputs(program).items()
        if isinstance(x, torch.Tensor) and x.numel() == 1 and not x.is_complex()
    }
    units: dict[Node, float] = {}  # of all that is made of sizes and positions: the tokens in one step of it
    found = set()
    for node in program.graph.nodes:
        op, inputs, result = _op(node), node.all_input_nodes, node.meta.get("val")
        is_integer = isinstance(result, torch.Tensor) and not result.is_floating_point()
        if op == "sym_size" or (is_integer and (op == "cumsum" or (not inputs and "position" in node.name))):
            units[node] = 1
        elif op == "slice" and len(node.args) > 2:
            if isinstance(inputs[0].meta["val"].shape[node.args[1]], torch.SymInt):
                found |= {abs(x) for x in node.args[2:4] if isinstance(x, int)}
        elif op in ("lift_fresh_copy", "detach", "to") and inputs[0] in scalars:
            scalars[node] = scalars[inputs[0]]
        if any(x in units for x in inputs) and all(x in units or x in scalars for x in inputs):
            units[node] = unit = max(units.get(x, 1) for x in inputs)
            given = (
                scalars.get(x) if isinstance(x, Node) else x for x in (*node.args, *node.kwargs.values())
            )
            numbers = [abs(x) for x in given if isinstance(x, int | float) and 1 <= abs(x) < _ENDLESS]
            if op in _DIVISIONS | _COMPARISONS:
                found |= {math.ceil(x * unit) for x in numbers if x == int(x) and x != 10000}  # RoPE's base
            if op in _DIVISIONS and is_integer:
                units[node] *= math.prod(numbers)
    return {x for x in found if 1 < x < _ENDLESS}


def expressions(shape: Iterable[Any]) -> tuple[Any, ...]:
    """Integers, and sympy's expressions for dynamic sizes."""
    return tuple(size if isinstance(size, int) else size.node.expr for size in shape)


class Cost:
    """A rough count of a program's work, for any sizes."""

    def __init__(self, program: ExportedProgram) -> None:
        self._matmuls: Counter[tuple[Any, ...]] = Counter()  # a result's sizes, and its dot products' length
        self._attentions: Counter[tuple[Any, ...]] = Counter()
        for node in program.graph.nodes:
            op = _op(node)
            inputs = tensors_in([x.meta.get("val") for x in node.all_input_nodes])
            for y in tensors_in(node.meta.get("val"))[:1] if node.op == "call_function" else ():
                depth = expressions(inputs[1].shape)[1:] if op.startswith("conv") and inputs[1:] else ()
                depth = expressions(inputs[0].shape)[-1:] if op in _MATMULS else depth
                self._matmuls[expressions(y.shape), depth] += 1
                self._attentions[expressions(y.shape)] += "attention" in op

    def of(self, sizes: Mapping[Any, int], keys: int) -> tuple[float, float]:
        """The multiply-adds, and the elements of the largest tensor. `sizes` has the symbols' values."""
        known: dict[Any, int] = {}

        def count(axes: tuple[Any, ...]) -> int:
            for axis in axes:
                if not isinstance(axis, int) and axis not in known:
                    known[axis] = int(axis.xreplace({x: sizes.get(x, keys) for x in axis.free_symbols}))
            return math.prod(known.get(axis, axis) for axis in axes)

        attended = [(count(y) * keys, times) for y, times in self._attentions.items() if times]
        work = sum(times * count(y) * count(depth) for (y, depth), times in self._matmuls.items())
        work += sum(2 * times * size for size, times in attended)
        scores = (size // 64 for size, _ in attended)  # for heads of the usual size
        return work, max([0, *(count(y) for y, _ in self._matmuls), *scores])
