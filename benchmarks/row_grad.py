"""The backward passes of the ops that work row by row, in fp16, against torch's own and torch.compile's."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import norm, softmax
from benchmarks.driver import Row, Run, bound_node, device_copy, torch_backward
from ortops.export import functional, reference
from ortops.export.ops.cross_entropy import CROSS_ENTROPY
from tests.support import cases, gradient_cases
from tests.support.rope_cases import rope_inputs


def _peers(function: Any, inputs: dict[str, Tensor], dy: Tensor, moved_bytes: int = 0) -> dict[str, Run]:
    moved_bytes = moved_bytes or 3 * dy.nbytes
    torch.compiler.reset()  # each shape gets its own compilation, past torch's limit on those
    peers = {
        "torch": torch_backward(function, inputs, dy),
        "torch.compile": torch_backward(torch.compile(function, dynamic=False), inputs, dy),
    }
    return peers | ({"copy": device_copy(moved_bytes)} if moved_bytes > 3 << 24 else {})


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


def _loss_row(tokens: int, classes: int) -> Row:
    logits = (3 * torch.randn(tokens, classes, device="cuda")).half()
    given = {"logits": logits, "labels": torch.randint(classes, (tokens,), device="cuda")}
    dlosses, dlogits = torch.randn(tokens, device="cuda"), torch.empty_like(logits)
    normalisers = CROSS_ENTROPY.overload(*CROSS_ENTROPY.with_defaults(**given))[1]
    fed = given | {"normalisers": normalisers, "dlosses": dlosses}
    ours = bound_node("CrossEntropyGrad", fed, {"dlogits": dlogits}, {})
    function = functools.partial(reference.cross_entropy, reduction="none")
    wanted = gradient_cases.gradients_of(function, given, [dlosses])["logits"]
    torch.testing.assert_close(dlogits, wanted)
    return Row(
        f"CrossEntropyGrad {tokens}x{classes}", ours, _peers(function, given, dlosses, 2 * logits.nbytes)
    )


def _rope_row(heads: int, size: int, has_norm: bool) -> Row:
    inputs = rope_inputs((8, 2048), heads, size, torch.float16, "tables" + " q_weight" * has_norm)
    inputs = {name: x.cuda() for name, x in inputs.items()}
    tables, options = {x: inputs.pop(x) for x in ("cos", "sin")}, {"head_size": size, "num_heads": heads}
    dy = torch.randn_like(inputs["x"])
    outputs = {"dx": torch.empty_like(dy)} | (
        {"dq_weight": torch.empty(size, device="cuda")} if has_norm else {}
    )
    ours = bound_node("QKNormRoPEGrad", {"dy": dy} | tables | (inputs if has_norm else {}), outputs, options)
    function = functools.partial(reference.qk_norm_rope, **tables, **options)
    for name, wanted in gradient_cases.gradients_of(function, inputs, [dy]).items():
        torch.testing.assert_close(outputs[f"d{name}"].half(), wanted, rtol=2e-3, atol=1e-3)
    name = f"QKNormRoPEGrad 16384x{heads}x{size}{', with a norm' * has_norm}"
    return Row(name, ours, _peers(function, inputs, dy, (2 + has_norm) * dy.nbytes))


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
    yield _loss_row(8192, 32000)
    yield _rope_row(32, 64, has_norm=False)
    yield _rope_row(16, 128, has_norm=True)
