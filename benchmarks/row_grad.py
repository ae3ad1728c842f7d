"""The norms' and softmax's backward passes in fp16, against torch's own and torch.compile's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import norm, softmax
from benchmarks.driver import Row, Run, bound_node, device_copy, torch_backward
from ortops.export import functional
from tests.support import cases, gradient_cases


def _peers(function: Any, inputs: dict[str, Tensor], dy: Tensor) -> dict[str, Run]:
    torch.compiler.reset()  # each shape gets its own compilation, past torch's limit on those
    peers = {
        "torch": torch_backward(function, inputs, dy),
        "torch.compile": torch_backward(torch.compile(function, dynamic=False), inputs, dy),
    }
    return peers | ({"copy": device_copy(3 * dy.nbytes)} if dy.nbytes > 1 << 24 else {})


def _norm_row(name: str, rows: int, cols: int) -> Row:
    op, extras, _, function, _ = norm.NORMS[name]
    inputs = cases.norm_inputs((rows, cols), torch.float16, device="cuda", **extras)
    dy, outputs = torch.randn_like(inputs["x"]), {key: torch.empty_like(x) for key, x in inputs.items()}
    fed = {"x": inputs["x"], "weight": inputs["weight"], "dy": dy}
    ours = bound_node(f"{name}Grad", fed, {f"d{key}": x for key, x in outputs.items()}, {"eps": norm.EPS})
    gradient_cases.assert_gradients(op, inputs, [dy], outputs, eps=norm.EPS)
    return Row(f"{name}Grad {rows}x{cols}", ours, _peers(function, inputs, dy))


def _softmax_row(name: str, shape: tuple[int, ...], mask: Tensor | None = None, causal: bool = False) -> Row:
    x = (3 * torch.randn(shape, device="cuda")).half()
    inputs = {"x": x} if mask is None else {"x": x, "mask": mask}
    if causal:
        mask = torch.ones(shape[-2:], dtype=torch.bool, device="cuda").tril()
    options = {"scale": 1.0 if mask is None else softmax.SCALE, "causal": causal}
    dy, dx = torch.randn_like(x), torch.empty_like(x)
    ours = bound_node(
        "SoftmaxGrad", {"y": functional.softmax(**inputs, **options), "dy": dy}, {"dx": dx}, options
    )
    gradient_cases.assert_gradients("softmax", inputs, [dy], {"x": dx}, **options)
    peers = _peers(lambda x: softmax.torch_softmax(x, mask), {"x": x}, dy)
    return Row(f"SoftmaxGrad {'x'.join(map(str, shape))}{name}", ours, peers)


def rows() -> Iterator[Row]:
    for name in ("RMSNorm", "LayerNorm"):
        for shape in [(16384, 4096), (65536, 768), (4096, 16384), (16384, 4097), (32, 1024)]:
            yield _norm_row(name, *shape)
    batch, _, _, keys = softmax.HEADLINE
    yield _softmax_row(
        ", padding mask",
        softmax.HEADLINE,
        cases.padding_mask(torch.randint(512, keys, (batch,)), keys, "cuda"),
    )
    yield _softmax_row(", causal", softmax.HEADLINE, causal=True)
    for shape in [softmax.HEADLINE, (32, 16, 128, 128), (2048, 32000)]:
        yield _softmax_row("", shape)
