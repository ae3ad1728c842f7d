"""The four GEMMs of a Llama's layer, as FusedLinear, against our generic kernel and cuBLAS's bare GEMM."""

import os
from collections.abc import Iterator
from unittest import mock

import torch
import transformers as hf

from benchmarks.checks import checking
from benchmarks.driver import GENERIC, Row, Run, our_node
from benchmarks.llamas import SHAPES, config_of
from ortops.export import functional
from tests.support.linear_cases import assert_fused_linear, fused_linear_inputs


def _generic(run: Run) -> Run:
    def generic() -> None:
        with mock.patch.dict(os.environ, GENERIC):
            run()

    return generic


def _row(name: str, rows: int, outputs: int, inner: int, folded: str, **options: str) -> Row:
    inputs = fused_linear_inputs((rows, inner), outputs, torch.float16, folded, device="cuda", **options)
    title = f"{name} {rows}x{outputs}x{inner}"
    check = checking(title)(lambda y: assert_fused_linear(inputs, *y, **options))
    ours = our_node("fused_linear", "FusedLinear", inputs, options, check)
    with checking(f"{title}, generic"), mock.patch.dict(os.environ, GENERIC):
        assert_fused_linear(inputs, functional.fused_linear(**inputs, **options), **options)
    peers = {"ortops generic": _generic(ours), "cuBLAS": lambda: inputs["x"] @ inputs["weight"].T}
    return Row(title, ours, peers)


def gemms_of(config: hf.LlamaConfig) -> list[tuple[str, tuple[int, int, str], dict[str, str]]]:
    """Each one's name, its N, K and the input that it folds in, and its options."""
    width, inner = config.hidden_size, config.intermediate_size
    qkv = width + 2 * config.num_key_value_heads * config.head_dim
    return [
        ("qkv", (qkv, width, "norm_weight"), {}),
        ("out", (width, width, "residual"), {}),
        ("gate and up", (2 * inner, width, "norm_weight"), {"activation": "swiglu"}),
        ("down", (width, inner, "residual"), {}),
    ]


def rows() -> Iterator[Row]:
    for config in map(config_of, SHAPES):
        for count in map(int, os.environ.get("ROWS", "1 8 32 64 128").split()):
            for name, sizes, options in gemms_of(config):
                yield _row(name, count, *sizes, **options)
