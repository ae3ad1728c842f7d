"""Finds the layers of a traced program that can be quantised, and records their inputs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node

from ortops.export.ops.matmul import LINEAR
from ortops.export.ops.moe import MOE
from ortops.export.ops.torch_op import TorchOp
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.experts import routers_of
from ortops.export.quantization.settings import KEPT, Quantization
from ortops.export.traced.fusion.graph import Rewriter, ancestors, arguments, evaluate, module_of, value
from ortops.export.traced.fusion.routing import ROUTED_EXPERTS
from ortops.export.traced.tracing import Example, stored_inputs, tensors_in
from ortops.export.verify.validity import interpret
from ortops.report import Left


class Group(NamedTuple):
    """Linears that are calibrated together, as they share inputs or weights."""

    linears: list[Node]
    seen: Activations


def recipe_of(node: Node) -> str:
    """Equal for nodes that compute the same, such as two transposes of one weight."""
    if node.op != "call_function":
        return str(node)
    return f"{node.target}{torch.fx.node.map_arg((node.args, node.kwargs), recipe_of)}"


def run(interpreter: Interpreter, program: ExportedProgram, example: Example) -> Any:
    try:
        return interpret(interpreter, program, example)
    except Exception as error:
        shapes = [list(x.shape) for x in tensors_in(tuple(example))]
        raise ValueError(f"calibration fails on inputs of the shapes {shapes}: {error}") from error


class Recorder(Interpreter):
    def __init__(self, program: ExportedProgram, groups: Sequence[Group]) -> None:
        super().__init__(program.graph_module)
        by_input = {linear.args[0]: (linear, group.seen) for group in groups for linear in group.linears}
        self._watched = dict(by_input.values())

    def run_node(self, node: Node) -> Any:
        if node in self._watched:
            x, count = (self.env.get(arguments(node)[name]) for name in ("x", "row_count"))
            assert isinstance(x, Tensor)
            self._watched[node].add(x if count is None else x.flatten(0, -2)[: int(count)])
        return super().run_node(node)


class TracedLayers:
    """The Linears and the experts of a program, and what keeps some of them in floats."""

    def __init__(self, program: ExportedProgram, settings: Quantization) -> None:
        self._settings = settings
        self._stored, self.rewriter = stored_inputs(program), Rewriter(program)
        self._mixtures = list(self.rewriter.nodes(MOE.overload, ROUTED_EXPERTS))
        self._routers = {router for node in self._mixtures for router in routers_of(node)}

    def _is_constant(self, node: Node | None) -> bool:
        return node is None or all(
            source in self._stored
            if source.op != "call_function"
            else torch.Tag.nondeterministic_seeded not in getattr(source.target, "tags", ())
            for source in ancestors(node)
        )

    def _value_of(self, node: Node | None) -> Any:
        return node and evaluate(node, {source: stored.tensor for source, stored in self._stored.items()})

    def _names_of(self, linear: Node, weight: str = "weight") -> list[str]:
        sources = sorted(ancestors(arguments(linear)[weight]) & self._stored.keys())
        return [self._stored[source].name.removesuffix(".weight") for source in sources] + [
            module_of(linear)[0]
        ]

    def _obstacle(self, linear: Node, name: str = "weight") -> str | None:
        weight = arguments(linear)[name]
        if linear in self._routers:
            return "it is a router, whose rounding would choose other experts, so it is not quantised"
        if not self._is_constant(weight):
            return "its weight is no constant, so it is not quantised"
        if self._settings.keeps(self._names_of(linear, name)):
            return KEPT
        return None if value(weight).numel() else "it is empty, so it is not quantised"

    def groups(self) -> list[Group]:
        sets: list[tuple[set[object], list[Node]]] = []
        for linear in self.rewriter.nodes(LINEAR.overload):
            if reason := self._obstacle(linear):
                self.rewriter.left.append(Left(self._names_of(linear)[0], "Linear", reason))
                continue
            keys: set[object] = {linear.args[0], recipe_of(arguments(linear)["weight"])}
            joined = [found for found in sets if found[0] & keys]
            sets = [found for found in sets if found not in joined]
            sets.append(
                (
                    keys.union(*(others for others, _ in joined)),
                    [*(x for _, xs in joined for x in xs), linear],
                )
            )
        return [
            Group(
                sorted(linears),
                Activations(self._names_of(linears[0])[0], value(arguments(linears[0])["weight"]).shape[1]),
            )
            for _, linears in sets
        ]

    def mixtures(self) -> Iterator[tuple[Node, str]]:
        """Those that are to be quantised, with their names."""
        for node in self._mixtures:
            if arguments(node)["up_scale"] is not None:
                continue
            name = self._names_of(node, "up_weight")[0]
            if reason := self._obstacle(node, "up_weight") or self._obstacle(node, "down_weight"):
                self.rewriter.left.append(Left(name, "MoE", reason))
            else:
                yield node, name

    def _insert(self, before: Node, op: TorchOp, **given: Any) -> Node:
        return self.rewriter.insert(before, op.overload, *op.with_defaults(**given))
