"""The four GEMMs of a Llama's layer, as FusedLinear, against the same node on cuBLASLt."""

import os
from collections.abc import Iterator

import torch

from benchmarks.driver import Row, Run, our_node
from benchmarks.llamas import SHAPES, config_of
from tests.support.linear_cases import assert_fused_linear, fused_linear_inputs


def _on_cublaslt(run: Run) -> Run:
    def generic() -> None:
        os.environ["ORTOPS_GENERIC_KERNELS"] = "1"
        run()
        del os.environ["ORTOPS_GENERIC_KERNELS"]

    return generic


def _row(name: str, rows: int, outputs: int, inner: int, folded: str, **options: str) -> Row:
    inputs = fused_linear_inputs((rows, inner), outputs, torch.float16, folded, device="cuda", **options)
    ours = our_node(
        "fused_linear", "FusedLinear", inputs, options, lambda y: assert_fused_linear(inputs, *y, **options)
    )
    return Row(f"{name} {rows}x{outputs}x{inner}", ours, {"cuBLASLt": _on_cublaslt(ours)})


def rows() -> Iterator[Row]:
    for config in map(config_of, SHAPES):
        width, inner = config.hidden_size, config.intermediate_size
        qkv = width + 2 * config.num_key_value_heads * config.head_dim
        for count in map(int, os.environ.get("ROWS", "1 8 32 64 128").split()):
            yield _row("qkv", count, qkv, width, "norm_weight")
            yield _row("out", count, width, width, "residual")
            yield _row("gate and up", count, 2 * inner, width, "norm_weight", activation="swiglu")
            yield _row("down", count, width, inner, "residual")
