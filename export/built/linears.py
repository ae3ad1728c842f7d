"""A decoder's norms and linear layers as nodes, in floats, in 8 bits, or with quantised weights alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from ortops import _C
from ortops.export.built import weight_only
from ortops.export.built.builder import Builder, joined
from ortops.export.built.description import Linear, Norm
from ortops.export.quantization.rounding import Rounding, rounding_for_logits
from ortops.export.quantization.weight import is_quantised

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


def _in_order(name: str, norm: Norm, order: Tensor) -> NamedNorm:
    bias = None if norm.bias is None else norm.bias[order]
    return NamedNorm(f"{name}.norm", replace(norm, weight=norm.weight[order], bias=bias))


def _each_part(layer: Linear) -> Iterator[Linear]:
    """Without the activation. The layer's order moves no row to another part."""
    first = 0
    for index, weight in enumerate(layer.weights):
        end = first + weight.shape[:-1].numel()
        order = None if layer.order is None else layer.order[first:end] - first
        biases = layer.biases and [layer.biases[index]]
        yield replace(layer, weights=[weight], biases=biases, order=order, activation="none")
        first = end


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
        if any(map(is_quantised, layer.weights)):
            return self._weight_only(name, layer, x, before, residual)
        rounding = self._rounding(layer, before)
        given = self._weights(name, layer, rounding) | {"x": x, "residual": residual}
        if before:
            given |= self._fused_norm(before, x, rounding)
        elif rounding:
            given["smoothing"] = self._op.fp32(f"{name}.smoothing", rounding.smoothing)
        kind = "FusedQuantLinear" if rounding else "FusedLinear" if before or residual else "Linear"
        return self._op.ours(kind, **given)[0]

    def _weight_only(
        self, name: str, layer: Linear, x: ir.Value, before: NamedNorm | None, residual: ir.Value | None
    ) -> ir.Value:
        op = self._op
        if not weight_only.are_alike(layer.weights):
            assert residual is None
            return self._part_by_part(name, layer, x, before)
        rows = weight_only.linear_rows(layer.weights, layer.order)
        order = weight_only.column_order(layer.weights[0])
        storage = weight_only.storage_for([rows], order)
        stored = weight_only.store(op, name, rows, storage, self.dtype_of(layer), order, layer.factor)
        self.weight_bytes += stored.nbytes
        given: dict[str, Any] = {}
        if order is not None and not layer.has_ordered_input:
            given["order"] = op.weight(f"{name}.order", order, dtype=torch.int32)
            before = before and _in_order(name, before.norm, order)
        return op.ours(
            "WeightOnlyLinear",
            x=x,
            weight=stored.weight,
            weight_scale=stored.scale,
            bias=self._floats(f"{name}.bias", layer.biases, layer) if layer.biases else None,
            zero_point=stored.zero_point,
            residual=residual,
            group_size=storage.group_size,
            fp4=storage.kind == "fp4",
            activation=layer.activation,
            **given,
            **(self._fused_norm(before, x) if before else {}),
        )[0]

    def _part_by_part(self, name: str, layer: Linear, x: ir.Value, before: NamedNorm | None) -> ir.Value:
        """For parts that differ in their kind of codes, or in their act-order."""
        parts = [self.linear(f"{name}.{i}", part, x, before) for i, part in enumerate(_each_part(layer))]
        if layer.activation == "none":
            return self._op.standard("Concat", *parts, axis=1)
        gate, up = parts
        return self._op.ours("Activation", x=gate, up=up, activation=layer.activation)[0]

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

    def _fused_norm(self, named: NamedNorm, x: ir.Value, rounding: Rounding | None = None) -> dict[str, Any]:
        norm = self._norm_arguments(named, x, rounding)
        weight, bias = norm.pop("weight"), norm.pop("bias")
        return {"norm_weight": weight, "norm_bias": bias, "norm": _NORM_KINDS[named.norm.op], **norm}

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
