"""Tensors past 2^31 elements: a small node's inputs are repeated, and so must its results be."""

import math
import os

import numpy as np
import pytest
import torch

from ortops.runtime import arrays
from tests.support.harness import both_gpu_paths, each_device
from tests.support.nodes.draw import Draw
from tests.support.nodes.node import GROUP, Node, register_lone_group, run_raw
from tests.support.nodes.weight_only import quantized_weight

ELEMENTS = int(os.environ.get("ELEMENTS", 2**31 + 2**25))
d = Draw(1, small=True)  # fp16
INT8, INT32 = np.zeros((), np.int8), np.int32


def case(op, repeated, **given):
    """`repeated` are the inputs that grow along their first axis."""
    inputs = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    attributes = {name: x for name, x in given.items() if name not in inputs}
    sizes = ("x".join(map(str, x.shape)) for x in repeated.values())
    name = "-".join([op, *list(repeated)[:1], *list(sizes)[:1], attributes.get("activation", "")])
    return pytest.param(Node(op, repeated | inputs, attributes), list(repeated), id=name.rstrip("-"))


def by_row(cols):
    x, other, norm = d.floats(3, cols), d.floats(3, cols), {"weight": d.floats(cols), "eps": 1e-5}
    weights = (d.factors(1, 3, cols) / cols).astype(x.dtype)
    return [
        case("RMSNorm", {"x": x, "residual": other}, **norm),
        case("LayerNorm", {"x": x}, **norm),
        case("AdaptiveNorm", {"x": x, "residual": other, "gate": other}, **norm),
        case("RMSNormQuant", {"x": x}, target_type=INT8, **norm),
        case("LayerNormQuant", {"x": x}, target_type=INT8, return_y=True, **norm),
        case("RMSNormGrad", {"x": x, "dy": other}, **norm),
        case("LayerNormGrad", {"x": x, "dy": other}, **norm),
        case("Quantize", {"x": x}, target_type=INT8),
        case("Softmax", {"x": x[None], "mask": d.mask(1, 3, cols)}, causal=True),
        case("SoftmaxGrad", {"y": weights, "dy": other[None]}, scale=float(cols)),
        case("TakeRows", {"indices": d.ints(-1, 2, 5)}, x=x),
        case("EmbedLayerNorm", {"ids": d.ints(0, 2, 5, dtype=np.int64)}, table=x, **norm),
    ]


def gemms():
    def layer(m, n, k):
        return d.floats(m, k), d.floats(n, k, scale=k**-0.5)

    def in_8_bits(m, n, k):
        weight = {
            "weight": d.quantised(np.int8, n, k),
            "weight_scale": d.factors(n) / np.float32(4096 * k**0.5),
        }
        return {"x": d.quantised(np.int8, m, k), "row_scale": d.factors(m, 1)}, weight

    found = []
    for x, weight in (layer(3, 64, 1024), layer(3, 1040, 64)):  # a large x, and a large result
        for activation in ("none", "gelu", "swiglu"):
            found.append(case("Linear", {"x": x}, weight=weight, activation=activation))
        found.append(
            case(
                "FusedLinear",
                {"x": x, "residual": d.floats(3, len(weight))},
                weight=weight,
                norm_weight=d.floats(x.shape[1]),
            )
        )
    for n, k in ((64, 1024), (1040, 64)):
        codes, scale, _ = quantized_weight(d, ("int4", 64), (n, k), False)
        weight = {"weight": codes, "weight_scale": scale, "order": np.arange(k, dtype=INT32)[::-1].copy()}
        found.append(case("WeightOnlyLinear", {"x": d.floats(3, k)}, **weight, group_size=64))
    for rows, weight in (in_8_bits(3, 64, 1024), in_8_bits(3, 1040, 64)):
        found.append(case("QuantLinear", rows, **weight, target_type=d.floats()))
        found.append(case("FusedQuantLinear", {"x": d.floats(*rows["x"].shape)}, **weight))
    for m in (2, 72):  # a large weight
        (x, weight), (rows, quantised) = layer(m, 24 + m * 4, 2048), in_8_bits(m, 24 + m * 4, 2048)
        found.append(case("Linear", {"weight": weight}, x=x, activation="gelu"))
        found.append(case("QuantLinear", quantised, **rows, target_type=d.floats()))
    return [*found, case("MatMul", {"a": d.floats(1, 72, 64), "b": d.floats(1, 64, 72, scale=0.1)})]


def attention():
    def with_gradient(repeated, **options):
        forward = Node("Attention", repeated, options | {"return_lse": True})
        results = run_raw(forward, "cpu")
        return [
            case("Attention", repeated, **options, return_lse=True),
            case("AttentionGrad", repeated | results | {"dy": d.floats(*results["y"].shape)}, **options),
        ]

    def cached(tokens, slots):
        caches = {name: d.floats(1, slots, 2, 128) for name in ("key_cache", "value_cache")}
        positions = np.arange(slots - tokens, slots, dtype=INT32)[None]
        return case(
            "CachedAttention",
            caches | {"qkv": d.floats(1, tokens, 8 * 128), "positions": positions},
            num_heads=4,
        )

    def rotated(size):
        x, tables = d.floats(1, 5, 6 * size), {name: d.floats(1, 5, size) for name in ("cos", "sin")}
        heads = {"head_size": size, "num_heads": 4, "num_kv_heads": 1}
        return case("QKNormRoPE", {"x": x} | tables, q_weight=d.floats(size), **heads)

    narrow = {"q": d.floats(1, 264, 3, 2, 8)}
    return [
        *with_gradient({name: d.floats(1, 72, 3, 64) for name in "qkv"}, causal=True),
        *with_gradient({"bias": d.floats(1, 2, 264, 264)} | narrow),
        *with_gradient({"mask": d.mask(1, 2, 264, 264)} | narrow),
        cached(1, 1000),
        cached(70, 300),
        rotated(128),
        rotated(72),
        case("AlibiBias", {"slopes": d.factors(3)}, key_length=np.array(50_001)),
    ]


def drafts():
    paths = np.full((1, 256, 3), -1, INT32)
    paths[0, :3] = [[0, -1, -1], [0, 1, -1], [0, 2, -1]]
    tree, logits = {"paths": paths, "draft_ids": d.ints(0, 9, 1, 255)}, d.floats(1, 128_256, scale=3)
    scores, one = np.full((1, 255), -np.inf, np.float32), np.ones(1, INT32)
    return [
        case("SampleTokens", {"logits": logits, "uniform": np.float32([0.3])}, top_k=INT32([5])),
        case("EagleDraft", {"logits": logits, "draft_lens": 0 * one} | tree, layer=0),
        case("EagleExpand", {"logits": logits, "scores": scores} | tree, layer=0, width=4),
        case("EagleFlatten", tree | {"roots": one, "lengths": one}),
        case("EagleMove", {"cache": d.floats(1, 300, 2, 128), "lengths": one, "nodes": INT32([[0, 2, 7]])}),
    ]


CASES = [*by_row(104), *by_row(4104), *by_row(40_001), *gemms(), *attention(), *drafts()]
CASES += [
    case("Activation", {"x": d.floats(3, 2064)}, activation="swiglu"),
    case("ActivationGrad", {"x": d.floats(3, 2064), "dy": d.floats(3, 1032)}, activation="swiglu"),
    # Negative ids count from the end of the large table.
    case(
        "EmbedLayerNorm", {"table": d.floats(3, 520)}, ids=np.array([-1, -3]), weight=d.floats(520), eps=1e-5
    ),
    case("AllReduce", {"x": d.floats(3, 1032)}, group=GROUP, size=1, rank=0),
]


def run(node, tensors, device):
    allocated = []

    def allocate(number, shape):
        dtype = getattr(torch, arrays.NUMPY_DTYPES[number].name)
        allocated.append(
            torch.full(shape, math.nan if dtype.is_floating_point else 99, dtype=dtype, device=device)
        )
        return allocated[-1].data_ptr()

    given = (tensors.get(known.name) for known in node.signature.inputs)
    raw = [None if x is None else (x.data_ptr(), arrays.onnx_type(x.dtype), x.shape) for x in given]
    node.signature.run(raw, node.attribute_values(), allocate, 0 if device == "cuda" else None, 0)
    return dict(zip((known.name for known in node.signature.outputs), allocated, strict=False))


def assert_repeats(large, small, repeats, name):
    axis = next((axis for axis, size in enumerate(small.shape) if large.shape[axis] != size), None)
    is_sum = name in ("dweight", "dbias") and axis is None
    parts = large[None] if axis is None else large.unflatten(axis, (repeats, -1)).movedim(axis, 0)
    expected = small.float() * (repeats if is_sum else 1)
    slack = 0 if small.dtype in (torch.int32, torch.bool) else 1 if small.dtype == torch.int8 else 1e-2
    if small.is_floating_point():
        slack *= expected[expected.isfinite()].abs().max().item()
    for chunk in parts.split(max(2**27 // small.numel(), 1)):
        assert torch.isclose(chunk.float(), expected, 0, slack).all(), name


@pytest.mark.whole_gpu
@both_gpu_paths
@each_device
@pytest.mark.parametrize(("node", "repeated"), CASES)
def test_past_2_to_the_31_elements(node, repeated, device):
    if device == "cpu" and "ELEMENTS" not in os.environ:
        pytest.skip("a CPU takes a minute and tens of GB: set ELEMENTS")
    if node.op == "AllReduce":
        register_lone_group(device)
    if "NormGrad" in node.op:  # whose sums over the rows are past fp16
        node = node.with_inputs(weight=node.inputs["weight"].astype(np.float32))
    expected = run_raw(node, "cpu") if node.op != "AllReduce" else {"y": node.inputs["x"]}
    sizes = [node.inputs[name].size for name in repeated]
    repeats = (
        ELEMENTS // max(sizes if "table" in repeated else [*sizes, *(y.size for y in expected.values())]) + 1
    )

    on_host = [known.name for known in node.signature.inputs if known.on_host]
    tensors = {
        name: torch.tensor(x, device="cpu" if name in on_host else device) for name, x in node.inputs.items()
    }
    tensors |= {
        name: tensors[name].expand(repeats, *tensors[name].shape).flatten(0, 1).contiguous()
        for name in repeated
    }
    results = run(node, tensors, device)
    assert max(x.numel() for x in (*tensors.values(), *results.values())) > ELEMENTS
    for name, small in expected.items():
        assert_repeats(results[name], torch.tensor(small, device=device), repeats, name)
