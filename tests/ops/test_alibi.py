import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

import ortops
from ortops.export import functional, reference, to_onnx
from tests.support import cases, memo
from tests.support.harness import each_backend, each_device, open_session, run_stock

REQUIRED = [(1, 32), (16, 64), (24, 500), (32, 60), (64, 1024), (80, 20), (112, 389)]  # heads, keys


class BiasedScores(torch.nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads = heads

    def forward(self, mask):
        slopes = functional.alibi_slopes(self.heads, device=mask.device)
        return functional.alibi_bias(slopes, mask.shape[1]) * mask[:, None, None]


class EachRequired(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(BiasedScores(heads) for heads, _ in REQUIRED)

    def forward(self, mask):
        return [layer(mask) for layer in self.layers]


@memo.seeded
def export_of_required(folder):
    path = folder / "alibi.onnx"
    to_onnx(EachRequired(), torch.ones(2, 5), path, ({0: "batch", 1: "keys"},), verbose=False)
    return path


@each_backend
@pytest.mark.parametrize(("heads", "keys"), REQUIRED)
def test_required_cases(tmp_path_factory, backend, heads, keys):
    form, _, device = backend.rpartition("-")
    mask = cases.padding_mask([keys, keys // 2, 1], keys).flatten(1).float()
    if form == "eager":
        bias = BiasedScores(heads)(mask.to(device)).cpu()
    else:
        path, inputs = export_of_required(tmp_path_factory.getbasetemp()), {"mask": mask}
        biases = run_stock(path, inputs, device) if form else open_session(path, device).run(None, inputs)
        bias = biases[REQUIRED.index((heads, keys))]
    theirs = build_alibi_tensor(mask, heads, torch.float32).view(3, heads, 1, keys)
    torch.testing.assert_close(
        bias, theirs * mask[:, None, None], rtol=1e-5, atol=0
    )  # theirs are fp32 powers


def test_slopes():
    assert functional.alibi_slopes(4).tolist() == [2**-2, 2**-4, 2**-6, 2**-8]
    assert functional.alibi_slopes(6, scale=4).tolist() == [1, 2**-2, 2**-4, 2**-6, 2, 2**-1]
    assert functional.alibi_slopes(2, bias_max=16).tolist() == [2**-8, 2**-16]
    shards = [functional.alibi_slopes(24, tp_size=3, tp_rank=rank) for rank in range(3)]
    assert torch.equal(torch.cat(shards), functional.alibi_slopes(24))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 0}, "num_heads is 0"),
        ({"num_heads": 6, "tp_size": 4}, "tp_size is 4, expected a divisor of num_heads, 6"),
        ({"num_heads": 6, "tp_size": 2, "tp_rank": 2}, "tp_rank is 2, expected 0 to 1"),
    ],
)
def test_wrong_slopes(options, message):
    with pytest.raises(ValueError, match=message):
        functional.alibi_slopes(**options)


@each_device
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_key_length_follows_the_input(tmp_path, device, exporter):
    axes, path = {0: "batch", 1: "keys"}, tmp_path / "model.onnx"
    options = (
        {"dynamic_shapes": (axes,)}
        if exporter == "dynamo"
        else {"dynamo": False, "dynamic_axes": {"mask": axes}}
    )
    torch.onnx.export(BiasedScores(3).eval(), (torch.ones(2, 5),), path, input_names=["mask"], **options)
    session = open_session(path, device, cuda_graph=device == "cuda")
    for keys in (7, 70001, 1, 7):
        (bias,) = session.run(None, {"mask": torch.ones(1, keys)})
        assert torch.equal(bias, reference.alibi_bias(functional.alibi_slopes(3), keys))


@each_device
def test_the_key_length_may_be_an_input(device):
    class Bias(torch.nn.Module):
        def forward(self, slopes, length):
            return functional.alibi_bias(slopes, length)

    slopes = torch.rand(3)
    program = torch.onnx.export(Bias().eval(), (slopes, torch.tensor(5)), verbose=False)
    session = open_session(ortops.attach_bodies(program.model_proto).SerializeToString(), device)
    for keys in (9, 0):
        (bias,) = session.run(None, {"slopes": slopes, "length": torch.tensor(keys)})
        assert torch.equal(bias, reference.alibi_bias(slopes, keys))
