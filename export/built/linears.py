"""A decoder's norms and linear layers as nodes, in floats or in 8 bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from ortops import _C
from ortops.export.built.builder import Builder, joined
from ortops.export.built.description import Linear, Norm
from ortops.export.quantization.rounding import Rounding, rounding_for_logits

_NORM_KINDS = {"RMSNorm": "rms", "LayerNorm": "layer"}


class Hidden(NamedTuple):
    """The hidden state is x + residual. Where no GEMM could add the two, the next norm does."""

    x: ir.Value
    residual: ir.Value | None = None


class NamedNorm(NamedTuple):
    name: str
    norm: Norm


def _matrices(layer: Linear) -> list[Tensor]:
    return [part.flatten(0, -2) for part in layer.weights]


def _ordered(rows: Tensor, layer: Linear) -> Tensor:
    if layer.order is None:
        return rows
    return rows.view(torch.uint8)[layer.order].view(rows.dtype) if rows.itemsize == 1 else rows[layer.order]


def _written(parts: list[Tensor], layer: Linear, shape: list[int], dtype: torch.dtype) -> Tensor:
    """A layer's weights or biases, in its order and times its factor."""
    whole = joined(parts, dtype) if layer.factor == 1 else joined(parts, torch.float32) * layer.factor
    return _ordered(whole.view(shape).to(dtype), layer)


class Linears:
    def __init__(self, op: Builder) -> None:
        self._op = op
        self.weight_bytes = 0

    def norm(self, named: NamedNorm, hidden: Hidden, outputs: int = 1) -> Sequence[ir.Value]:
        arguments = self._norm_arguments(named, hidden.x)
        return self._op.ours(named.norm.op, outputs, **hidden._asdict(), **arguments)

    def norm_onto(self, named: NamedNorm, x: ir.Value, addend: ir.Value) -> ir.Value:
        return self._op.ours(named.norm.op, x=x, addend=addend, **self._norm_arguments(named, x))[0]

    def dtype_of(self, layer: Linear) -> torch.dtype:
        """That of its input and its result."""
        return self._op.dtype_for(*(module.weight for module in layer.modules))

    def linear(
        self,
        name: str,
        layer: Linear,
        x: ir.Value,
        before: NamedNorm | None = None,
        residual: ir.Value | None = None,
    ) -> ir.Value:
        """With the norm before it and the residual after it: one node, unless their dtypes differ."""
        dtype = self.dtype_of(layer)
        if before and self._op.dtype_of(x).itemsize > dtype.itemsize:  # x may not fit until it is normalised
            assert residual is None
            return self._after_norm(name, layer, Hidden(x), before)[0]
        x, residual = self._op.cast(x, dtype), residual and self._op.cast(residual, dtype)
        rounding = self._rounding(layer, before)
        given = self._weights(name, layer, rounding) | {"x": x, "residual": residual}
        if before:
            norm = self._norm_arguments(before, x, rounding)
            given |= {
                "norm_weight": norm.pop("weight"),
                "norm_bias": norm.pop("bias"),
                "norm": _NORM_KINDS[before.norm.op],
                **norm,
            }
        elif rounding:
            given["smoothing"] = self._op.fp32(f"{name}.smoothing", rounding.smoothing)
        kind = "FusedQuantLinear" if rounding else "FusedLinear" if before or residual else "Linear"
        return self._op.ours(kind, **given)[0]

    def after_sum(
        self, name: str, layer: Linear, hidden: Hidden, before: NamedNorm
    ) -> tuple[ir.Value, ir.Value]:
        """The layer's result for the normalised state, and the state as one tensor."""
        if hidden.residual is None:
            return self.linear(name, layer, hidden.x, before), hidden.x
        return self._after_norm(name, layer, hidden, before)

    def _after_norm(
        self, name: str, layer: Linear, hidden: Hidden, before: NamedNorm
    ) -> tuple[ir.Value, ir.Value]:
        """As `after_sum`, with the norm as a node of its own."""
        adds = hidden.residual is not None
        if (rounding := self._rounding(layer, before)) is None:
            results = self.norm(before, hidden, outputs=1 + adds)
            return self.linear(name, layer, results[0]), results[-1] if adds else hidden.x
        op, kind = self._op, f"{before.norm.op}Quant"
        weights = self._weights(name, layer, rounding)
        q, row_scale, *rest = op.ours(
            kind,
            len(_C.OPS[kind].outputs) if adds else 2,
            **hidden._asdict(),
            **self._norm_arguments(before, hidden.x, rounding),
            target_type=op.type_constant(rounding.dtype),
            scale=weights["scale"],
        )
        scales = {} if weights["scale"] else {"row_scale": row_scale}
        (y,) = op.ours(
            "QuantLinear", x=q, target_type=op.type_constant(self.dtype_of(layer)), **scales, **weights
        )
        return y, rest[-1] if adds else hidden.x

    @staticmethod
    def _rounding(layer: Linear, before: NamedNorm | None) -> Rounding | None:
        if layer.calibrated is None:
            return None
        seen, settings, gives_logits = layer.calibrated
        centre = before is not None and before.norm.bias is not None
        if gives_logits:
            return rounding_for_logits(seen, layer.weights[0], settings, centre)
        return Rounding(seen, _matrices(layer), settings, centre)

    def _norm_arguments(
        self, named: NamedNorm, x: ir.Value, rounding: Rounding | None = None
    ) -> dict[str, Any]:
        op, (name, norm) = self._op, named
        if rounding:
            gain, offset = rounding.folded_into(norm.gain(), norm.bias)
            return {
                "weight": op.fp32(f"{name}.weight", gain),
                "bias": op.fp32(f"{name}.bias", offset),
                "eps": norm.eps,
            }
        dtype = torch.promote_types(op.dtype_of(x), op.dtype_for(norm.weight))
        if norm.factor != 1:
            return {"weight": op.fp32(f"{name}.weight", norm.gain()), "bias": None, "eps": norm.eps}
        weight = op.weight(f"{name}.weight", norm.weight, dtype=dtype)
        bias = None if norm.bias is None else op.weight(f"{name}.bias", norm.bias, dtype=dtype)
        return {"weight": weight, "bias": bias, "eps": norm.eps, "zero_centered": norm.zero_centered}

    def _weights(self, name: str, layer: Linear, rounding: Rounding | None) -> dict[str, Any]:
        op, biases, given = self._op, layer.biases, dict[str, Any](activation=layer.activation)
        size, floats = sum(part.numel() for part in layer.weights), self.dtype_of(layer)
        self.weight_bytes += size * (1 if rounding else floats.itemsize)
        if rounding is None:
            given["weight"] = self._floats(f"{name}.weight", layer.weights, layer, layer.weights[0].shape[-1])
        else:
            scales = torch.cat([rounding.weight_scale(part) for part in _matrices(layer)])
            shape, dtype = [len(scales), size // len(scales)], rounding.dtype
            given["weight"] = op.computed(
                f"{name}.weight",
                lambda: _ordered(rounding.codes(torch.cat(_matrices(layer))), layer),
                shape,
                dtype,
            )
            given["weight_scale"] = op.fp32(f"{name}.weight_scale", _ordered(scales * layer.factor, layer))
            given["scale"] = op.fp32(f"{name}.scale", rounding.static_scale)
            if rounding.shift.any():
                shifts = torch.cat([rounding.shift_in_outputs(part) for part in _matrices(layer)])
                biases = [shifts + (torch.cat([bias.flatten() for bias in biases]).cpu() if biases else 0)]
        return given | {"bias": self._floats(f"{name}.bias", biases, layer) if biases else None}

    def _floats(self, name: str, parts: list[Tensor], layer: Linear, *inputs: int) -> ir.Value:
        """[outputs, *inputs]."""
        dtype = self.dtype_of(layer)
        if layer.factor == 1 and layer.order is None:
            return self._op.weight(name, *parts, rank=1 + len(inputs), dtype=dtype)
        shape = [sum(part.shape[:-1].numel() for part in layer.weights), *inputs]
        return self._op.computed(name, lambda: _written(parts, layer, shape, dtype), shape, dtype)
