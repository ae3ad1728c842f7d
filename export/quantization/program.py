"""Calibrates a traced program, and moves its Linears and experts onto 8 bits."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from ortops.export.ops.matmul import LINEAR
from ortops.export.ops.norm import LAYER_NORM, LAYER_NORM_QUANT, RMS_NORM, RMS_NORM_QUANT
from ortops.export.ops.quant_linear import QUANT_LINEAR
from ortops.export.ops.quantize import QUANTIZE
from ortops.export.quantization.experts import expert_codes, expert_scales
from ortops.export.quantization.layers import Group, Recorder, TracedLayers, recipe_of, run
from ortops.export.quantization.rounding import Rounding
from ortops.export.quantization.settings import Quantization
from ortops.export.traced.fusion.graph import arguments, is_op, value
from ortops.export.traced.tracing import Example
from ortops.progress import track
from ortops.report import Left


class _Quantizer(TracedLayers):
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

    def quantise(self, group: Group) -> None:
        nodes = {recipe_of(node): node for node in (arguments(linear)["weight"] for linear in group.linears)}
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
                    recipe_of(call["weight"])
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

        for node, name in self.mixtures():
            call = arguments(node)
            for layer in ("up", "down"):
                codes, scales = stored(call[f"{layer}_weight"], name)
                self.rewriter.update(node, **{f"{layer}_weight": codes, f"{layer}_scale": scales})


def rewrite(program: ExportedProgram, settings: Quantization, examples: Sequence[Example]) -> list[Left]:
    """After the other rewrites. Gives the layers that stayed."""
    quantizer = _Quantizer(program, settings)
    groups = quantizer.groups()
    recorder = Recorder(program, groups)
    for example in track(examples, "sample"):
        run(recorder, program, example)
    for group in track(groups, "layer"):
        quantizer.quantise(group)
    quantizer.quantise_experts()
    quantizer.rewriter.finish()
    return quantizer.rewriter.left
