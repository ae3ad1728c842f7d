"""The norms in fp16: the headline shapes against torch.compile, then widths against a copy."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.driver import Row, device_copy, our_node, stock_graph
from tests.support import cases

EPS = 1e-5
WIDTHS = [768, 1024, 1280, 2048, 3072, 5120, 8192, 12288, 16384, 769, 4097, 16383]
SWEEP_ELEMENTS = 16384 * 4096


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def _rms_norm_quant(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y = _rms_norm(x.float(), weight.float())
    scale = y.abs().amax(-1, keepdim=True) / 127
    return (y / scale).round().clamp(-128, 127).to(torch.int8), scale


def _rms_norm_residual(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    return _rms_norm(summed := x + residual, weight), summed


_STOCK_QUANT = """
    y = RMSNormalization(x, weight)
    size = Abs(y)  axes = Constant<value_ints = [-1]>()  largest = ReduceMax(size, axes)
    wide = Constant<value_float = 127.0>()  q_max = Cast<to = 10>(wide)  scale = Div(largest, q_max)
    scaled = Div(y, scale)  rounded = Round(scaled)  out0 = Cast<to = 3>(rounded)  out1 = Cast<to = 1>(scale)
"""
_STOCK_RESIDUAL = (
    'out0, "", "", out1 = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, residual, weight)'
)

# name: the function, its extra inputs, bytes moved for each element, torch's form, stock ORT's form
NORMS: dict[str, Any] = {
    "RMSNorm": ("rms_norm", {}, 4, _rms_norm, "out0 = RMSNormalization(x, weight)"),
    "LayerNorm": ("layer_norm", {"bias": True}, 4, _layer_norm, "out0 = LayerNormalization(x, weight, bias)"),
    "RMSNormQuant": ("rms_norm_quant", {}, 3, _rms_norm_quant, _STOCK_QUANT),
    "RMSNorm + residual": ("rms_norm", {"residual": True}, 8, _rms_norm_residual, _STOCK_RESIDUAL),
}


def _row(name: str, rows: int, cols: int, headline: bool) -> Row:
    op, extras, bytes_per_element, eager, stock = NORMS[name]
    inputs = cases.norm_inputs((rows, cols), torch.float16, device="cuda", **extras)
    ours = our_node(op, name.split()[0], inputs, {"eps": EPS})
    peers = {"stock ORT": stock_graph(stock, op, inputs, {"eps": EPS}), "torch": lambda: eager(**inputs)}
    if headline:
        compiled = torch.compile(eager, dynamic=False)
        peers["torch.compile"] = lambda: compiled(**inputs)
    if rows > 16:
        peers["copy"] = device_copy(rows * cols * bytes_per_element)
    return Row(f"{name} {rows}x{cols}", ours, peers)


def rows() -> Iterator[Row]:
    for count in (16384, 16):
        for name in NORMS:
            yield _row(name, count, 4096, headline=True)
    for name in ("RMSNorm", "LayerNorm", "RMSNormQuant"):
        for width in WIDTHS:
            yield _row(name, SWEEP_ELEMENTS // width, width, headline=False)
