"""Each limit in docs/ops, with a node of any size. A tensor is its ONNX type and its shape."""

from onnx import TensorProto

HALF, FLOAT, INT8 = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.INT8
INT32, BOOL = TensorProto.INT32, TensorProto.BOOL


def tree(batch=1, nodes=4, depth=3):
    return {"paths": (INT32, batch, nodes, depth), "draft_ids": (INT32, batch, nodes - 1)}


def flatten(batch=1, **sizes):
    return "EagleFlatten", tree(batch, **sizes) | {"roots": (INT32, batch), "lengths": (INT32, batch)}


def draft(nodes=4, vocabulary=9):
    return "EagleDraft", tree(1, nodes) | {
        "logits": (HALF, 1, vocabulary),
        "draft_lens": (INT32, 1),
        "layer": 0,
    }


def cached(size=8, columns=1):
    caches = dict.fromkeys(["key_cache", "value_cache"], (HALF, 1, 999, 1, size))
    given = {"qkv": (HALF, 1, 1, 3 * size), "positions": (INT32, 1, 1), "ancestors": (BOOL, 1, 1, columns)}
    return "CachedAttention", caches | given | {"num_heads": 1}


def expand(width):
    return "EagleExpand", tree() | {
        "logits": (HALF, 1, 99),
        "scores": (FLOAT, 1, 3),
        "layer": 0,
        "width": width,
    }


def rotated(tokens=1, size=8):
    return "QKNormRoPE", {"x": (HALF, 1, tokens, size), "head_size": size, "num_heads": 1}


def in_int8(columns):
    given = {"x": (INT8, 1, columns), "weight": (INT8, 1, columns), "weight_scale": (FLOAT, 1)}
    return "QuantLinear", given | {"target_type": (HALF,), "scale": (FLOAT,)}


def in_4_bits(rows=1, columns=8):
    weight = {"weight": (INT32, rows, 4 * -(-columns // 32)), "weight_scale": (HALF, -(-columns // 32), rows)}
    return "WeightOnlyLinear", weight | {"x": (HALF, 1, columns), "group_size": 32}


def routed(tokens=1, experts=32, top_k=1, inner=1):
    weights = {"up_weight": (HALF, experts, 2 * inner, 1), "down_weight": (HALF, experts, 1, inner)}
    return "MoE", weights | {"x": (HALF, tokens, 1), "router_logits": (HALF, tokens, experts), "top_k": top_k}


# Each limit, the step to the next size, and the node of a size.
LIMITS = {
    "head size": (256, 8, lambda n: ("Attention", {"q": (HALF, 1, 4, 3, 2, n)})),
    "cached head size": (256, 8, lambda n: cached(size=n)),
    "rotated head size": (256, 8, lambda n: rotated(size=n)),
    "rotated heads": (2**31 - 1, 1, rotated),
    "attention's batch": (2**28, 1, lambda n: ("Attention", {"q": (HALF, n, 1, 3, 1, 8)})),
    "ancestors": (256, 1, lambda n: cached(columns=n)),
    "vocabulary": (2**22, 1, lambda n: ("SampleTokens", {"logits": (HALF, 1, n)})),
    "draft vocabulary": (2**30, 1, lambda n: draft(vocabulary=n)),
    "draft tree": (4096, 1, lambda n: draft(nodes=n)),
    "round's tree": (256, 1, lambda n: flatten(nodes=n)),
    "round's depth": (256, 1, lambda n: flatten(depth=n)),
    "round's batch": (65536, 1, flatten),
    "width": (32, 1, expand),
    "packed tokens": (2**28, 1, lambda n: ("PackTokens", {"mask": (BOOL, n, 1)})),
    "norm's columns": (2**30, 1, lambda n: ("RMSNorm", {"x": (HALF, 1, n), "weight": (HALF, n), "eps": 0.1})),
    "experts": (1024, 1, lambda n: routed(experts=n)),
    "chosen experts": (32, 1, lambda n: routed(experts=99, top_k=n)),
    "routed tokens": (2**28, 1, routed),
    "experts' rows": (2**28, 2, lambda n: routed(experts=1, inner=n // 2)),
    "4-bit columns": (2**24, 1, lambda n: in_4_bits(columns=n)),
    "4-bit rows": (2**28, 1, in_4_bits),
    "int8 columns": (131071, 1, in_int8),
}
