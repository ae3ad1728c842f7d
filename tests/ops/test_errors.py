"""Wrong calls give one error that names the op, the argument, what was given and what was expected."""

import re

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import ortops
from ortops.export import functional, to_onnx
from tests.support.harness import PROVIDERS, each_device, node_model
from tests.support.op_exports import OpModule

F32, F16 = torch.float32, torch.float16


def ones(*shape, dtype=F32):
    return torch.ones(shape, dtype=dtype)


X, W = ones(2, 8), ones(8)

# function, tensors, options, error, message
WRONG_CALLS = [
    ("rms_norm", {"x": X, "weight": ones(7)}, {}, ValueError, "RMSNorm: weight has shape [7], expected [8]"),
    ("rms_norm", {"x": ones(), "weight": W}, {}, ValueError, "x has shape [], expected a rank of at least 1"),
    (
        "rms_norm",
        {"x": X.double(), "weight": W},
        {},
        TypeError,
        "x has dtype float64, expected float32 or float16",
    ),
    (
        "rms_norm",
        {"x": X, "weight": W.half()},
        {},
        TypeError,
        "weight has dtype float16, expected float32 (as x)",
    ),
    ("rms_norm", {"x": X, "weight": W}, {"eps": -1}, ValueError, "eps is -1, expected a finite number"),
    ("rms_norm", {"x": X, "weight": W, "residual": ones(1, 8)}, {}, ValueError, "residual has shape [1, 8]"),
    (
        "layer_norm",
        {"x": X, "weight": W, "bias": ones(2, 8)},
        {},
        ValueError,
        "LayerNorm: bias has shape [2, 8]",
    ),
    (
        "rms_norm_quant",
        {"x": X, "weight": W, "scale": ones(2)},
        {},
        ValueError,
        "scale has shape [2], expected one",
    ),
    (
        "rms_norm_quant",
        {"x": X, "weight": W, "scale": ones(1).half()},
        {},
        TypeError,
        "scale has dtype float16",
    ),
    (
        "rms_norm_quant",
        {"x": X, "weight": W},
        {"scale": 2, "sum_per_token": True},
        ValueError,
        "sum_per_token needs dynamic scaling",
    ),
    (
        "rms_norm_quant",
        {"x": X, "weight": W},
        {"clamp": (1, -1)},
        ValueError,
        "clamp is (1, -1), expected a lower",
    ),
    ("rms_norm_quant", {"x": X, "weight": W}, {"clamp": 3}, ValueError, "clamp is 3, expected a lower"),
    (
        "rms_norm_quant",
        {"x": X, "weight": W},
        {"dtype": torch.uint8},
        TypeError,
        "dtype is torch.uint8, expected",
    ),
    (
        "matmul",
        {"a": X, "b": ones(7, 3)},
        {},
        ValueError,
        "MatMul: b has shape [7, 3] with inner size 7, expected 8",
    ),
    (
        "matmul",
        {"a": ones(2, 3, 4), "b": ones(5, 4, 3)},
        {},
        ValueError,
        "expected batch axes that broadcast",
    ),
    (
        "matmul",
        {"a": W, "b": ones(8, 2)},
        {"trans_a": True},
        ValueError,
        "a has shape [8], expected a rank of at",
    ),
    (
        "matmul",
        {"a": X, "b": ones(8, 2).half()},
        {},
        TypeError,
        "b has dtype float16, expected float32 (as a)",
    ),
    (
        "linear",
        {"x": X, "weight": ones(8, 4)},
        {},
        ValueError,
        "Linear: weight has shape [8, 4], expected [N, 8]",
    ),
    ("linear", {"x": X, "weight": ones(4, 8), "bias": W}, {}, ValueError, "bias has shape [8], expected [4]"),
    (
        "linear",
        {"x": X, "weight": ones(3, 8)},
        {"activation": "swiglu"},
        ValueError,
        "an even number of rows",
    ),
    (
        "linear",
        {"x": X, "weight": ones(4, 8)},
        {"activation": "tanh"},
        ValueError,
        "is 'tanh', expected one of",
    ),
]

Q, I32 = ones(2, 3, 4, 8), torch.int32
QKV = {"q": Q, "k": Q, "v": Q}
PACKED = {"q": Q[0], "k": Q[0], "v": Q[0], "cu_seqlens_q": torch.tensor([0, 3])}
TREE = {
    "logits": X,
    "paths": ones(1, 4, 2, dtype=I32),
    "draft_ids": ones(1, 3, dtype=I32),
    "draft_lens": ones(1, dtype=I32),
}
WRONG_CALLS += [
    (op, tensors, options, TypeError if "dtype" in message else ValueError, message)
    for op, tensors, options, message in [
        ("softmax", {"x": X, "mask": W}, {}, "Softmax: mask has dtype float32, expected bool"),
        (
            "softmax",
            {"x": W, "mask": X > 0},
            {},
            "mask has shape [2, 8], expected one that broadcasts to [8]",
        ),
        ("softmax", {"x": W}, {"causal": True}, "x has shape [8], expected a rank of at least 2"),
        ("softmax", {"x": X}, {"row_offset": 1}, "row_offset needs causal"),
        ("softmax", {"x": X}, {"scale": torch.inf}, "Softmax: scale is inf"),
        ("alibi_bias", {"slopes": X}, {"key_length": 3}, "slopes has shape [2, 8], expected [heads]"),
        ("alibi_bias", {"slopes": W}, {"key_length": -1}, "AlibiBias: key_length is -1"),
        (
            "attention",
            QKV | {"q": Q[0]},
            {},
            "q has shape [3, 4, 8], expected [batch, sequence, heads, head size]",
        ),
        ("attention", QKV | {"v": Q.half()}, {}, "Attention: v has dtype float16, expected float32 (as q)"),
        ("attention", QKV | {"v": Q[:, :2]}, {}, "v has shape [2, 2, 4, 8], expected [2, 3, 4, 8]"),
        ("attention", QKV | {"q": Q[:1]}, {}, "k has shape [2, 3, 4, 8], expected q's batch, 1"),
        ("attention", QKV | {"q": ones(2, 3, 6, 8)}, {}, "k has 4 heads, expected a divisor of q's 6"),
        ("attention", QKV | {"q": ones(2, 3, 4, 16)}, {}, "expected q's head size, 16"),
        (
            "self_attention",
            {"qkv": ones(1, 2, 3, 4, 12)},
            {},
            "the head size is 12, expected a multiple of 8 up to 256",
        ),
        ("self_attention", {"qkv": ones(1, 2, 3, 4, 264)}, {}, "the head size is 264"),
        (
            "self_attention",
            {"qkv": ones(1, 2, 2, 4, 8)},
            {},
            "expected 3 (q, k and v) on the axis before the heads",
        ),
        (
            "self_attention",
            {"qkv": ones(1, 2, 50)},
            {"num_heads": 2},
            "expected a last axis that its 6 heads divide",
        ),
        (
            "cross_attention",
            {"q": ones(1, 2, 16), "kv": ones(1, 2, 16)},
            {"num_heads": 2},
            "expected [1, 2, 32]",
        ),
        (
            "attention",
            QKV | {"mask": ones(2, 3) > 0},
            {},
            "mask has shape [2, 3], expected one that broadcasts to [2, 4, 3, 3]",
        ),
        ("attention", QKV | {"mask": ones(3, dtype=I32)}, {}, "mask has dtype int32, expected bool"),
        ("attention", QKV | {"bias": ones(2, 3, 3)}, {}, "bias has shape [2, 3, 3]"),
        (
            "attention",
            QKV | {"key_lengths": ones(3, dtype=I32)},
            {},
            "key_lengths has shape [3], expected [2]",
        ),
        ("attention", QKV | {"alibi_slopes": W}, {}, "alibi_slopes has shape [8], expected [4]"),
        ("attention", QKV, {"window": 0, "causal": True}, "window is 0, expected a positive number"),
        ("attention", QKV, {"window": -1, "causal": True}, "window is -1, expected a positive number"),
        ("attention", QKV, {"softcap": -1}, "softcap is -1, expected a positive number"),
        (
            "attention",
            QKV,
            {"softcap": 5, "bias_before_scale": True},
            "softcap and bias_before_scale exclude each other",
        ),
        ("attention", QKV, {"scale": torch.nan}, "Attention: scale is nan"),
        ("attention", QKV, {"dropout": 0.1}, "seed is missing, and dropout needs it"),
        (
            "attention",
            QKV | {"seed": torch.tensor(1)},
            {"dropout": 1},
            "dropout is 1, expected at least 0 and below 1",
        ),
        ("attention", QKV, {"index_offset": (0, -1)}, "head_offset is -1"),
        ("attention", QKV, {"num_kv_heads": 2}, "num_kv_heads needs num_heads"),
        ("attention", PACKED | QKV, {}, "expected [tokens, heads, head size]"),
        (
            "attention",
            PACKED | {"q": Q[0, :2]},
            {},
            "cu_seqlens_k is missing, and k has 3 tokens where q has 2",
        ),
        (
            "eagle_draft",
            TREE | {"logits": W},
            {"layer": 0},
            "logits has shape [8], expected [rows, vocabulary]",
        ),
        (
            "eagle_draft",
            TREE | {"paths": ones(1, 4, 2).long()},
            {"layer": 0},
            "paths has dtype int64, expected int32",
        ),
        (
            "eagle_draft",
            TREE | {"paths": ones(1, 5, 2).int()},
            {"layer": 0},
            "draft_ids has shape [1, 3], expected [1, 4]",
        ),
        ("eagle_draft", TREE, {"layer": 2}, "EagleDraft: layer is 2, expected a column of paths [1, 4, 2]"),
        ("eagle_draft", TREE, {"layer": 0, "top_k_sampling": False}, "rand_sample is missing"),
    ]
]
each_wrong_call = pytest.mark.parametrize(
    ("op", "tensors", "options", "error", "message"), WRONG_CALLS, ids=[call[-1] for call in WRONG_CALLS]
)


@each_device
@each_wrong_call
def test_eager(device, op, tensors, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        getattr(functional, op)(**{name: tensor.to(device) for name, tensor in tensors.items()}, **options)


@each_wrong_call
def test_export(tmp_path, op, tensors, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        to_onnx(OpModule(op, tensors, options), tuple(tensors.values()), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def rms_norm_session(device, weight=F32, **attributes):
    model = node_model("RMSNorm", {"x": F32, "weight": weight}, {"y": F32}, **attributes)
    return ortops.InferenceSession(model.SerializeToString(), [PROVIDERS[device]])


@each_device
def test_session_reports_a_wrong_shape_and_runs_on(device):
    session = rms_norm_session(device, eps=0.0)
    with pytest.raises(InvalidArgument, match=re.escape("RMSNorm: weight has shape [7], expected [8]")):
        session.run(None, {"x": X.numpy(), "weight": ones(7).numpy()})
    torch.testing.assert_close(session.run(None, {"x": 3 * X, "weight": W})[0], X)


@each_device
def test_session_reports_a_wrong_dtype(device):
    with pytest.raises(InvalidArgument, match=re.escape("weight has dtype int64, expected float32 (as x)")):
        rms_norm_session(device, torch.int64, eps=0.0).run(None, {"x": X.numpy(), "weight": W.long().numpy()})


@each_device
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "eps is missing, expected a FLOAT"),
        ({"eps": 1}, "eps is the INT 1, expected a FLOAT"),
        ({"eps": 0.1, "zero_centered": 2}, "zero_centered is the INT 2, expected an INT, 0 or 1"),
        ({"eps": 0.1, "zero_centered": "yes"}, "zero_centered is the STRING 'yes'"),
        ({"eps": 0.1, "zero_centered": [1]}, "zero_centered is a list"),
    ],
)
def test_session_refuses_a_wrong_attribute(device, attributes, message):
    with pytest.raises(ValueError, match=re.escape(f"RMSNorm: the attribute {message}")):
        rms_norm_session(device, **attributes)


@pytest.mark.gpu
def test_tensors_on_two_devices():
    with pytest.raises(ValueError, match="weight is on cpu, expected cuda:0"):
        functional.rms_norm(X.cuda(), W)


@each_device
def test_a_misspelt_attribute_is_refused(device):
    message = "RMSNorm: the node .* has the attribute zero_centred, expected one of eps, zero_centered"
    with pytest.raises(ValueError, match=message):
        rms_norm_session(device, eps=1e-5, zero_centred=1)
    model = node_model("RMSNorm", {"x": F32, "weight": F32}, {"y": F32}, eps=1e-5, zero_centred=1)
    with pytest.raises(ValueError, match=message):
        ortops.attach_bodies(model)
