"""Attention's speed over sequence lengths, and the cost of a length that a session has not seen."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.attention import torch_peers
from benchmarks.driver import Row, bound, our_node, session_of
from tests.support import cases
from tests.support.harness import node_model

TOKENS, HEADS = 16384, 16
LENGTHS = [128, 129, 255, 384, 512, 513, 1001, 2048, 4097, 8192, 16383, 16384]
NEW_LENGTHS = [131, 333, 77, 2049]


def _check_ends(inputs: dict[str, Tensor], y: Tensor, causal: bool) -> None:
    """The first and last queries of the first and last entry: all scores would not fit in float64."""
    for entry in (slice(1), slice(-1, None)):
        for first in (0, max(y.shape[1] - 200, 0)):
            part = {name: x[entry] for name, x in inputs.items()}
            part["q"] = part["q"][:, first : first + 200]
            cases.assert_matches(
                "attention", part, y[entry, first : first + 200], causal=causal, row_offset=first
            )


def _steady(length: int, size: int, causal: bool) -> Row:
    batch = round(TOKENS / length)
    inputs = cases.attention_inputs(batch, length, length, HEADS, size, torch.float16, device="cuda")
    ours = our_node(
        "attention", "Attention", inputs, {"causal": causal}, lambda y: _check_ends(inputs, y[0], causal)
    )
    peer = {"torch cuDNN": torch_peers(inputs, causal)["torch cuDNN"]}
    return Row(f"B{batch} S{length} D{size}{' causal' * causal}", ours, peer)


def _first_calls() -> Iterator[Row]:
    types = dict.fromkeys("qkv", torch.float16), {"y": torch.float16}
    our_model = node_model("Attention", *types, num_heads=HEADS, causal=1)
    stock_model = node_model("MultiHeadAttention", *types, "com.microsoft", num_heads=HEADS, unidirectional=1)
    stock_model.opset_import.add(domain="com.microsoft", version=1)
    sessions = [session_of(model.SerializeToString()) for model in (our_model, stock_model)]
    for length in (128, *NEW_LENGTHS):
        inputs = cases.attention_inputs(8, length, length, HEADS, 64, torch.float16, device="cuda")
        fed, results = (
            {name: x.flatten(2) for name, x in inputs.items()},
            torch.zeros(2, 8, length, HEADS, 64),
        )
        results = results.to(inputs["q"])
        ours, stock = (bound(s, fed, {"y": y.flatten(2)}) for s, y in zip(sessions, results, strict=True))
        if length in NEW_LENGTHS:
            for call in ("first", "second"):
                yield Row(f"B8 S{length} D64 causal, {call} call", ours, {"stock ORT": stock}, "one call")
        else:
            ours(), stock()
        _check_ends(inputs, results[0], causal=True)


def rows() -> Iterator[Row]:
    yield from _first_calls()
    for size, causal in ((128, True), (64, False)):
        for length in LENGTHS:
            yield _steady(length, size, causal)
