"""Calibrates a traced program, and moves its Linears and experts onto 8 bits."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node

from ortops.export.ops.matmul import LINEAR
from ortops.export.ops.moe import MOE
from ortops.export.ops.norm import LAYER_NORM, LAYER_NORM_QUANT, RMS_NORM, RMS_NORM_QUANT
from ortops.export.ops.quant_linear import QUANT_LINEAR
from ortops.export.ops.quantize import QUANTIZE
from ortops.export.ops.torch_op import TorchOp
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.experts import expert_codes, expert_scales, routers_of
from ortops.export.quantization.rounding import Rounding
from ortops.export.quantization.settings import KEPT, Quantization
from ortops.export.traced.fusion.graph import (
    Rewriter,
    ancestors,
    arguments,
    evaluate,
    is_op,
    module_of,
    value,
)
from ortops.export.traced.fusion.routing import ROUTED_EXPERTS
from ortops.export.traced.tracing import Example, stored_inputs, tensors_in
from ortops.export.verify.validity import interpret
from ortops.progress import track
from ortops.report import Left


class _Group(NamedTuple):
    """Linears that must be smoothed alike, as they share inputs or weights."""

    linears: list[Node]
    seen: Activations


def _recipe(node: Node) -> str:
    """Equal for nodes that compute the same, such as two transposes of one weight."""
    if node.op != "call_function":
        return str(node)
    return f"{node.target}{torch.fx.node.map_arg((node.args, node.kwargs), _recipe)}"


def run(interpreter: Interpreter, program: ExportedProgram, example: Example) -> Any:
    try:
        return interpret(interpreter, program, example)
    except Exception as error:
        shapes = [list(x.shape) for x in tensors_in(tuple(example))]
        raise ValueError(f"calibration fails on inputs of the shapes {shapes}: {error}") from error


class _Recorder(Interpreter):
    def __init__(self, program: ExportedProgram, groups: Sequence[_Group]) -> None:
        super().__init__(program.graph_module)
        by_input = {linear.args[0]: (linear, group.seen) for group in groups for linear in group.linears}
        self._watched = dict(by_input.values())

    def run_node(self, node: Node) -> Any:
        if node in self._watched:
            x, count = (self.env.get(arguments(node)[name]) for name in ("x", "row_count"))
            assert isinstance(x, Tensor)
            self._watched[node].add(x if count is None else x.flatten(0, -2)[: int(count)])
        return super().run_node(node)


class _Quantizer:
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

    def groups(self) -> list[_Group]:
        sets: list[tuple[set[object], list[Node]]] = []
        for linear in self.rewriter.nodes(LINEAR.overload):
            if reason := self._obstacle(linear):
                self.rewriter.left.append(Left(self._names_of(linear)[0], "Linear", reason))
                continue
            keys: set[object] = {linear.args[0], _recipe(arguments(linear)["weight"])}
            joined = [found for found in sets if found[0] & keys]
            sets = [found for found in sets if found not in joined]
            sets.append(
                (
                    keys.union(*(others for others, _ in joined)),
                    [*(x for _, xs in joined for x in xs), linear],
                )
            )
        return [
            _Group(
                sorted(linears),
                Activations(self._names_of(linears[0])[0], value(arguments(linears[0])["weight"]).shape[1]),
            )
            for _, linears in sets
        ]

    def _insert(self, before: Node, op: TorchOp, **given: Any) -> Node:
        return self.rewriter.insert(before, op.overload, *op.with_defaults(**given))

    def _outputs(self, before: Node, producer: Node, *indices: int) -> list[Node]:
        return [self.rewriter.insert(before, operator.getitem, producer, index) for index in indices]

    def _codes_from_norm(
        self, x: Node, linears: list[Node], rounding: Rounding, **common: Any
    ) -> list[Node] | None:
        """Lets the norm before the layers quantise, if there is one that can."""
        norm: Any = x.args[0] if is_op(x, operator.getitem) and x.args[1] == 0 else None
        if not is_op(norm, LAYER_NORM.overload, RMS_NORM.overload):
            return None
        call, is_layer_norm = arguments(norm), norm.target == LAYER_NORM.overload
        if call.get("addend") is not None:
            return None
        has_other_users = any(user not in linears or x in user.args[1:] for user in x.users)
        if not all(self._is_constant(call.get(name)) for name in ("weight", "bias")) or (
            has_other_users and not is_layer_norm
        ):
            return None
        weight, bias = (
            self._value_of(call["weight"]).float() + call["zero_centered"],
            self._value_of(call.get("bias")),
        )
        if has_other_users:
            tensors = {
                "weight": weight,
                "bias": None if bias is None else bias.float(),
                "smoothing": rounding.smoothing,
            }
            common["return_y"] = True
        else:
            tensors = dict(zip(("weight", "bias"), rounding.folded_into(weight, bias), strict=True))
        common |= {name: self.rewriter.store(norm, name, tensor) for name, tensor in tensors.items()}
        common |= {name: call[name] for name in ("x", "residual", "eps", *["row_count"] * is_layer_norm)}
        new = self._insert(norm, LAYER_NORM_QUANT if is_layer_norm else RMS_NORM_QUANT, **common)
        codes = self._outputs(norm, new, 0, 1)
        for output in list(norm.users):
            if output is not x or has_other_users:
                output.args = new, len(value(new)) - 2 + output.args[1]  # y and the sum come last
        self.rewriter.erase_unused(norm)
        return codes

    def _codes_of(self, x: Node, linears: list[Node], rounding: Rounding, scale: Node | None) -> list[Node]:
        """q and row_scale."""
        common: dict[str, Any] = {"target_type": self._settings.dtype, "scale": scale}
        if codes := self._codes_from_norm(x, linears, rounding, **common):
            return codes
        if is_op(x, LINEAR.overload) and set(x.users) == set(linears) and self._obstacle(x):
            # A float GEMM would need a pass of its own for its activation.
            common["activation"] = arguments(x)["activation"]
            x = self.rewriter.insert(x, LINEAR.overload, *(arguments(x) | {"activation": "none"}).values())
        counts = {arguments(linear)["row_count"] for linear in linears}
        smoothing = self.rewriter.store(linears[0], "smoothing", rounding.smoothing)
        new = self._insert(
            linears[0],
            QUANTIZE,
            x=x,
            smoothing=smoothing,
            row_count=counts.pop() if len(counts) == 1 else None,
            **common,
        )
        return self._outputs(linears[0], new, 0, 1)

    def quantise(self, group: _Group) -> None:
        nodes = {_recipe(node): node for node in (arguments(linear)["weight"] for linear in group.linears)}
        weights = {recipe: self._value_of(node) for recipe, node in nodes.items()}
        rounding, first = Rounding(group.seen, weights.values(), self._settings), group.linears[0]
        scale = self.rewriter.store(first, "scale", rounding.static_scale)
        stored = {
            recipe: {
                "weight": self.rewriter.store(first, "codes", rounding.codes(weight)),
                "weight_scale": self.rewriter.store(first, "weight_scale", rounding.weight_scale(weight)),
            }
            for recipe, weight in weights.items()
        }
        waiting = group.linears
        while waiting:  # by input, which is read anew, as it may be an earlier layer's result
            x: Any = waiting[0].args[0]
            linears = [linear for linear in waiting if linear.args[0] is x]
            waiting = [linear for linear in waiting if linear not in linears]
            q, row_scale = self._codes_of(x, linears, rounding, scale)
            for linear in linears:
                call = arguments(linear)
                given = {name: call[name] for name in ("bias", "row_count", "activation")} | stored[
                    _recipe(call["weight"])
                ]
                given |= {"scale": scale} if scale else {"row_scale": row_scale}
                self.rewriter.replace(
                    linear, self._insert(linear, QUANT_LINEAR, x=q, target_type=value(linear).dtype, **given)
                )
            self.rewriter.erase_unused(row_scale)

    def quantise_experts(self) -> None:
        @functools.cache  # layers may share their weights
        def stored(weight: Node, name: str) -> tuple[Node | None, ...]:
            values, dtype = self._value_of(weight), self._settings.dtype
            scales = expert_scales(name, values, dtype)
            parts = expert_codes(values, scales, dtype), scales
            return tuple(self.rewriter.store(node, "experts", part) for part in parts)

        for node in self._mixtures:
            call, name = arguments(node), self._names_of(node, "up_weight")[0]
            if call["up_scale"] is not None:
                continue
            if reason := self._obstacle(node, "up_weight") or self._obstacle(node, "down_weight"):
                self.rewriter.left.append(Left(name, "MoE", reason))
                continue
            for layer in ("up", "down"):
                codes, scales = stored(call[f"{layer}_weight"], name)
                self.rewriter.update(node, **{f"{layer}_weight": codes, f"{layer}_scale": scales})


def rewrite(program: ExportedProgram, settings: Quantization, examples: Sequence[Example]) -> list[Left]:
    """After the other rewrites. Gives the layers that stayed."""
    quantizer = _Quantizer(program, settings)
    groups = quantizer.groups()
    recorder = _Recorder(program, groups)
    for example in track(examples, "sample"):
        run(recorder, program, example)
    for group in track(groups, "layer"):
        quantizer.quantise(group)
    quantizer.quantise_experts()
    quantizer.rewriter.finish()
    return quantizer.rewriter.left
