"""The norms in fp16: the headline shapes against torch.compile, then widths against a copy.

AdaptiveNorm and QKNormRoPE run against torch.compile of their references.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.driver import Row, Run, device_copy, our_node, stock_graph
from ortops.export import reference
from tests.support import cases
from tests.support.adaptive_cases import adaptive_inputs, assert_adaptive_norm
from tests.support.rope_cases import assert_rope, rope_inputs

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


def _reference_peers(op: str, inputs: dict[str, Tensor], options: dict[str, Any]) -> dict[str, Run]:
    torch.compiler.reset()  # or the shapes of one function would use up its recompilations
    compiled = torch.compile(getattr(reference, op), dynamic=False)
    moved = inputs["x"].nbytes * (4 if "residual" in inputs else 2)
    return {"torch.compile": lambda: compiled(**inputs, **options), "copy": device_copy(moved)}


def _adaptive_row(batch: int, length: int, cols: int, kind: str) -> Row:
    names, vectors = {"adaLN": ("scale shift", None), "LayerScale": ("weight bias", ())}[kind]
    shape, options = (batch, length, cols), {"eps": EPS}
    inputs = adaptive_inputs(shape, torch.float16, f"residual gate {names}", vectors=vectors, device="cuda")
    ours = our_node(
        "adaptive_norm",
        "AdaptiveNorm",
        inputs,
        options,
        lambda ys: assert_adaptive_norm(inputs, ys, **options),
    )
    return Row(
        f"AdaptiveNorm {kind} {batch * length}x{cols}",
        ours,
        _reference_peers("adaptive_norm", inputs, options),
    )


def _rope_row(batch: int, length: int, heads: int, kv_heads: int, size: int, with_norm: bool) -> Row:
    total, names = heads + 2 * kv_heads, "tables q_weight k_weight" if with_norm else "tables"
    inputs = {
        name: x.cuda() for name, x in rope_inputs((batch, length), total, size, torch.float16, names).items()
    }
    options = {"head_size": size, "num_heads": heads, "num_kv_heads": kv_heads}
    ours = our_node(
        "qk_norm_rope", "QKNormRoPE", inputs, options, lambda ys: assert_rope(inputs, *ys, **options)
    )
    name = f"QKNormRoPE {batch * length}x{total * size} D{size}{'' if with_norm else ' without a norm'}"
    return Row(name, ours, _reference_peers("qk_norm_rope", inputs, options))


def rows() -> Iterator[Row]:
    for count in (16384, 16):
        for name in NORMS:
            yield _row(name, count, 4096, headline=True)
    for name in ("RMSNorm", "LayerNorm", "RMSNormQuant"):
        for width in WIDTHS:
            yield _row(name, SWEEP_ELEMENTS // width, width, headline=False)
    yield _adaptive_row(64, 256, 1152, "adaLN")
    yield _adaptive_row(4, 4096, 4096, "adaLN")
    yield _adaptive_row(64, 257, 384, "LayerScale")
    yield _adaptive_row(1, 257, 768, "LayerScale")
    yield _rope_row(32, 512, 16, 8, 128, with_norm=True)
    yield _rope_row(32, 512, 12, 12, 64, with_norm=False)
    yield _rope_row(1, 128, 16, 8, 128, with_norm=True)
