"""Calibrates a traced program, and moves the weights of its Linears and experts onto 4 bits."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ortops.export.ops.four_bit import pack_4bit
from ortops.export.ops.moe import gate_reference
from ortops.export.ops.norm import rms_norm_reference
from ortops.export.ops.weight_only import WEIGHT_ONLY_LINEAR
from ortops.export.quantization import int4
from ortops.export.quantization.activations import Activations
from ortops.export.quantization.gptq import Rounded
from ortops.export.quantization.layers import Group, Recorder, TracedLayers, recipe_of, run
from ortops.export.quantization.settings import Quantization
from ortops.export.quantization.stand_ins import StandIn, called_with
from ortops.export.traced.fusion.graph import arguments, module_of, value
from ortops.export.traced.tracing import Example
from ortops.progress import track
from ortops.report import Left


class _Routed(NamedTuple):
    """What the nodes that share some experts saw. Both keep the same rows, as they are given as many."""

    rows: Activations
    is_chosen: Activations


class _Recorder(Recorder):
    def __init__(
        self, program: ExportedProgram, groups: Sequence[Group], routed: dict[Node, _Routed]
    ) -> None:
        super().__init__(program, groups)
        self._routed = routed

    def run_node(self, node: Node) -> Any:
        if seen := self._routed.get(node):
            call = called_with(self, node)
            x, gain = call["x"], call.get("norm_weight")
            chosen = call["chosen"] if "chosen" in call else call["router_logits"].topk(call["top_k"]).indices
            seen.rows.add(x if gain is None else rms_norm_reference(x, gain, call["eps"]))
            seen.is_chosen.add(int4.multi_hot(chosen, len(call["up_weight"])))
        return super().run_node(node)


def _experts_key(mixture: Node) -> tuple[str, str]:
    call = arguments(mixture)
    return recipe_of(call["up_weight"]), recipe_of(call["down_weight"])


class _Quantizer(TracedLayers):
    def __init__(self, program: ExportedProgram, settings: Quantization, heads: Collection[str]) -> None:
        super().__init__(program, settings)
        self._heads, self._group_size = heads, settings.group_size
        self.stand_ins: dict[Node, StandIn] = {}

    def routed(self) -> dict[Node, _Routed]:
        shared: dict[object, _Routed] = {}
        found = {}
        for node, name in self.mixtures():
            count, _, width = value(arguments(node)["up_weight"]).shape
            new = _Routed(Activations(name, width), Activations(name, count))
            found[node] = shared.setdefault(_experts_key(node), new)
        return found

    def _stored_codes(self, user: Node, rounded: Rounded) -> tuple[Node | None, ...]:
        """The codes, the scales and the zero points, as a node takes them."""
        parts = pack_4bit(rounded.codes), rounded.scales.mT.contiguous(), rounded.zero_points.mT.contiguous()
        return tuple(self.rewriter.store(user, "int4", part) for part in parts)

    def _rounded(self, linear: Node, seen: Activations) -> tuple[dict[str, Any], StandIn]:
        """A WeightOnlyLinear's arguments for the weight."""
        weight, size = self._value_of(arguments(linear)["weight"]), self._group_size
        rows = seen.rows.to(int4.working_device(weight.device)).float()
        if module_of(linear)[0] in self._heads:
            codes, scales = int4.round_head(seen.layer, weight, rows)
            given = {"weight": codes, "weight_scale": scales[None]}
            stored = {name: self.rewriter.store(linear, "int8", x) for name, x in given.items()}
            return stored | {"group_size": 0}, StandIn({"weight": weight}, lambda _: codes * scales[:, None])
        rounded = int4.round_linear(seen.layer, weight, rows, size, weight.dtype)
        rounded = Rounded(*(x.cpu() for x in rounded))
        stored = dict(
            zip(("weight", "weight_scale", "zero_point"), self._stored_codes(linear, rounded), strict=True)
        )
        return stored | {"group_size": size}, StandIn(
            {"weight": weight}, lambda _: int4.dequantised(rounded, size)
        )

    def quantise(self, group: Group) -> None:
        done: dict[str, tuple[dict[str, Any], StandIn]] = {}
        for linear in group.linears:
            call = arguments(linear)
            if (recipe := recipe_of(call["weight"])) not in done:
                done[recipe] = self._rounded(linear, group.seen)
            stored, stand_in = done[recipe]
            given = {name: call[name] for name in ("x", "bias", "row_count", "activation")}
            new = self._insert(linear, WEIGHT_ONLY_LINEAR, **given, **stored)
            self.rewriter.replace(linear, new)
            self.stand_ins[new] = stand_in

    def quantise_experts(self, nodes: Sequence[Node], seen: _Routed) -> None:
        call, size = arguments(nodes[0]), self._group_size
        floats = {name: self._value_of(call[name]) for name in ("up_weight", "down_weight")}
        up, down = (weight.detach() for weight in floats.values())
        bias = self._value_of(call["up_bias"]) if self._is_constant(call["up_bias"]) else None
        gate = {name: call[name] for name in ("activation", "alpha", "beta", "limit")}
        experts = int4.FloatExperts(up, bias, functools.partial(gate_reference, **gate), down)
        device = int4.working_device(up.device)
        rows, is_chosen = seen.rows.rows.to(device).float(), seen.is_chosen.rows.to(device).bool()
        layers = int4.round_experts(seen.rows.layer, experts, rows, is_chosen, size, up.dtype)
        changes: dict[str, Any] = {"group_size": size}
        for layer, rounded in zip(("up", "down"), layers, strict=True):
            names = (f"{layer}_{part}" for part in ("weight", "scale", "zero_point"))
            changes |= zip(names, self._stored_codes(nodes[0], rounded), strict=True)
        by_name = dict(zip(floats, layers, strict=True))
        for node in nodes:
            self.rewriter.update(node, **changes)
            self.stand_ins[node] = StandIn(floats, lambda name: int4.dequantised(by_name[name], size))


def _heads_of(module: torch.nn.Module) -> list[str]:
    """The names of the LM heads of the Hugging Face models in it."""
    owners: list[Any] = [own for own in module.modules() if hasattr(type(own), "get_output_embeddings")]
    heads = [owner.get_output_embeddings() for owner in owners]
    return [name for name, own in module.named_modules() if any(own is head for head in heads)]


def rewrite(
    program: ExportedProgram, module: torch.nn.Module, settings: Quantization, examples: Sequence[Example]
) -> tuple[list[Left], dict[Node, StandIn]]:
    """After the other rewrites. Gives the layers that stayed, and the weights of the others for the check."""
    quantizer = _Quantizer(program, settings, _heads_of(module))
    groups, routed = quantizer.groups(), quantizer.routed()
    recorder = _Recorder(program, groups, routed)
    for example in track(examples, "sample"):
        run(recorder, program, example)
    for group in track(groups, "layer"):
        quantizer.quantise(group)
    for seen in track(dict.fromkeys(routed.values()), "mixture"):
        quantizer.quantise_experts([node for node, own in routed.items() if own is seen], seen)
    quantizer.rewriter.finish()
    return quantizer.rewriter.left, quantizer.stand_ins
