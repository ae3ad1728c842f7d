"""Softmax in fp16: masks at the headline shape, then plain rows of many widths."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.driver import Row, device_copy, our_node, stock_graph
from tests.support import cases

SCALE = 0.125
HEADLINE = (8, 16, 1024, 1024)
WIDTHS = [64, 77, 128, 197, 499, 512, 1500, 4096, 32000, 50257, 128256]

_STOCK_SCALED = "wide = Constant<value_float = 0.125>()  scale = Cast<to = 10>(wide)  scaled = Mul(x, scale)"
_STOCK_MASKED = """
    low = Constant<value_float = -65504.0>()  lowest = Cast<to = 10>(low)
    kept = Where(mask, scaled, lowest)  out0 = Softmax(kept)
"""


def torch_softmax(x: Tensor, mask: Tensor | None = None) -> Tensor:
    return torch.where(mask, x * SCALE, -math.inf).softmax(-1) if mask is not None else x.softmax(-1)


def _row(name: str, shape: tuple[int, ...], mask: Tensor | None = None, causal: bool = False) -> Row:
    x = (3 * torch.randn(shape, device="cuda")).half()
    inputs = {"x": x} if mask is None else {"x": x, "mask": mask}
    if causal:  # the peers have no such flag
        mask = torch.ones(shape[-2:], dtype=torch.bool, device="cuda").tril()
    ours = our_node("softmax", "Softmax", inputs, {"scale": 1.0 if mask is None else SCALE, "causal": causal})
    peers = {"torch": lambda: torch_softmax(x, mask), "copy": device_copy(2 * x.nbytes)}
    if mask is None:
        peers["stock ORT"] = stock_graph("out0 = Softmax(x)", "softmax", inputs, {})
    else:
        compiled = torch.compile(torch_softmax, dynamic=False)
        peers["torch.compile"] = lambda: compiled(x, mask)
        peers["stock ORT"] = stock_graph(_STOCK_SCALED + _STOCK_MASKED, "softmax", {"x": x, "mask": mask}, {})
    return Row(f"Softmax {'x'.join(map(str, shape))}{name}", ours, peers)


def rows() -> Iterator[Row]:
    batch, _, queries, keys = HEADLINE
    yield _row(
        ", padding mask", HEADLINE, cases.padding_mask(torch.randint(512, keys, (batch,)), keys, "cuda")
    )
    yield _row(
        ", random mask [B,1,Sq,Sk]", HEADLINE, torch.rand(batch, 1, queries, keys, device="cuda") < 0.9
    )
    yield _row(", causal", HEADLINE, causal=True)
    for width in WIDTHS:
        yield _row("", (2**26 // width, width))
