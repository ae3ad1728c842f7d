"""`ortops.optimize` on hand-written graphs: each form that it takes, and those that it must leave."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortops
from ortops.verify.difference import relative_error
from tests.support.harness import open_stock

RNG = np.random.default_rng(0)
WEIGHTS = {
    "w": (16, 16),
    "w2": (16, 16),
    "w3": (16, 16),
    "wide": (16, 48),
    "b": (16,),
    "g": (16,),
    "b48": (48,),
}
WEIGHTS |= {"table": (50, 16), "places": (64, 16), "b32": (32,), "wkv": (16, 8), "g2": (2, 8)}
NUMBERS = """float eps = {1e-5}, float two = {2}, float one = {1}, float half = {0.5}, float zero = {0},
    float low = {-1e9}, float minus_half = {-0.5}, float six = {6}, int64[1] last = {-1},
    int64[1] first = {0}, int64[4] apart = {0, 0, 2, 8}, int64[3] joined = {0, 0, 16},
    int64[4] keys = {0, 1, 1, -1}, int64[2] flat = {-1, 16}"""
INPUTS = {
    "x": "float[B,S,16]",
    "z": "float[B,S,16]",
    "memory": "float[B,T,16]",
    "mask": "int32[B,S]",
    "ids": "int32[B,S]",
    "bias": "float[B,2,S,S]",
    "past": "float[B,2,past,8]",
    "mask_with_past": "int64[B,total]",
}


def heads(name, source="x", weight="w", perm="0,2,1,3"):
    matmul = f"{name}0 = MatMul({source}, {weight}) {name}1 = Reshape({name}0, apart) "
    return f"{matmul} {name} = Transpose<perm=[{perm}]>({name}1) "


QKV = heads("q") + heads("k", weight="w2") + heads("v", weight="w3")
SCORES = heads("q") + heads("k", weight="w2", perm="0,2,3,1") + heads("v", weight="w3") + "s = MatMul(q, k) "
JOIN = " o1 = Transpose<perm=[0,2,1,3]>(o) y = Reshape(o1, joined)"
WEIGH = " p = Softmax(t) o = MatMul(p, v)" + JOIN
KEPT = "m = Cast<to=9>(mask) kept = Reshape(m, keys) "
MEAN_SQUARE = "s = Mul(x, x) m = ReduceMean(s, last) e = Add(eps, m) "
ATTENDS = {"Linear": 1, "Attention": 1}

TAKEN = {
    "layer norm": ("y = LayerNormalization(x, g)", {"LayerNorm": 1}),
    "rms norm of a sum": ("y2 = Add(x, z) y = RMSNormalization(y2, g)", {"RMSNorm+residual": 1}),
    "a sum that broadcasts": ("s = Add(x, b) y = RMSNormalization(s, g)", {"RMSNorm": 1}),
    "a weight made of the sum": (
        "s = Add(x, z) r = Reshape(s, flat) m = ReduceMean<keepdims=0>(r, first) y = RMSNormalization(s, m)",
        {"RMSNorm": 1},
    ),
    "simplified norm": ("y = SimplifiedLayerNormalization<axis=-1, epsilon=0.5>(x, g)", {"RMSNorm": 1}),
    "rms by a power": (MEAN_SQUARE + "r = Pow(e, minus_half) y = Mul(r, x)", {"RMSNorm": 1}),
    "rms with a bias": (
        MEAN_SQUARE + "r = Sqrt(e) n = Div(x, r) a = Mul(n, g) y = Add(a, b)",
        {"RMSNorm": 1},
    ),
    "skip norm": (
        'h = MatMul(x, w) y, "", "", y2 = com.microsoft.SkipLayerNormalization(h, z, g, b, b)',
        {"Linear": 1, "LayerNorm+residual": 1},
    ),
    "simplified skip norm": (
        "y = com.microsoft.SkipSimplifiedLayerNormalization(x, z, g)",
        {"RMSNorm+residual": 1},
    ),
    "bias gelu": ("h = MatMul(x, w) y = com.microsoft.BiasGelu(h, b)", {"Linear+gelu": 1}),
    "fast gelu": ("h = MatMul(x, w) y = com.microsoft.FastGelu(h, b)", {"Linear+gelu_tanh": 1}),
    "tanh gelu": ('h = MatMul(x, w) y = Gelu<approximate="tanh">(h)', {"Linear+gelu_tanh": 1}),
    "quick gelu at 1": ("h = MatMul(x, w) y = com.microsoft.QuickGelu<alpha=1.0>(h)", {"Linear+silu": 1}),
    "quick gelu": ("h = MatMul(x, w) y = com.microsoft.QuickGelu(h)", {"Linear+quick_gelu": 1}),
    "quick gelu at 2": ("h = MatMul(x, w) y = com.microsoft.QuickGelu<alpha=2.0>(h)", {"Linear": 1}),
    "relu": ("r = Reshape(x, flat) h = Gemm<transB=1>(r, w, b) y = Relu(h)", {"Linear+relu": 1}),
    "a matmul that is also an output": ("y2 = MatMul(x, w) y = Relu(y2)", {"Linear": 1}),
    "a gate with one bias": (
        "h = MatMul(x, w) a = Add(h, b) s = Sigmoid(a) t = Mul(a, s) u = MatMul(x, w2) y = Mul(u, t)",
        {"Linear+swiglu": 1},
    ),
    "embeddings": (
        'e, n = com.microsoft.EmbedLayerNormalization(ids, "", table, places, "", g, b, mask) '
        "y = com.microsoft.Attention<num_heads=2>(e, wide, b48, n)",
        ATTENDS | {"EmbedLayerNorm": 1},
    ),
    "contrib attention": (
        "y = com.microsoft.Attention<num_heads=2, unidirectional=1, scale=0.3>(x, wide, b48, mask)",
        ATTENDS,
    ),
    "with lengths and a bias": (
        "n = ReduceSum<keepdims=0>(mask, last) "
        'y = com.microsoft.Attention<num_heads=2>(x, wide, b48, n, "", bias)',
        ATTENDS,
    ),
    "multi-head attention": (
        "q = MatMul(x, w) k = MatMul(x, w2) v = MatMul(x, w3) "
        "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b48, mask)",
        ATTENDS,
    ),
    "standard attention": (QKV + "o = Attention<softcap=2.0>(q, k, v)" + JOIN, ATTENDS),
    "GQA, in three axes": (
        "k = MatMul(z, wkv) y = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1>(x, k, k)",
        ATTENDS,
    ),
    "causal from the first key": (
        heads("q")
        + heads("k", "memory")
        + heads("v", "memory", "w2")
        + "y = Attention<is_causal=1>(q, k, v)",
        {"Linear": 2, "Attention": 1},
    ),
    "a filled mask and a bias": (SCORES + KEPT + "a = Add(s, bias) t = Where(kept, a, low)" + WEIGH, ATTENDS),
    "a mask that only discourages": (
        SCORES + KEPT + "a = Where(kept, zero, minus_half) t = Add(a, s)" + WEIGH,
        ATTENDS,
    ),
    "a mask from the ids": (
        SCORES + "f = Cast<to=1>(ids) e = Equal(f, six) h = Reshape(e, keys) t = Where(h, low, s)" + WEIGH,
        ATTENDS,
    ),
    "a KV cache that is joined outside": (
        QKV + "y2 = Concat<axis=2>(past, k) u = Concat<axis=2>(past, v) "
        "kt = Transpose<perm=[0,1,3,2]>(y2) s = MatMul(q, kt) "
        "m = Cast<to=9>(mask_with_past) kept = Reshape(m, keys) "
        "t = Where(kept, s, low) p = Softmax(t) y = MatMul(p, u)",
        {"Linear": 3, "Attention": 1},
    ),
}

LEFT = {
    "two axes": ("r = Reshape(x, apart) y = LayerNormalization<axis=2>(r, g2)", "it normalises several axes"),
    "statistics": ("y, y2 = LayerNormalization(x, g)", "further inputs or results"),
    "alpha": ("r = Reshape(x, flat) y = Gemm<alpha=2.0>(r, w)", "its attribute alpha is 2.0"),
    "head size": ("y = Attention<q_num_heads=4, kv_num_heads=4>(x, z, z)", "multiple of 8"),
    "KV cache": (QKV + 'y, y2, y3 = Attention(q, k, v, "", past, past)', "it has a KV cache"),
    "weights": (SCORES + "y2 = Softmax(s) y = MatMul(y2, v)", "its weights are used"),
    "softmax axis": (SCORES + "p = Softmax<axis=2>(s) y = MatMul(p, v)", "it is not over the keys"),
    "transposed scores": (SCORES + "t = Transpose<perm=[0,1,3,2]>(s)" + WEIGH, "its scores are not a matmul"),
    "scaled bias": (SCORES + "a = Add(s, bias) t = Mul(a, half)" + WEIGH, "go through a Mul"),
    "a padded query that is read": (
        "a = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, wide, b48, mask) y = ReduceMean(a)",
        "a query may see no key",
    ),
    "subgraph": (
        "c = Less(one, two) h = MatMul(x, w) "
        "y = If(c) <then_branch = t() => (float[?,?,?] a) { a = Relu(h) }, "
        "else_branch = e() => (float[?,?,?] n) { n = MatMul(h, w2) }>",
        "subgraph",
    ),
}


def write(path, nodes, inputs=INPUTS):
    """With the inputs and weights that the nodes name. The outputs are y, y2 and y3."""
    words = set(nodes.translate(str.maketrans("(),", "   ")).split())
    listed = ", ".join(f"{kind} {name}" for name, kind in inputs.items() if name in words)
    header = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({listed}) => () <{NUMBERS}> {{ {nodes} }}")
    for name in sorted(words & WEIGHTS.keys()):
        weight = RNG.standard_normal(WEIGHTS[name], np.float32) / np.float32(3)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    for name in sorted(words & {"y", "y2", "y3"}):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    onnx.save(model, path)
    return path


def assert_like_source(source, written):
    """At sizes and values that the optimiser has not seen."""
    floats = {
        "x": (3, 30, 16),
        "z": (3, 30, 16),
        "memory": (3, 9, 16),
        "bias": (3, 2, 30, 30),
        "past": (3, 2, 4, 8),
    }
    feed = {name: RNG.standard_normal(shape, np.float32) for name, shape in floats.items()}
    feed |= {
        "mask": np.int32(np.arange(30) < [[30], [4], [21]]),
        "ids": np.int32(RNG.integers(0, 9, (3, 30))),
    }
    feed["mask_with_past"] = np.int64(np.arange(34) >= [[0], [4], [21]])
    sessions = open_stock(source, "cpu"), ortops.InferenceSession(written)
    feed = {entry.name: feed[entry.name] for entry in sessions[0].get_inputs()}
    for expected, found in zip(*(session.run(None, feed) for session in sessions), strict=True):
        assert relative_error(found, expected) < 1e-5


def optimized(tmp_path, nodes):
    report = ortops.optimize(write(tmp_path / "in.onnx", nodes), tmp_path / "out.onnx", verbose=False)
    assert_like_source(tmp_path / "in.onnx", report.path)
    return report


@pytest.mark.parametrize("name", TAKEN)
def test_taken(tmp_path, name):
    nodes, fused = TAKEN[name]
    report = optimized(tmp_path, nodes)
    assert report.fused == fused and not report.left


@pytest.mark.parametrize("name", LEFT)
def test_left_with_its_reason(tmp_path, name):
    nodes, reason = LEFT[name]
    report = optimized(tmp_path, nodes)
    assert len(report.left) == 1 and reason in report.left[0].reason and reason in str(report)


def test_a_weight_that_a_run_may_replace_stays_an_input(tmp_path):
    source = write(tmp_path / "in.onnx", "y = MatMul(x, w)", INPUTS | {"w": "float[16,16]"})
    report = ortops.optimize(source, tmp_path / "out.onnx", verbose=False)
    assert "a run may replace" in report.left[0].reason
    x = np.ones((1, 1, 16), np.float32)
    assert (
        ortops.InferenceSession(report.path).run(None, {"x": x, "w": np.eye(16, dtype=np.float32)})[0] == x
    ).all()


def test_a_model_that_needs_examples(tmp_path):
    source = write(
        tmp_path / "in.onnx",
        SCORES + "t2 = Div(s, two) p = Softmax(t2) y = MatMul(p, v)",
        {"x": "float[B,S,C]"},
    )
    with pytest.raises(ValueError, match="does not run on made-up inputs, so give examples"):
        ortops.optimize(source, tmp_path / "out.onnx", verbose=False)
    with pytest.raises(ValueError, match="axis 0 of x is dynamic: give an example in which it is 2 or more"):
        ortops.optimize(source, tmp_path / "out.onnx", {"x": np.ones((1, 3, 16))}, verbose=False)
    report = ortops.optimize(
        source, tmp_path / "out.onnx", {"x": RNG.standard_normal((2, 2, 16))}, verbose=False
    )
    assert report.fused == ATTENDS and report.checked_examples == 1
    assert_like_source(source, report.path)


def test_a_weight_past_fp16_is_refused(tmp_path):
    model = onnx.load(write(tmp_path / "in.onnx", "y = MatMul(x, w)"))
    model.graph.initializer[-1].raw_data = np.full((16, 16), 1e6, np.float32).tobytes()
    onnx.save(model, tmp_path / "in.onnx")
    with pytest.raises(ValueError, match="which fp16 cannot hold: use bf16"):
        ortops.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", dtype="fp16", verbose=False)
