"""Attention against ONNX Runtime's MultiHeadAttention and each backend of torch that takes the case."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.driver import Row, Run, our_node, stock_nodes
from ortops.export import functional
from ortops.runtime import arrays
from tests.support import cases

BACKENDS = {
    "torch flash": SDPBackend.FLASH_ATTENTION,
    "torch efficient": SDPBackend.EFFICIENT_ATTENTION,
    "torch cuDNN": SDPBackend.CUDNN_ATTENTION,
}


def torch_peers(inputs: dict[str, Tensor], causal: bool) -> dict[str, Run]:
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    mask = inputs.get("bias")
    if "mask" in inputs:  # converted here, or torch would in each call
        mask = torch.zeros_like(inputs["mask"], dtype=q.dtype).masked_fill(~inputs["mask"], -math.inf)

    def run(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    names = ["torch efficient"] if q.dtype == torch.float32 else list(BACKENDS)[mask is not None :]
    return {name: lambda backend=BACKENDS[name]: run(backend) for name in names}


def _stock_peer(inputs: dict[str, Tensor], causal: bool) -> Run:
    fed = {name: inputs[name].flatten(2) for name in "qkv"}
    extras = ""
    if "mask" in inputs:
        fed["lengths"], extras = inputs["mask"].flatten(1).sum(1).int(), ', "", lengths'
    if "bias" in inputs:
        fed["bias"], extras = inputs["bias"], ', "", "", bias'
    attributes = f"num_heads = {inputs['q'].shape[2]}, unidirectional = {int(causal)}"
    node = f"y = com.microsoft.MultiHeadAttention<{attributes}>(q, k, v{extras})"
    return stock_nodes(node, fed, {"y": torch.empty_like(fed["q"])})


def _alibi_peers(inputs: dict[str, Tensor]) -> dict[str, Run]:
    """Causal. Stock ORT takes ALiBi only as a dense bias."""
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    slopes, positions = inputs["alibi_slopes"], torch.arange(q.shape[2], device="cuda")
    dense = (slopes[None, :, None, None] * (positions - positions[:, None])).to(q.dtype)
    blocks = create_block_mask(lambda _b, _h, query, key: query >= key, None, None, q.shape[2], q.shape[2])
    flex = torch.compile(flex_attention, dynamic=False)

    def with_alibi(score: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + slopes[head] * (key - query)

    return {
        "stock ORT": _stock_peer(inputs | {"bias": dense}, causal=True),
        "torch flex": lambda: flex(q, k, v, score_mod=with_alibi, block_mask=blocks),
    }


def _window_peers(inputs: dict[str, Tensor], window: int) -> dict[str, Run]:
    """On both sides. Only torch flex skips the tiles outside it; the others take a dense bias."""
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    positions = torch.arange(q.shape[2], device="cuda")
    dense = torch.where((positions - positions[:, None]).abs() < window, 0, -math.inf).to(q.dtype)
    biased = inputs | {"bias": dense[None, None]}
    blocks = create_block_mask(
        lambda _b, _h, query, key: (query - key).abs() < window, None, None, *dense.shape
    )
    flex = torch.compile(flex_attention, dynamic=False)
    return {
        "stock ORT": _stock_peer(biased, causal=False),
        **torch_peers(biased, causal=False),
        "torch flex": lambda: flex(q, k, v, block_mask=blocks),
    }


def _row(batch: int, length: int, heads: int, size: int, kind: str = "", dtype: Any = torch.float16) -> Row:
    inputs = cases.attention_inputs(batch, length, length, heads, size, dtype, device="cuda")
    if kind == "padded":
        inputs["mask"] = cases.padding_mask(torch.randint(length // 4, length + 1, (batch,)), length, "cuda")
    if kind == "bias":
        inputs["bias"] = torch.randn(1, heads, length, length, device="cuda").to(dtype)
    if "ALiBi" in kind:
        inputs["alibi_slopes"] = functional.alibi_slopes(heads, device="cuda")
    causal = "causal" in kind
    window = int(kind.removeprefix("window ")) if "window" in kind else None
    options = {"causal": causal, "window": window}

    def check(outputs: list[Tensor]) -> None:
        """An entry of the batch at a time: the scores of all would not fit in float64."""
        for entry in range(batch):
            one = {
                name: x if name in ("bias", "alibi_slopes") else x[entry : entry + 1]
                for name, x in inputs.items()
            }
            cases.assert_matches("attention", one, outputs[0][entry : entry + 1], **options)

    ours = our_node("attention", "Attention", inputs, options, check)
    if "ALiBi" in kind:
        peers = _alibi_peers(inputs)
    elif window:
        peers = _window_peers(inputs, window)
    else:
        peers = {"stock ORT": _stock_peer(inputs, causal), **torch_peers(inputs, causal)}
    name = f"B{batch} S{length} H{heads} D{size} {arrays.dtype_name(dtype)} {kind}"
    return Row(name.strip(), ours, peers)


def rows() -> Iterator[Row]:
    yield _row(4, 4096, 32, 128, "causal")
    yield _row(32, 512, 16, 64)
    yield _row(4, 4096, 32, 128, "causal", torch.bfloat16)
    yield _row(4, 4096, 32, 128, "causal ALiBi")
    yield _row(32, 512, 16, 64, "padded")
    yield _row(32, 512, 16, 64, "bias")
    yield _row(32, 509, 16, 64, "bias")
    yield _row(32, 512, 16, 64, dtype=torch.float32)
    yield _row(32, 512, 12, 64, "window 65")
    yield _row(1, 128, 12, 64)
    yield _row(32, 197, 12, 64)
    for size in (32, 80, 96, 256):
        yield _row(8, 2048, 16, size, "causal")
