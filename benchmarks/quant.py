"""The 8-bit GEMMs against torch's, and the ops that quantise for them."""

import functools
import os
from collections.abc import Iterator

import torch

from benchmarks.driver import Row, Run, bound_node, device_copy
from ortops.export import functional, reference
from ortops.export.ops.activation import activated_width
from ortops.runtime import arrays
from tests.support.quant_cases import (
    Q_DTYPES,
    assert_producer,
    assert_quant_linear,
    producer_inputs,
    quant_linear_inputs,
)

# M, N, K, and what the epilogue does beside the scales.
GEMMS = [
    (4096, 4096, 4096, "", None),
    (2048, 28672, 4096, "", "swiglu"),
    (2048, 4096, 14336, "residual", None),
    (16384, 3072, 768, "bias", "gelu"),
    (128, 2304, 768, "bias", None),
    *((rows, 28672, 4096, "", "swiglu") for rows in (1, 16, 64)),
    *((rows, 4096, 4096, "residual", None) for rows in (1, 16, 64)),
]


def _torch_peers(inputs: dict[str, torch.Tensor]) -> dict[str, Run]:
    """The bare GEMM: `_int_mm` without scales, and `_scaled_mm` with them."""
    x, weight, scales = inputs["x"], inputs["weight"].T, (inputs["row_scale"], inputs["weight_scale"][None])
    if x.dtype == torch.int8:
        return {"torch": lambda: torch._int_mm(x, weight)} if len(x) > 16 else {}
    scaled = functools.partial(torch._scaled_mm, x, weight, *scales, out_dtype=torch.bfloat16)
    return {"torch": scaled, "torch, fast sums": functools.partial(scaled, use_fast_accum=True)}


def _gemm(dtype: torch.dtype, m: int, n: int, k: int, names: str, activation: str | None) -> Row:
    inputs = quant_linear_inputs(
        (m, k), n, torch.float16, dtype, f"row_scale {names}", activation=activation, device="cuda"
    )
    y = torch.empty(m, activated_width(n, activation), dtype=torch.float16, device="cuda")
    ours = bound_node(
        "QuantLinear",
        inputs | {"target_type": y.new_zeros(())},
        {"y": y},
        {"activation": activation or "none"},
    )
    assert_quant_linear(inputs, y, activation=activation)

    x, weight = (
        inputs["x"].half() * inputs["row_scale"].half(),
        (inputs["weight"].float() * inputs["weight_scale"][:, None]).half(),
    )
    addends = {name: inputs[name] for name in names.split()}
    peers = _torch_peers(inputs)
    peers["ortops fp16"] = lambda: functional.fused_linear(x, weight, **addends, activation=activation)
    if m <= 64:
        peers["copy"] = device_copy(n * k)
    extras = " ".join(filter(None, [names, activation]))
    return Row(f"{arrays.dtype_name(dtype)} {m}x{n}x{k} {extras}".strip(), ours, peers)


def _producer(title: str, shape: tuple[int, int], names: str, **options: object) -> Row:
    inputs = producer_inputs(shape, torch.float16, torch.int8, names, device="cuda", **options)
    q = torch.empty(shape, dtype=torch.int8, device="cuda")
    outputs = {"q": q, "row_scale": torch.empty(shape[0], 1, device="cuda")}
    op_type, function = (
        ("LayerNormQuant", reference.layer_norm_quant)
        if "weight" in names
        else ("Quantize", reference.quantize)
    )
    ours = bound_node(op_type, inputs | {"target_type": q.new_zeros(())}, outputs, options)
    assert_producer(inputs, list(outputs.values()), **options)
    compiled = torch.compile(function, dynamic=False)
    peers = {
        "torch.compile": lambda: compiled(**inputs, **options),
        "copy": device_copy(inputs["x"].nbytes + q.nbytes),
    }
    return Row(f"{title} {shape[0]}x{shape[1]}", ours, peers)


def rows() -> Iterator[Row]:
    for dtype in Q_DTYPES:
        for gemm in GEMMS:
            yield _gemm(dtype, *gemm)
    if os.environ.get("ORTOPS_GENERIC_KERNELS") != "1":  # they have no other path
        yield _producer("Quantize", (16384, 4096), "smoothing")
        yield _producer("Quantize swiglu", (2048, 14336), "", activation="swiglu")
        yield _producer("LayerNormQuant", (16384, 4096), "weight bias", eps=1e-5)
