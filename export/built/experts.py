"""A mixture of experts as nodes, with its weights in floats or quantised."""

import functools
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ortops.export.built import weight_only
from ortops.export.built.builder import Builder
from ortops.export.built.description import Decoder, Experts, MoE, SharedExpert
from ortops.export.built.linears import Linears, NamedNorm
from ortops.export.quantization.experts import expert_codes, expert_scales
from ortops.export.quantization.settings import KEPT, Quantization
from ortops.export.quantization.weight import is_quantised
from ortops.report import Left


def router_logits_name(layer: int) -> str:
    return f"layers.{layer}.router_logits"


def with_quantised_experts(
    model: Any, decoder: Decoder, settings: Quantization
) -> tuple[Decoder, list[Left]]:
    """Also gives those that stay in floats. Only the weights are rounded, which needs no calibration."""
    names, layers, left = {module: name for name, module in model.named_modules()}, [], []
    for layer in decoder.layers:
        if isinstance(moe := layer.mlp, MoE):
            name = names[moe.module]
            if settings.keeps(moe.weight_names(name)):
                left.append(Left(name, "MoE", KEPT))
            else:
                layer = replace(layer, mlp=replace(moe, quantised=settings.dtype))
        layers.append(layer)
    return replace(decoder, layers=layers), left


def _joined(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    sizes = [part.shape[1] for part in parts]
    whole = torch.empty(len(parts[0]), sum(sizes), *parts[0].shape[2:], dtype=dtype, device="cpu")
    for place, part in zip(whole.split(sizes, 1), parts, strict=True):
        place.copy_(part)
    return whole


def _bias(op: Builder, name: str, experts: Experts, floats: torch.dtype) -> ir.Value | None:
    if not (biases := experts.biases):
        return None
    shape = [len(biases[0]), sum(part.shape[1] for part in biases)]
    return op.computed(f"{name}.bias", lambda: _joined(biases, floats), shape, floats)


def _weights(
    op: Builder, name: str, experts: Experts, floats: torch.dtype, quantised: torch.dtype | None
) -> tuple[ir.Value, ir.Value | None, ir.Value | None]:
    """The weight, the bias and the scale."""
    weights, bias = experts.weights, _bias(op, name, experts, floats)
    shape = [len(weights[0]), sum(part.shape[1] for part in weights), weights[0].shape[2]]
    if quantised is None:
        return op.computed(f"{name}.weight", lambda: _joined(weights, floats), shape, floats), bias, None

    @functools.cache  # for the codes, and for the file
    def scales() -> list[Tensor]:
        return [expert_scales(name, part, quantised) for part in weights]

    def codes() -> Tensor:
        return _joined(
            [expert_codes(part, own, quantised) for part, own in zip(weights, scales(), strict=True)],
            quantised,
        )

    weight = op.computed(f"{name}.weight", codes, shape, quantised)
    return (
        weight,
        bias,
        op.computed(f"{name}.scale", lambda: _joined(scales(), torch.float32), shape[:2], torch.float32),
    )


class Mixtures:
    def __init__(self, op: Builder, linears: Linears) -> None:
        self._op, self._linears = op, linears

    def dtype_of(self, moe: MoE) -> torch.dtype:
        return self._op.dtype_for(*moe.module.parameters())

    def write(
        self, index: int, moe: MoE, x: ir.Value, before: NamedNorm | None, residual: ir.Value | None
    ) -> ir.Value:
        """With the norm before it and the residual after it."""
        op, name, dtype = self._op, f"layers.{index}", self.dtype_of(moe)
        logits = self._linears.linear(f"{name}.router", moe.router, x, before)
        if op.dtype_of(logits) != torch.float32:
            logits = op.cast(logits, dtype)
        logits.name = router_logits_name(index)
        if moe.shared:
            residual = self._shared(f"{name}.shared", moe.shared, x, before, residual)
        has_codes = any(map(is_quantised, moe.up.weights + moe.down.weights))
        given = (self._from_codes if has_codes else self._from_floats)(f"{name}.experts", moe, dtype)
        if before:
            gain = op.fp32(f"{name}.experts.norm_weight", before.norm.gain())
            given |= {"norm_weight": gain, "eps": before.norm.eps}
        given |= {
            key: getattr(moe, key) for key in ("top_k", "normalize", "activation", "alpha", "beta", "limit")
        }
        residual = residual and op.cast(residual, dtype)
        return op.ours("MoE", x=op.cast(x, dtype), router_logits=logits, residual=residual, **given)[0]

    def _from_floats(self, name: str, moe: MoE, dtype: torch.dtype) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for kind, experts in (("up", moe.up), ("down", moe.down)):
            values = _weights(self._op, f"{name}.{kind}", experts, dtype, moe.quantised)
            given |= zip((f"{kind}_weight", f"{kind}_bias", f"{kind}_scale"), values, strict=True)
            chosen = moe.top_k * sum(part.shape[1:].numel() for part in experts.weights)
            self._linears.weight_bytes += chosen * (moe.quantised or dtype).itemsize
        return given

    def _from_codes(self, name: str, moe: MoE, dtype: torch.dtype) -> dict[str, Any]:
        if not all(map(is_quantised, moe.up.weights + moe.down.weights)):
            raise ValueError(f"only some projections of {name} are quantised: quantise all of them, or none")
        op, layers = self._op, {"up": moe.up, "down": moe.down}
        tensors = [weight_only.expert_rows(experts.weights) for experts in layers.values()]
        storage = weight_only.storage_for(tensors)
        given: dict[str, Any] = {"group_size": storage.group_size, "fp4": storage.kind == "fp4"}
        for (kind, experts), rows in zip(layers.items(), tensors, strict=True):
            own = f"{name}.{kind}"
            stored = weight_only.store(op, own, rows, storage, dtype, group_axis=storage.group_size > 0)
            given |= {f"{kind}_weight": stored.weight, f"{kind}_scale": stored.scale}
            given |= {f"{kind}_zero_point": stored.zero_point, f"{kind}_bias": _bias(op, own, experts, dtype)}
            self._linears.weight_bytes += stored.nbytes // rows.shape[0] * moe.top_k
        return given

    def _shared(
        self,
        name: str,
        shared: SharedExpert,
        x: ir.Value,
        before: NamedNorm | None,
        residual: ir.Value | None,
    ) -> ir.Value:
        """The gate scales the last GEMM's input, so that the GEMM can add the residual."""
        op, linear, mlp = self._op, self._linears.linear, shared.mlp.with_folded_order()
        if mlp.down.biases:
            raise ValueError(f"{name}.down has a bias, which a shared expert cannot have: remove it")
        own_norm = before and before._replace(name=f"{name}.norm")  # into which smoothing may be folded
        terms = linear(f"{name}.gate", shared.gate, x, before), linear(f"{name}.up", mlp.up, x, own_norm)
        gate, up = (op.cast(term, torch.float32) for term in terms)  # the CPU has no such ops in bf16
        gated = op.standard("Mul", up, op.standard("Sigmoid", gate))
        return linear(f"{name}.down", mlp.down, gated, residual=residual)
