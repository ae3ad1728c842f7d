"""WeightOnlyLinear and MoE with 4-bit weights, as quantize="int4" stores them, against our 16-bit ops."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import moe
from benchmarks.checks import checking
from benchmarks.driver import Row, device_copy, our_node
from benchmarks.few_rows import gemms_of
from benchmarks.four_bit_llamas import GROUP_SIZE, dequantised, rounded
from benchmarks.llamas import config_of
from ortops.export import functional, reference
from tests.support.linear_cases import fused_linear_inputs
from tests.support.moe_cases import assert_moe, moe_inputs


def _stored(weight: Tensor, names: str) -> dict[str, Tensor]:
    """The op's codes, scales and zero points, under these names. `weight` takes on their values."""
    codes, scales, zero_points = rounded(weight)
    weight.copy_(dequantised(codes, scales, zero_points))
    tensors = functional.pack_4bit(codes), scales.mT.contiguous(), zero_points.mT.contiguous()
    return dict(zip(names.split(), tensors, strict=True))


def _gemm(name: str, rows: int, outputs: int, inner: int, folded: str, **options: Any) -> Row:
    inputs = fused_linear_inputs((rows, inner), outputs, torch.float16, folded, device="cuda", **options)
    stored = _stored(inputs["weight"], "weight weight_scale zero_point")
    title = f"{name} {rows}x{outputs}x{inner}"

    @checking(title)
    def check(results: list[Tensor]) -> None:
        """The norm's rounding, which float64 lacks, is multiplied by a gate's other half."""
        exact = reference.fused_linear(**{key: x.double() for key, x in inputs.items()}, **options)
        eps = torch.finfo(torch.float16).eps
        torch.testing.assert_close(results[0].double(), exact, rtol=eps, atol=8 * eps)

    settings = options | {"group_size": GROUP_SIZE}
    ours = our_node("weight_only_linear", "WeightOnlyLinear", inputs | stored, settings, check)
    peers: dict[str, Any] = {"ortops fp16": lambda: functional.fused_linear(**inputs, **options)}
    if rows <= 128:
        peers["copy"] = device_copy(sum(x.nbytes for x in stored.values()))
    return Row(title, ours, peers)


def _mixtures(model: str, experts: int, width: int, inner: int, top_k: int) -> Iterator[Row]:
    layer = moe_inputs(1, experts, width, inner, torch.bfloat16, device="cuda")
    stored: dict[str, Tensor] = {}
    for part in ("up", "down"):
        stored |= _stored(layer[f"{part}_weight"], f"{part}_weight {part}_scale {part}_zero_point")

    def row(tokens: int) -> Row:
        x, logits = torch.randn(tokens, width, device="cuda").bfloat16(), moe.logits_of(tokens, experts)
        inputs, settings = (
            layer | {"x": x, "router_logits": logits},
            {"top_k": top_k, "group_size": GROUP_SIZE},
        )
        check = checking(f"{model}, {tokens} tokens")(lambda y: assert_moe(inputs, *y, top_k=top_k))
        ours = our_node("moe", "MoE", inputs | stored, settings, check)
        used = len(logits.topk(top_k).indices.unique())
        copy = device_copy(used * sum(x[0].nbytes for x in stored.values()))
        peers = {"ortops bf16": lambda: functional.moe(**inputs, top_k=top_k), "copy": copy}
        return Row(f"{model}, {tokens} tokens, {used} experts", ours, peers)

    return map(row, map(int, os.environ.get("TOKENS", "1 32 2048").split()))


def rows() -> Iterator[Row]:
    for count in map(int, os.environ.get("ROWS", "1 8 32 128 2048").split()):
        for name, sizes, options in gemms_of(config_of("8B")):
            yield _gemm(name, count, *sizes, **options)
    for model, sizes_of_layer in moe.LAYERS.items():
        yield from _mixtures(model, *sizes_of_layer)
