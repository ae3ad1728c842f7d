"""A CUDA graph gives what a plain run gives, or is refused."""

import numpy as np
import onnx
import pytest
import torch

import ortops
from ortops.formats import inspection
from ortops.runtime.cuda_graph import claim_stream
from ortops.runtime.environment import CPU, CUDA
from tests.support.harness import parsed

SIGNATURE = "(float[3, 4] x) => (float[] y)"
DROPOUT = "p = Constant<value = float {0.5}>() on = Constant<value = bool {%d}>() y = Dropout(x, p, on)"
RANDOM = {
    "RandomNormalLike": "r = RandomNormalLike(x) y = Add(x, r)",
    "RandomUniform": "r = RandomUniform<shape = [3, 4]>() y = Add(x, r)",
    "Dropout": DROPOUT % 1,
}


@pytest.mark.parametrize("op_type", RANDOM)
def test_random_ops_are_refused_for_a_graph_alone(op_type):
    model = parsed(SIGNATURE, RANDOM[op_type])
    with pytest.raises(ValueError, match=f"would repeat the random numbers of its {op_type} node"):
        inspection.inspect(model, cuda_graph=True)
    inspection.inspect(model, cuda_graph=False)
    inspection.inspect(parsed(SIGNATURE, DROPOUT % 0), cuda_graph=True)


@pytest.mark.gpu
def test_a_session_with_graphs_refuses_random_ops():
    with pytest.raises(ValueError, match="would repeat the random numbers"):
        ortops.InferenceSession(parsed(SIGNATURE, RANDOM["RandomNormalLike"]), cuda_graph=True)


def bound(session, x, y):
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    return binding


@pytest.mark.gpu
def test_a_binding_is_replayed_until_it_changes():
    session = ortops.InferenceSession(parsed(SIGNATURE, "z = Neg(x) y = Mul(z, x)"), cuda_graph=True)
    x, other, y, second_y = torch.zeros(4, 3, 4, device="cuda")
    binding = bound(session, x, y)

    def assert_runs(binding, x, y):
        for _ in range(4):
            x.normal_()
            torch.cuda.synchronize()
            session.run_with_iobinding(binding)
            assert torch.equal(y, -x * x)
        assert binding.graph

    assert_runs(binding, x, y)
    assert_runs(bound(session, other, second_y), other, second_y)
    binding.bind_input("x", "cuda", 0, np.float32, other.shape, other.data_ptr())
    assert_runs(binding, other, y)


@pytest.mark.gpu
@pytest.mark.parametrize("op_type", ["GatherND", "Tile"])
def test_a_binding_replays_rightly_or_is_refused(op_type):
    table = "int64[2, 2] {1, 0, 2, 3}" if op_type == "GatherND" else "int64[2] {2, 3}"
    model = parsed(SIGNATURE, f"c = Constant<value = {table}>() y = {op_type}(x, c)")
    session, on_cpu = ortops.InferenceSession(model, cuda_graph=True), ortops.InferenceSession(model, [CPU])
    x = torch.zeros(3, 4, device="cuda")
    y = on_cpu.run(None, {"x": x.cpu()})[0].cuda()
    binding = bound(session, x, y)
    for _ in range(6):
        expected = on_cpu.run(None, {"x": x.normal_().cpu()})[0]
        try:
            session.run_with_iobinding(binding)
        except ValueError as error:  # by ONNX Runtime's release
            assert op_type == "GatherND" and "uploads host memory" in str(error)
            return
        assert torch.equal(y.cpu(), expected)


def test_cuda_must_be_the_first_gpu_provider():
    owner, given = onnx.ModelProto(), {"user_compute_stream": 7}
    with pytest.raises(ValueError, match=f"TensorrtExecutionProvider before {CUDA}.*list {CUDA} first"):
        claim_stream(owner, 0, {"TensorrtExecutionProvider": {}, CUDA: given})
    assert claim_stream(owner, 0, {CUDA: given, "TensorrtExecutionProvider": {}, CPU: {}}) == 7
