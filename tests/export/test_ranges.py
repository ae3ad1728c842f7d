"""A file takes the sizes that its trace holds for, and refuses all others."""

import re

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import ortops
from ortops.export import export_gradients, export_pretrained, to_onnx
from tests.support import architectures, memo
from tests.support.harness import on_gpu, open_session, open_stock
from tests.support.models import ONE_LAYER, TEXT

AXES = {0: "batch", 1: "sequence"}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
each_mode = pytest.mark.parametrize("mode", ["cpu", on_gpu("cuda"), on_gpu("cuda-graph")])


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.places, self.function = nn.Linear(8, 8), nn.Embedding(40, 8), function

    def forward(self, x):
        return self.function(self, self.linear(x))


def doubled_if(test):
    return lambda _, x: x * 2 if test(*x.shape[:2]) else x + 1


def after_a_copy(_, x):
    """torch's own guard, that the batch is not 1, comes first and settles the branch."""
    x = x.transpose(0, 1).contiguous().view(-1, 8).view(x.shape[1], x.shape[0], 8)
    return x * 2 if x.shape[1] == 1 else x


# Traced at [2, 16]: the report's conditions, the sizes that the file takes, and those that it refuses.
CASES = {
    "above": (doubled_if(lambda b, s: s > 64), ["sequence <= 64"], [(1, 1), (0, 3), (3, 64)], [(2, 65)]),
    "below": (doubled_if(lambda b, s: s < 9), ["sequence >= 9"], [(1, 9), (2, 300)], [(2, 8), (2, 0)]),
    "one": (doubled_if(lambda b, s: s == 1), ["sequence != 1"], [(1, 2), (2, 0), (2, 200)], [(2, 1)]),
    "zero": (doubled_if(lambda b, s: not s), ["sequence != 0"], [(0, 1), (1, 1)], [(2, 0)]),
    "settled": (after_a_copy, ["batch != 1"], [(2, 1), (5, 3)], [(1, 3)]),
    "tokens": (doubled_if(lambda b, s: b * s < 100), [r"batch\*sequence < 100"], [(9, 11)], [(10, 10)]),
    "multiple": (doubled_if(lambda b, s: s % 8), [".*sequence, 8. == 0"], [(1, 0), (1, 72)], [(1, 9)]),
    "ratio": (doubled_if(lambda b, s: s / 64 > 1.5), [".* <= 1.5"], [(1, 96)], [(1, 97)]),
    "loop": (
        lambda _, x: sum(x.roll(i, 2) for i in range(x.shape[1] // 5)),
        [r"\(sequence//5\) == 3"],
        [(1, 15), (1, 19)],
        [(1, 1), (1, 14), (1, 20)],
    ),
    "pieces": (
        lambda _, x: torch.cat([piece.softmax(1) for piece in x.split(6, 1)], 1),
        ["sequence >= 12", ".* == 3"],
        [(1, 13), (1, 18)],
        [(1, 1), (1, 12), (1, 19)],
    ),
    "positions": (
        lambda m, x: x + m.places(torch.arange(x.shape[1]) + 2),
        [r"sequence <= 38 \(the positions in places.weight\)"],
        [(1, 1), (2, 38)],
        [(2, 39)],
    ),
    "cut": (lambda m, x: m.linear(x[:, :64]) + m.linear(x[:, ::32]).sum(), [], [(1, 1), (2, 300)], []),
    "segments": (lambda m, x: x + m.places((x[..., 0] > 9).cumsum(1)), [], [(2, 300)], []),
    "no branch": (lambda _, x: x.transpose(0, 1).contiguous().view(-1, 8), [], [(1, 1), (0, 4), (3, 99)], []),
}


def assert_refused(path, mode, feed, reason):
    device = mode.removesuffix("-graph")
    with pytest.raises(ValueError, match=f"outside the file's range, which is {reason}"):
        open_session(path, device, cuda_graph=mode.endswith("graph")).run(None, feed)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match=f"the file needs {reason}"):
        open_stock(path, device).run(None, feed)


@pytest.fixture(scope="module")
def exported_case(tmp_path_factory):
    """Gives the module, its report, and inputs within its range."""

    @memo.seeded
    def export(name):
        function, _, inside, _ = CASES[name]
        module, path = Layer(function), tmp_path_factory.mktemp("case") / "model.onnx"
        report = to_onnx(module, torch.randn(2, 16, 8), path, (AXES,), verbose=False)
        return module, report, [torch.randn(*sizes, 8) for sizes in inside]

    return export


@each_mode
@pytest.mark.parametrize("name", CASES)
def test_a_file_takes_its_range_alone(exported_case, name, mode):
    _, conditions, _, outside = CASES[name]
    mode = mode.removesuffix("-graph") if name == "pieces" else mode  # ORT splits on the CPU
    (module, report, inside), device = exported_case(name), mode.removesuffix("-graph")
    assert len(report.ranges) == len(conditions) and all(map(re.match, conditions, report.ranges))
    assert all(f"range     {condition}" in str(report) for condition in report.ranges)
    sessions = (
        open_session(report.path, device, cuda_graph=mode.endswith("graph")),
        open_stock(report.path, device),
    )
    for x in inside:
        for session in sessions:
            (y,) = session.run(None, {"x": x.numpy()})
            np.testing.assert_allclose(y, module(x).detach(), atol=1e-5)
    for sizes in outside:
        assert_refused(report.path, mode, {"x": np.ones((*sizes, 8), np.float32)}, conditions[0])


class Pair(nn.Module):
    def forward(self, x, y):
        return nn.functional.linear(x, torch.eye(8)) * (2 if x.shape[0] == y.shape[0] else 3)


def test_a_branch_on_two_inputs_of_which_one_is_never_read(tmp_path):
    x, path = torch.ones(3, 8), tmp_path / "model.onnx"
    assert not to_onnx(Pair(), (x, x), path, ({0: "rows"}, {0: "rows"}), verbose=False).ranges
    report = to_onnx(Pair(), (x, x), path, ({0: "rows"}, {0: "others"}), check=False, verbose=False)
    assert re.fullmatch(r"\w+ == \w+ \(a branch at test_ranges.py:\d+\)", *report.ranges)
    assert (open_session(path, "cpu").run(None, {"x": x[:1], "y": x[:1]})[0] == 2).all()
    assert_refused(path, "cpu", {"x": x.numpy(), "y": x[:2].numpy()}, r"\w+ == \w+")


def test_the_ranges_of_dynamic_shapes_hold(tmp_path):
    axes, path = {0: Dim("batch", max=5), 1: 4 * Dim("quads", max=6)}, tmp_path / "model.onnx"
    to_onnx(nn.Linear(8, 8), torch.randn(2, 16, 8), path, (axes,), verbose=False)
    assert open_session(path, "cpu").run(None, {"input": torch.ones(1, 24, 8)})[0].shape == (1, 24, 8)
    for sizes in ((6, 8), (2, 28), (2, 6)):
        assert_refused(path, "cpu", {"input": np.ones((*sizes, 8), np.float32)}, ".*batch <= 5")


def test_a_graph_of_gradients_has_the_range_too(tmp_path):
    module, path = Layer(doubled_if(lambda b, s: s > 64)), tmp_path / "model.onnx"
    del module.places
    report = export_gradients(module, torch.randn(2, 16, 8), path, (AXES,), loss=torch.mean, verbose=False)
    assert report.ranges[0].startswith("sequence <= 64")
    with pytest.raises(ValueError, match="sequence <= 64"):
        open_session(path, "cpu").run(None, {"x": torch.ones(2, 65, 8)})


def test_a_branch_in_the_loss_narrows_the_range(tmp_path):
    def loss(y):
        return y.mean() * (2 if y.shape[1] > 500 else 1)

    example, path = torch.randn(2, 16, 8), tmp_path / "model.onnx"
    report = export_gradients(nn.Linear(8, 8), example, path, (AXES,), loss=loss, verbose=False)
    assert report.ranges[0].startswith("sequence <= 500")


def test_a_slice_that_the_example_does_not_fill_is_kept(tmp_path):
    module, x = Layer(lambda _, x: x[:, :64]), torch.randn(2, 16, 8)
    del module.places
    report = export_gradients(module, x, tmp_path / "model.onnx", (AXES,), loss=torch.sum, verbose=False)
    long = torch.randn(1, 100, 8)
    torch.testing.assert_close(
        open_session(report.path, "cpu").run(["loss"], {"x": long})[0], module(long).sum()
    )


def test_a_branch_on_an_integer_refuses_negative_ones(tmp_path):
    class Signed(nn.Module):
        def forward(self, x, n):
            return x * n * (2 if n >= 0 else -1)

    x, path = torch.ones(2), tmp_path / "model.onnx"
    to_onnx(Signed(), (x, 3), path, (None, Dim.DYNAMIC), verbose=False)
    session = ortops.InferenceSession(path, ["CPUExecutionProvider"])
    assert session.run(None, {"x": x, "n": torch.tensor(5)})[0].tolist() == [10, 10]
    with pytest.raises(ValueError, match="n >= 0"):
        session.run(None, {"x": x, "n": torch.tensor(-2)})


def test_an_assert_on_a_tensors_value_still_exports(tmp_path):
    def checked(_, x):
        line = compile("assert lengths.max().item() <= x.shape[1]", "model.py", "exec")  # not pytest's own
        exec(line, {"x": x, "lengths": (x[..., 0] < 9).sum(1)})
        return x

    assert not to_onnx(
        Layer(checked), torch.randn(2, 16, 8), tmp_path / "m.onnx", (AXES,), verbose=False
    ).ranges


def test_the_range_outlives_the_optimiser(tmp_path):
    module, path = Layer(doubled_if(lambda b, s: s > 64)), tmp_path / "in.onnx"
    to_onnx(module, torch.randn(2, 16, 8), path, (AXES,), fused=False, verbose=False)
    assert ortops.optimize(path, tmp_path / "out.onnx", verbose=False).fused == {"Linear": 1}
    assert_refused(tmp_path / "out.onnx", "cpu", {"x": np.ones((2, 65, 8), np.float32)}, "sequence <= 64")


@pytest.fixture(scope="module")
def exported_family(tmp_path_factory):
    @memo.seeded
    def export(family):
        config = hf.AutoConfig.for_model(family, vocab_size=50, max_position_embeddings=24, **SIZES)
        model = hf.AutoModel.from_config(config).eval()
        return model, export_pretrained(model, tmp_path_factory.mktemp(family), verbose=False)

    return export


@each_mode
@pytest.mark.parametrize(("family", "longest"), [("bert", 24), ("roberta", 22), ("mpnet", 22), ("gpt2", 24)])
def test_a_model_ends_at_its_last_position(exported_family, family, longest, mode):
    model, report = exported_family(family)
    reason = rf"sequence <= {longest} \(the positions in .*(position_embeddings|wpe).weight\)"
    assert re.fullmatch(reason, *report.ranges)
    session = open_session(report.path, mode.removesuffix("-graph"), cuda_graph=mode.endswith("graph"))

    def feed(length):
        given = {"input_ids": torch.full((1, length), 7), "attention_mask": torch.ones(1, length).long()}
        given["token_type_ids"] = torch.zeros(1, length).long()
        return {entry.name: given[entry.name] for entry in session.get_inputs()}

    for inputs in (feed(1), feed(longest)):
        expected = model(**inputs).last_hidden_state
        torch.testing.assert_close(session.run(None, inputs)[0], expected, atol=1e-4, rtol=1e-4)
    assert_refused(report.path, mode, {name: x.numpy() for name, x in feed(longest + 1).items()}, reason)


def test_transformers_own_branches_on_a_size_of_one_are_harmless(tmp_path):
    model = hf.LlamaModel(hf.LlamaConfig(vocab_size=50, **SIZES)).eval()
    report = to_onnx(model, torch.randint(50, (2, 7)), tmp_path / "model.onnx", (AXES,), verbose=False)
    ids = torch.tensor([[7]])
    assert not report.ranges
    torch.testing.assert_close(
        open_session(report.path, "cpu").run(None, {"input_ids": ids})[0], model(ids)[0]
    )


def test_a_mask_that_is_cut_from_a_buffer_allows_one_token(tmp_path):
    model, ids = architectures.build("GPTNeoModel"), torch.tensor([[7]])
    report = export_pretrained(model, tmp_path, verbose=False)
    assert report.ranges == ["sequence <= 128 (the positions in wpe.weight)"]
    feed = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    torch.testing.assert_close(open_session(report.path, "cpu").run(None, feed)[0], model(ids)[0])


def test_a_convolution_does_not_limit_the_batch(tmp_path):
    model = hf.ConvBertModel(hf.ConvBertConfig(**ONE_LAYER, **TEXT, embedding_size=32))
    report = export_pretrained(model, tmp_path, check=False, verbose=False)
    assert [condition for condition in report.ranges if "batch" in condition] == []
