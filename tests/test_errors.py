"""Wrong calls give one error that names the op, the argument, what came and what was expected."""

import re

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import ortops
from ortops.export import functional, to_onnx
from tests.harness import PROVIDERS, Call, each_device, node_model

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
        "static scale",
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
        to_onnx(Call(op, tensors, options), tuple(tensors.values()), tmp_path / "model.onnx")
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
        ({"epsilon": 1e-5}, "eps is missing, expected a FLOAT"),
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
