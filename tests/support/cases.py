"""Inputs, float64 results and tolerances, for the tests and the benchmarks alike."""

import torch

from ortops.export import reference
from ortops.export.ops.attention_reference import heads_apart
from tests.support import memo

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
REQUIRED_GEMMS = [(32, 2304, 768), (32, 3072, 768)]  # M, N, K
TRANSPOSITIONS = [(False, False), (False, True), (True, False), (True, True)]


def norm_inputs(shape, dtype, *, weight_dtype=None, bias=False, residual=False, device="cpu"):
    def random(size, kind):
        return torch.randn(size, device=device).to(kind)

    inputs = {"x": random(shape, dtype) + 0.25, "weight": random(shape[-1], weight_dtype or dtype)}
    if bias:
        inputs["bias"] = random(shape[-1], weight_dtype or dtype)
    if residual:
        inputs["residual"] = random(shape, dtype)
    return inputs


def matmul_inputs(a_shape, b_shape, dtype, *, trans_a=False, trans_b=False, device="cpu"):
    """The shapes are those after the transpositions."""
    a, b = ((0.1 * torch.randn(shape, device=device)).to(dtype) for shape in (a_shape, b_shape))
    return {"a": a.mT.contiguous() if trans_a else a, "b": b.mT.contiguous() if trans_b else b}


def linear_inputs(x_shape, outputs, dtype, *, bias=True, device="cpu"):
    """Scaled so that the activation's argument spreads over about -4 to 4."""
    weight = torch.randn(outputs, x_shape[-1], device=device) / max(x_shape[-1], 1) ** 0.5
    inputs = {"x": torch.randn(x_shape, device=device), "weight": weight}
    if bias:
        inputs["bias"] = torch.randn(outputs, device=device)
    return {name: tensor.to(dtype) for name, tensor in inputs.items()}


def attention_inputs(batch, queries, keys, heads, size, dtype, *, kv_heads=None, device="cpu"):
    shapes = {"q": (queries, heads), "k": (keys, kv_heads or heads), "v": (keys, kv_heads or heads)}
    return {name: torch.randn(batch, *shape, size, device=device).to(dtype) for name, shape in shapes.items()}


def padding_mask(lengths, keys, device="cpu"):
    """[B,1,1,keys]"""
    return (torch.arange(keys, device=device) < torch.as_tensor(lengths, device=device)[:, None])[
        :, None, None
    ]


def eagle_inputs(logits, trees, nodes):
    """Each tree is a list of paths. No request has drafts yet."""
    depth = max([2, *(len(path) for tree in trees for path in tree)])
    paths = torch.full((len(trees), nodes, depth), -1, dtype=torch.int32)
    for request, tree in enumerate(trees):
        for index, path in enumerate(tree):
            paths[request, index, : len(path)] = torch.tensor(path)
    ids, lens = torch.full((len(trees), nodes - 1), -1).int(), torch.zeros(len(trees)).int()
    inputs = {"logits": logits, "paths": paths, "draft_ids": ids, "draft_lens": lens}
    return {name: tensor.to(logits.device) for name, tensor in inputs.items()}


def fan(children):
    """The tree of a root and its children."""
    return [[0, child + 1] for child in range(children)]


def random_tree(pick, nodes, depth):
    """Root-to-leaf paths with breadth-first ids, in any order."""
    paths, level, count = [], [[0]], 1
    while level:
        deeper = []
        for path in level:
            children = min(pick.choice([0, 1, 1, 2, 3, 7]), nodes - count) if len(path) < depth else 0
            deeper += [[*path, count + i] for i in range(children)]
            paths += [] if children else [path]
            count += children
        level = deeper
    pick.shuffle(paths)
    return paths


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


@memo.by_content
def exact(op, inputs, **options):
    """The reference's outputs in float64. Only x + residual is rounded first, as the ops define it."""
    if "residual" in inputs:
        inputs = {**inputs, "x": inputs["x"] + inputs["residual"], "residual": torch.zeros_like(inputs["x"])}
    widened = {
        name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()
    }
    return as_list(getattr(reference, op)(**widened, **options))


def assert_rounded(actual, expected, *, roundings=1, atol=4e-6):
    """Within `roundings` half-units of actual's last place, plus `atol` for the arithmetic in fp32."""
    rtol = roundings * torch.finfo(actual.dtype).eps / 2 + 1e-6
    torch.testing.assert_close(actual.double(), expected.double().to(actual.device), rtol=rtol, atol=atol)


def assert_quantised(q, inputs, slack=1, **options):
    """Equal to the reference, but where fp32's own rounding decides a tie between neighbouring values."""
    expected = exact("rms_norm_quant", inputs, **options)
    assert (q.dtype, q.shape) == (expected[0].dtype, expected[0].shape)
    norm = {name: inputs[name] for name in ("x", "weight", "residual") if name in inputs}
    y = exact("rms_norm", norm, eps=options.get("eps", 1e-5))[0] + inputs.get("bias", 0)
    y = y.clamp(*options.get("clamp") or (-torch.inf, torch.inf))
    scale = inputs.get("scale", options.get("scale"))
    multiplier = 1 / expected[1].double() if scale is None else scale

    actual, wanted = q.to(y.device).double(), expected[0].double()
    off_the_tie = ((actual + wanted) / 2 / multiplier - y).abs()
    assert ((actual == wanted) | (off_the_tie <= slack * (2e-6 * y.abs() + 1e-6))).all()
    assert q.dtype != torch.int8 or ((actual - wanted).abs() <= 1).all()


def assert_attention(outputs, expected, inputs, slack=1, **options):
    """Tensor cores take weights that are rounded to the dtype, so each term may be off by that."""
    options = {**options, "return_lse": False}
    rest = {name: tensor for name, tensor in inputs.items() if name not in ("q", "k", "v", "kv", "qkv")}
    joined = inputs.get("q", inputs.get("qkv")), inputs.get("k", inputs.get("kv")), inputs.get("v")
    q, k, v = heads_apart(*joined, options.pop("num_heads", None), options.pop("num_kv_heads", None))
    (terms,) = exact("attention", {"q": q, "k": k, "v": v.abs(), **rest}, **options)

    y, wanted = outputs[0], expected[0]
    assert (y.dtype, y.shape) == (q.dtype, wanted.shape)
    rounding = torch.finfo(y.dtype).eps / 2
    allowed = rounding * wanted.abs() + (rounding + slack * 1e-5) * terms.reshape(wanted.shape)
    allowed += 2e-7 * (terms.reshape(wanted.shape) > 0)  # fp16's smallest weights; zeros are exact
    wrong = ~((y.to(wanted.device) - wanted).abs() <= allowed)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} are wrong, from {wrong.nonzero()[0].tolist()} on"
    )
    for lse, wanted in zip(outputs[1:], expected[1:], strict=True):
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.to(wanted), wanted, rtol=slack * 1e-6, atol=slack * 1e-5)


def assert_matches(op, inputs, outputs, slack=1, **options):
    """Holds an op's outputs, element by element, to float64. `slack` scales what fp32 arithmetic may add."""
    expected = exact(op, inputs, **options)
    outputs = as_list(outputs)
    first = next(iter(inputs.values()))
    assert len(outputs) == len(expected)
    if op == "eagle_draft":
        return torch.testing.assert_close(outputs, expected, check_device=False)
    if op.endswith("attention"):
        return assert_attention(outputs, expected, inputs, slack, **options)
    if "residual" in inputs:
        summed = outputs.pop()
        torch.testing.assert_close(summed, expected.pop().to(summed.device, first.dtype), rtol=0, atol=0)
    if op == "rms_norm_quant":
        assert_quantised(outputs[0], inputs, slack, **options)
        # A row's scale, then its sum, whose error grows with its length.
        for actual, wanted, atol in zip(
            outputs[1:], expected[1:], (0, 2e-6 * first.shape[-1] ** 0.5), strict=False
        ):
            torch.testing.assert_close(actual.to(wanted.device), wanted, rtol=slack * 2e-6, atol=slack * atol)
        return
    assert outputs[0].dtype == first.dtype
    if op == "softmax":
        # Relative, down to the dtype's smallest step. An error in a score of up to 30 is one in its weight.
        info, wanted = torch.finfo(first.dtype), expected[0]
        tolerances = {"rtol": info.eps / 2 + slack * 4e-6, "atol": max(info.tiny * info.eps / 2, 1e-37)}
        torch.testing.assert_close(outputs[0].to(wanted), wanted, equal_nan=True, **tolerances)
    elif options.get("activation") in (None, "relu"):
        assert_rounded(outputs[0], expected[0], atol=slack * 4e-6 if "norm" in op else 1e-5)
    else:
        # On a GPU the GEMM is rounded to the dtype before the activation, as in eager torch.
        assert_rounded(outputs[0], expected[0], roundings=4, atol=2e-5 + 2 * torch.finfo(first.dtype).eps)
