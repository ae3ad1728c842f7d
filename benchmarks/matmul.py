"""MatMul and Linear, named MxNxK."""

from collections.abc import Iterator

import torch
from torch.nn import functional as F

from benchmarks.driver import Row, our_node, stock_graph
from ortops.runtime.arrays import dtype_name
from tests.support import cases

# The corners of the range that our own fp32 kernel takes from cuBLASLt.
SMALL_FP32_GEMMS = [(8, 64, 64), (16, 1024, 1024), (8, 3072, 1024), (128, 1024, 1024), (352, 384, 64)]
GATED_GEMMS = [(16384, 2 * 3072, 1024), (16384, 2 * 1152, 768), (2048, 2 * 8192, 2048), (128, 2 * 3072, 1024)]


def _matmul(m: int, n: int, k: int, dtype: torch.dtype, trans_a: bool, trans_b: bool) -> Row:
    options = {"trans_a": trans_a, "trans_b": trans_b}
    inputs = cases.matmul_inputs((m, k), (k, n), dtype, device="cuda", **options)
    a, b = inputs["a"].T if trans_a else inputs["a"], inputs["b"].T if trans_b else inputs["b"]
    stock = stock_graph(
        f"out0 = Gemm<transA = {trans_a:d}, transB = {trans_b:d}>(a, b)", "matmul", inputs, options
    )
    name = f"MatMul {m}x{n}x{k} {dtype_name(dtype)} {'NT'[trans_a]}{'NT'[trans_b]}"
    return Row(
        name, our_node("matmul", "MatMul", inputs, options), {"stock ORT": stock, "torch": lambda: a @ b}
    )


def _linear(m: int, n: int, k: int, activation: str, counted: bool = False) -> Row:
    inputs = cases.linear_inputs((m, k), n, torch.float16, device="cuda")
    options = {"activation": activation}
    after, stock = {
        "gelu": (F.gelu, "out0 = com.microsoft.Gelu(y)"),
        "gelu_tanh": (lambda y: F.gelu(y, approximate="tanh"), "out0 = com.microsoft.FastGelu(y)"),
        "swiglu": (
            lambda y: F.silu(y[:, : n // 2]) * y[:, n // 2 :],
            "gate, up = Split<axis = 1, num_outputs = 2>(y)  "
            "s = Sigmoid(gate)  t = Mul(gate, s)  out0 = Mul(t, up)",
        ),
    }[activation]
    peers = {
        "stock ORT": stock_graph(
            f"y = Gemm<transB = 1>(x, weight, bias)  {stock}", "linear", inputs, options
        ),
        "torch": lambda: after(F.linear(*inputs.values())),
    }
    count = {"row_count": torch.tensor([m], dtype=torch.int32, device="cuda")} if counted else {}
    name = f"Linear + {activation} {m}x{n}x{k} float16{' with row_count' * counted}"
    return Row(name, our_node("linear", "Linear", inputs | count, options), peers)


def rows() -> Iterator[Row]:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for shape in [(4096, 4096, 4096), *cases.REQUIRED_GEMMS]:
            for trans_a, trans_b in cases.TRANSPOSITIONS:
                yield _matmul(*shape, dtype, trans_a, trans_b)
    for shape in SMALL_FP32_GEMMS:
        yield _matmul(*shape, torch.float32, trans_a=False, trans_b=True)
    for activation in ("gelu", "gelu_tanh", "swiglu"):
        yield _linear(16384, 3072, 768, activation)
    for shape in GATED_GEMMS:
        for counted in (False, True):
            yield _linear(*shape, "swiglu", counted)
