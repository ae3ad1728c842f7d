"""`ortops.optimize` on matmuls with 4-bit weights, held to ONNX Runtime's own quantiser and kernel."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

import ortops
from ortops.optimizer.probing import as_written
from ortops.runtime.environment import CPU
from ortops.verify.difference import relative_error
from tests.support import plain_exports
from tests.support.harness import attributes_of, each_device, op_types, open_session, open_stock

RNG = np.random.default_rng(0)
HALF = np.float16
optimize = functools.partial(ortops.optimize, verbose=False)
pytestmark = pytest.mark.filterwarnings("ignore")  # TorchScript's


def model_of(signature, nodes, weights):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {nodes} }}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def saved(model, folder, **options):
    onnx.save(model, folder / "in.onnx", **options)
    return folder / "in.onnx"


def quantised(model, **options):
    """Each MatMul with a constant weight."""
    quantizers = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = quantizers.MatMulNBitsQuantizer(model, **options)
    quantizer.process()
    return quantizer.model.model


def weight(*shape, dtype=HALF):
    return (RNG.standard_normal(shape) / shape[0] ** 0.5).astype(dtype)


def matmul(columns, dtype=HALF):
    kind = "float16" if dtype == HALF else "float"
    weights = {"w": weight(columns, 24, dtype=dtype)}
    return model_of(f"({kind}[B,S,{columns}] x) => ({kind}[B,S,24] y)", "y = MatMul(x, w)", weights)


def nbits(name, x="x", columns=96, block=32, *, zero_points=None, g_idx=None, bias=None, **attributes):
    """A node of 24 rows with random codes, which gives `name`, and its weights."""
    blocks, bits = -(-columns // block), attributes.get("bits", 4)
    parts = {
        "codes": RNG.integers(0, 256, (24, blocks, block * bits // 8), np.uint8),
        "scales": (RNG.uniform(0.5, 1.5, (24, blocks)) / 64).astype(HALF),
        "zero_points": zero_points,
        "g_idx": None if g_idx is None else np.int32(g_idx),
        "bias": bias,
    }
    inputs = ", ".join('""' if part is None else f"{name}_{key}" for key, part in parts.items())
    attributes = {"K": columns, "N": 24, "block_size": block, "bits": 4} | attributes
    listed = ", ".join(f"{key}={value}" for key, value in attributes.items())
    weights = {f"{name}_{key}": part for key, part in parts.items() if part is not None}
    return f"{name} = com.microsoft.MatMulNBits<{listed}>({x}, {inputs}) ", weights


def of_nodes(*layers, rest="", columns=96, weights=()):
    weights = {name: x for _, own in layers for name, x in own.items()} | dict(weights)
    nodes = "".join(node for node, _ in layers) + rest
    return model_of(f"(float16[B,S,{columns}] x) => (float16[B,S,24] y)", nodes, weights)


def assert_like_source(source, written, feed=None, device="cpu", tolerance=2e-3):
    """With the library and without, at sizes and values that the optimiser has not seen."""
    stock = ort.InferenceSession(source, as_written(), [CPU])
    if feed is None:
        (x,) = stock.get_inputs()
        feed = {"x": RNG.standard_normal((3, 10, x.shape[2])).astype(HALF if "16" in x.type else np.float32)}
    expected = stock.run(None, feed)
    for session in (open_session(written, device), open_stock(written, device)):
        for found, wanted in zip(session.run(None, feed), expected, strict=True):
            assert relative_error(found, wanted) < tolerance


def inputs_of_ours(path):
    (node,) = (node for node in onnx.load(path).graph.node if node.op_type == "WeightOnlyLinear")
    names = ("bias", "zero_point", "order")
    return {name for name, given in zip(names, node.input[3:], strict=False) if given}


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(("columns", "block_size"), [(96, 32), (200, 64), (384, 128), (600, 256)])
def test_each_weight_of_the_quantiser_keeps_its_value(tmp_path, columns, block_size, is_symmetric):
    """Odd numbers of blocks pad the zero points, and a short last block the codes."""
    source = saved(quantised(matmul(columns), block_size=block_size, is_symmetric=is_symmetric), tmp_path)
    report = optimize(source, tmp_path / "out.onnx")
    assert report.fused == {"WeightOnlyLinear": 1} and not report.standard and not report.left
    assert attributes_of(report.path, "WeightOnlyLinear", "group_size") == [[min(block_size, 128)]]
    assert inputs_of_ours(report.path) == (set() if is_symmetric else {"zero_point"})
    feed = {"x": np.eye(columns, dtype=HALF)[None]}
    found, expected = (
        x.run(None, feed)[0] for x in (open_session(report.path, "cpu"), open_stock(source, "cpu"))
    )
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_dequantize_linear_and_matmul(tmp_path, is_symmetric):
    formats = pytest.importorskip("onnxruntime.quantization").QuantFormat
    model = quantised(matmul(200), block_size=64, is_symmetric=is_symmetric, quant_format=formats.QDQ)
    assert [node.op_type for node in model.graph.node] == ["DequantizeLinear", "MatMul"]
    report = optimize(saved(model, tmp_path), tmp_path / "out.onnx")
    assert report.fused == {"WeightOnlyLinear": 1} and not report.standard
    assert_like_source(tmp_path / "in.onnx", report.path)


def dequantized(code_type, axis=0, zero_points=""):
    codes = helper.make_tensor("codes", code_type, [64, 64], RNG.integers(0, 8, 64 * 64).tolist())
    zeros = helper.make_tensor("zeros", code_type, [2, 64], RNG.integers(0, 8, 128).tolist())
    nodes = f"w = DequantizeLinear<axis={axis}, block_size=32>(codes, scales{zero_points}) y = MatMul(x, w)"
    scales = weight(64, 2) if axis else weight(64, 2).T
    model = model_of("(float16[B,S,64] x) => (float16[B,S,64] y)", nodes, {"scales": scales})
    model.graph.initializer.extend([codes, zeros] if zero_points else [codes])
    return model


def packed_zero_points():
    return RNG.integers(0, 256, (24, 2), np.uint8)


def flat(layer):
    """As older quantisers wrote it."""
    node, weights = layer
    return node, {name: x if "codes" in name else x.ravel() for name, x in weights.items()}


IN_ORDER = np.arange(96) // 32
SHUFFLED = RNG.permutation(IN_ORDER)
WHOLE = RNG.integers(0, 17, (24, 3)).astype(HALF)
GATE = "s = Sigmoid(gate) t = Mul(gate, s) y = Mul(t, up)"
BIAS = {"b": weight(24)}
# The model, the activation that its one node gets, and that node's optional inputs.
TAKEN = {
    "bias": (of_nodes(nbits("y", bias=weight(24))), "", "bias"),
    "bias after it": (of_nodes(nbits("h"), rest="y = Add(b, h)", weights=BIAS), "", "bias"),
    "bias gelu": (
        of_nodes(nbits("h"), rest="y = com.microsoft.BiasGelu(h, b)", weights=BIAS),
        "+gelu",
        "bias",
    ),
    "flat tensors": (of_nodes(flat(nbits("y", zero_points=packed_zero_points()))), "", "zero_point"),
    "zero points in floats": (of_nodes(nbits("y", zero_points=WHOLE)), "", "zero_point"),
    "g_idx in order": (of_nodes(nbits("y", g_idx=IN_ORDER)), "", ""),
    "act-order": (of_nodes(nbits("y", g_idx=SHUFFLED, zero_points=WHOLE)), "", "order zero_point"),
    "a gate with one bias and one set of zero points": (
        of_nodes(nbits("gate", bias=weight(24)), nbits("up", zero_points=packed_zero_points()), rest=GATE),
        "+swiglu",
        "bias zero_point",
    ),
    "a gate in act-order": (
        of_nodes(nbits("gate", g_idx=SHUFFLED), nbits("up", g_idx=SHUFFLED), rest=GATE),
        "+swiglu",
        "order",
    ),
    "unsigned codes": (dequantized(TensorProto.UINT4), "", "zero_point"),
    "signed codes": (dequantized(TensorProto.INT4), "", ""),
    "signed zero points": (dequantized(TensorProto.INT4, zero_points=", zeros"), "", "zero_point"),
}


@pytest.mark.parametrize("name", TAKEN)
def test_taken(tmp_path, name):
    model, activation, inputs = TAKEN[name]
    report = optimize(saved(model, tmp_path), tmp_path / "out.onnx")
    assert report.fused == {f"WeightOnlyLinear{activation}": 1} and not report.standard
    assert inputs_of_ours(report.path) == set(inputs.split())
    assert_like_source(tmp_path / "in.onnx", report.path)


def test_act_order_with_packed_zero_points(tmp_path):
    """ONNX Runtime's CPU kernel would ignore them, so it gets the same numbers in floats."""
    numbers = RNG.integers(0, 16, (24, 4), np.uint8)
    node, weights = nbits("y", g_idx=SHUFFLED, zero_points=numbers[:, ::2] | numbers[:, 1::2] << 4)
    report = optimize(saved(of_nodes((node, weights)), tmp_path), tmp_path / "out.onnx")
    assert inputs_of_ours(report.path) == {"order", "zero_point"}
    in_floats = of_nodes((node, weights | {"y_zero_points": HALF(numbers[:, :3])}))
    assert_like_source(saved(in_floats, tmp_path), report.path)


@pytest.mark.parametrize("up", [{"block": 64}, {"g_idx": SHUFFLED}], ids=["blocks", "order"])
def test_layers_that_differ_in_their_groups_are_not_joined(tmp_path, up):
    source = saved(of_nodes(nbits("gate"), nbits("up", **up), rest=GATE), tmp_path)
    report = optimize(source, tmp_path / "out.onnx")
    assert report.fused == {"WeightOnlyLinear+silu": 1, "WeightOnlyLinear": 1}
    assert_like_source(source, report.path)


def with_scales_as_input(model):
    model.graph.input.append(helper.make_tensor_value_info("y_scales", TensorProto.FLOAT16, [24, 3]))
    return model


LEFT = {
    "8 bits": (of_nodes(nbits("y", bits=8)), "its weight has 8 bits"),
    "small blocks": (of_nodes(nbits("y", block=16)), "its blocks have 16 columns"),
    "odd K": (of_nodes(nbits("y", columns=90), columns=90), "its K is not a multiple of 8"),
    "fractions": (of_nodes(nbits("y", zero_points=WHOLE + HALF(0.5))), "zero points are not whole numbers"),
    "unequal blocks": (of_nodes(nbits("y", g_idx=SHUFFLED.clip(0, 1))), "unequal numbers of columns"),
    "an input": (with_scales_as_input(of_nodes(nbits("y"))), "a run may replace"),
    "blocks along N": (dequantized(TensorProto.INT4, axis=1), "in blocks along K"),
}


@pytest.mark.parametrize("name", LEFT)
def test_left_with_its_reason(tmp_path, name):
    model, reason = LEFT[name]
    report = optimize(saved(model, tmp_path), tmp_path / "out.onnx")
    assert not report.fused and len(report.left) == 1 and reason in report.left[0].reason


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_fp32_activations_stay_unless_they_are_narrowed(tmp_path, dtype):
    source = saved(quantised(matmul(96, np.float32), block_size=32), tmp_path)
    for options in ({}, {"tf32": True}):
        report = optimize(source, tmp_path / "out.onnx", **options)
        assert op_types(report.path) == ["MatMulNBits"] and "pass --dtype fp16" in report.left[0].reason
    report = optimize(source, tmp_path / "out.onnx", dtype=dtype)
    assert op_types(report.path) == ["Cast", "WeightOnlyLinear", "Cast"] and not report.left
    assert_like_source(source, report.path, tolerance=2e-3 if dtype == "fp16" else 1e-2)


def test_the_check_does_not_count_the_sources_own_rounding(tmp_path):
    """At accuracy level 4 a CPU rounds x to int8, and an outlier then hides the rest of its block."""
    model = matmul(96, np.float32)
    values = numpy_helper.to_array(model.graph.initializer[0]).copy()
    values[0] = 0
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(values, "w"))
    model = quantised(model, block_size=32, is_symmetric=True, accuracy_level=4)
    source = saved(model, tmp_path, save_as_external_data=True, size_threshold=0)
    x = RNG.standard_normal((2, 3, 96), np.float32)
    x[..., 0] = 1000
    report = optimize(source, tmp_path / "out.onnx", {"x": x}, dtype="fp16")
    assert report.errors["y"] < 2e-3
    found, rounded = (
        s.run(None, {"x": x})[0] for s in (open_session(report.path, "cpu"), open_stock(source, "cpu"))
    )
    assert relative_error(found, rounded) > 0.1


@each_device
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_quantised_export_is_fused_as_its_float_form(tmp_path, name, device):
    """With one GEMM for q, k and v, and one for a gate."""
    plain = plain_exports.export(plain_exports.build(name), tmp_path / "plain.onnx", 18, dynamo=False)
    options = {"dtype": "fp16", "pack_tokens": name == "bert"}
    in_floats = optimize(plain, tmp_path / "floats.onnx", **options)
    source = saved(quantised(onnx.load(plain), block_size=32), tmp_path)
    report = optimize(source, tmp_path / "out.onnx", **options)
    expected = {kind.replace("Linear", "WeightOnlyLinear"): count for kind, count in in_floats.fused.items()}
    if name == "bert":  # whose pooler is a Gemm, which the quantiser leaves
        expected |= {"Linear": 1, "WeightOnlyLinear": expected["WeightOnlyLinear"] - 1}
    assert report.fused == expected and not report.left
    feed = {key: x[:2].numpy() for key, x in plain_exports.tokens(3, 40).items()}
    assert_like_source(source, report.path, feed, device, tolerance=2e-2)


def test_attention_is_fused_after_a_quantised_embedding(tmp_path):
    plain = plain_exports.export(plain_exports.build("llama"), tmp_path / "plain.onnx", 18, dynamo=False)
    model = quantised(onnx.load(plain), block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    assert "GatherBlockQuantized" in [node.op_type for node in model.graph.node]
    report = optimize(saved(model, tmp_path), tmp_path / "out.onnx", dtype="fp16")
    assert report.fused["Attention"] and not report.left
    feed = {key: x[:2].numpy() for key, x in plain_exports.tokens(3, 40).items()}
    assert_like_source(tmp_path / "in.onnx", report.path, feed, tolerance=2e-2)


def generative_decoder(layers=2):
    """As onnxruntime-genai's builder writes one: contrib norms, and GroupQueryAttention with RoPE."""
    cache = "float16[batch_size,2,{}_sequence_length,32] {}"
    parts = [f"{part}{layer}" for layer in range(layers) for part in ("key", "value")]
    inputs = [
        "int64[batch_size,sequence_length] input_ids",
        "int64[batch_size,total_sequence_length] attention_mask",
    ]
    inputs += [cache.format("past", f"past_{part}") for part in parts]
    outputs = ["float16[batch_size,sequence_length,99] logits"]
    outputs += [cache.format("total", f"present_{part}") for part in parts]
    angles = np.arange(512)[:, None] * 1e4 ** -np.linspace(0, 1, 16)
    weights = {
        "table": 10 * weight(99, 128),
        "head": weight(128, 99),
        "one": np.int64([1]),
        "axis": np.array(1),
    }
    weights |= {"cos": HALF(np.cos(angles)), "sin": HALF(np.sin(angles)), "gain": 1 + weight(128)}
    norm = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>"
    nodes = """counts = ReduceSum(attention_mask, one) lasts = Sub(counts, one) lengths = Cast<to=6>(lasts)
        shape = Shape(attention_mask) width = Gather(shape, axis) total = Cast<to=6>(width)
        sum0 = Gather(table, input_ids)
        x0 = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(sum0, gain)"""
    for i in range(layers):
        shapes = {
            "qkv": (128, 256),
            "o": (128, 128),
            "gate": (128, 192),
            "up": (128, 192),
            "down": (192, 128),
        }
        weights |= {f"w_{name}{i}": weight(*shape) for name, shape in shapes.items()} | {f"b{i}": weight(256)}
        nodes += f"""
            qkv{i} = MatMul(x{i}, w_qkv{i}) biased{i} = Add(qkv{i}, b{i})
            a{i}, present_key{i}, present_value{i} =
                com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
                    biased{i}, "", "", past_key{i}, past_value{i}, lengths, total, cos, sin)
            o{i} = MatMul(a{i}, w_o{i}) m{i}, "", "", middle{i} = {norm}(sum{i}, o{i}, gain)
            gate{i} = MatMul(m{i}, w_gate{i}) up{i} = MatMul(m{i}, w_up{i})
            s{i} = Sigmoid(gate{i}) silu{i} = Mul(gate{i}, s{i}) h{i} = Mul(silu{i}, up{i})
            down{i} = MatMul(h{i}, w_down{i})
            x{i + 1}, "", "", sum{i + 1} = {norm}(middle{i}, down{i}, gain)"""
    signature = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
    return model_of(signature, f"{nodes} logits = MatMul(x{layers}, head)", weights)


@each_device
def test_a_decoder_with_a_kv_cache(tmp_path, device):
    source = saved(quantised(generative_decoder(), block_size=32, is_symmetric=True), tmp_path)
    report = optimize(source, tmp_path / "out.onnx")
    assert report.fused == {
        "WeightOnlyLinear": 7,
        "WeightOnlyLinear+swiglu": 2,
        "RMSNorm": 1,
        "RMSNorm+residual": 4,
    }
    assert [left.kind for left in report.left] == ["GroupQueryAttention"] * 2
    for batch, tokens, past in ((1, 20, 0), (3, 1, 9)):
        feed = {
            entry.name: RNG.standard_normal((batch, 2, past, 32)).astype(HALF)
            for entry in onnx.load(source).graph.input[2:]
        }
        feed["input_ids"] = RNG.integers(0, 99, (batch, tokens))
        feed["attention_mask"] = np.ones((batch, past + tokens), np.int64)
        assert_like_source(source, report.path, feed, device, tolerance=1e-2)
