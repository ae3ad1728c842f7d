"""Attention's backward pass, against each backend of torch that takes the case."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.attention import BACKENDS
from benchmarks.driver import Row, bound_node, torch_backward
from ortops.export import functional
from ortops.runtime import arrays
from tests.support import cases, gradient_cases


def _torch(
    backend: SDPBackend, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> Tensor:
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(
            *heads_first, bias, options["dropout"], options["causal"], enable_gqa=k.shape != q.shape
        ).transpose(1, 2)


def _row(
    batch: int, length: int, heads: int, size: int, kind: str = "", dtype: Any = torch.float16, group: int = 1
) -> Row:
    inputs = cases.attention_inputs(
        batch, length, length, heads, size, dtype, kv_heads=heads // group, device="cuda"
    )
    if kind == "bias":
        inputs["bias"] = torch.randn(1, heads, length, length, device="cuda").to(dtype)
    options = {"causal": kind == "causal", "dropout": 0.1 if kind == "dropout" else 0.0}
    fed = inputs | ({"seed": torch.tensor(1, device="cuda")} if kind == "dropout" else {})
    y, lse = functional.attention(**fed, **options, return_lse=True)
    dy = torch.randn_like(y)
    outputs = {
        name: torch.empty_like(x, dtype=torch.float32 if name == "bias" else dtype)
        for name, x in inputs.items()
    }
    named = {f"d{name}": x for name, x in outputs.items()}
    ours = bound_node(
        "AttentionGrad", fed | {"y": y, "lse": lse, "dy": dy}, named, options | {"bias_grad": kind == "bias"}
    )

    count = max(group, 4 if length <= 4096 else 1)
    for first in range(0, heads, count):  # the scores of all heads would not fit in float64

        def part(tensors: dict[str, Tensor], first: int = first) -> dict[str, Tensor]:
            def own(name: str, x: Tensor) -> Tensor:
                shared = group if name in "kv" else 1
                return x.narrow(1 if name == "bias" else 2, first // shared, count // shared).to(dtype)

            return {name: x if name == "seed" else own(name, x) for name, x in tensors.items()}

        gradient_cases.assert_gradients(
            "attention",
            part(fed),
            [dy.narrow(2, first, count)],
            part(outputs),
            **options,
            index_offset=(0, first),
        )

    names = ["torch efficient"] if kind == "bias" or dtype == torch.float32 else list(BACKENDS)
    peers = {
        name: torch_backward(functools.partial(_torch, BACKENDS[name], options), inputs, dy)
        for name in names
        if (size <= 128 or name != "torch cuDNN") and (group == 1 or name != "torch efficient")
    }
    counts = f"{heads}/{heads // group}" if group > 1 else heads
    return Row(f"B{batch} S{length} H{counts} D{size} {arrays.dtype_name(dtype)} {kind}".strip(), ours, peers)


def rows() -> Iterator[Row]:
    yield _row(4, 4096, 32, 128, "causal")
    yield _row(4, 4096, 32, 128, "causal", torch.bfloat16)
    for kind in ("", "bias", "dropout"):
        yield _row(32, 512, 16, 64, kind)
    yield _row(32, 512, 16, 64, dtype=torch.float32)
    yield _row(32, 128, 16, 64)
    for size in (32, 96, 256):
        yield _row(8, 2048, 16, size, "causal")
    for batch, length, heads, group in [(1, 8192, 32, 4), (1, 2048, 32, 4), (1, 4096, 16, 8)]:
        yield _row(batch, length, heads, 128, "causal", group=group)
    for length in (128, 256, 512, 1024, 2048, 8192, 16384):  # of 16384 tokens
        yield _row(16384 // length, length, 16, 128, "causal")
