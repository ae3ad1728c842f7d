"""to_onnx's arguments, its check, and the files that it writes."""

import collections
import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import ortops
from ortops.export import ParityError, functional, to_onnx
from ortops.formats import saving
from tests.support.harness import op_types, open_session, run_stock

X = torch.randn(3, 32)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.5), nn.BatchNorm1d(64), nn.LayerNorm(64))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_callers_module_stays_as_it_was(tmp_path, capsys):
    module = mlp().train()
    state, text = copy.deepcopy(module.state_dict()), repr(module)
    report = to_onnx(module, (X,), tmp_path / "new" / "model.onnx", input_names=["x"])
    assert all(child.training for child in module.modules())
    assert repr(module) == text
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    assert "tracing Sequential ..." in (printed := capsys.readouterr().err)
    assert "1 Linear+gelu, 1 LayerNorm" in printed
    assert list(files_in(report.path.parent)) == ["model.onnx"]
    assert os.fsencode(torch.__path__[0]) not in report.path.read_bytes()
    torch.testing.assert_close(run_stock(report.path, {"x": X})[0], module.eval()(X))


def test_a_compiled_module_exports_as_the_one_inside(tmp_path):
    report = to_onnx(torch.compile(mlp().train()), X, tmp_path / "model.onnx")
    assert report.fused == {"Linear+gelu": 1, "LayerNorm": 1}


def test_unfused_exports_have_standard_ops_only(tmp_path):
    class CallsAnOp(nn.Linear):
        def forward(self, x):
            return functional.rms_norm(super().forward(x), self.bias, 0.5)

    for external_data in (False, True):
        report = to_onnx(
            CallsAnOp(32, 32), X, tmp_path / "model.onnx", fused=False, external_data=external_data
        )
        model = onnx.load(report.path)
        assert {node.domain for node in model.graph.node} == {""}
        assert not model.functions
        assert report.errors["output"] < 1e-6


def test_names_and_axes_of_keyword_inputs_and_structured_outputs(tmp_path):
    class Structured(nn.Module):
        def forward(self, x, unused=None, power=1, shift=None):
            return collections.OrderedDict(total=x**power + shift, nothing=None, parts=(x.sin(), x.cos()))

    axes = {"shift": {0: "rows"}, "power": None, "x": {0: "rows"}}
    report = to_onnx(Structured(), {"shift": X, "power": 2, "x": X}, tmp_path / "model.onnx", axes)
    session = ortops.InferenceSession(report.path)
    assert [(entry.name, entry.shape) for entry in session.get_inputs()] == [
        ("x", ["rows", 32]),
        ("shift", ["rows", 32]),
    ]
    assert [entry.name for entry in session.get_outputs()] == ["total", "parts_0", "parts_1"]


def test_external_data_is_replaced_along_with_its_model(tmp_path):
    path = tmp_path / "model.onnx"
    for external, data in [(True, ["model.onnx.data"]), (True, ["model.onnx.1.data"]), (None, [])]:
        module = mlp().eval()
        to_onnx(module, X, path, external_data=external)
        assert sorted(files_in(tmp_path)) == ["model.onnx", *data]
        torch.testing.assert_close(open_session(path, "cpu").run(None, {"input": X})[0], module(X))


def test_weights_over_the_limit_go_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_MAX_EMBEDDED_BYTES", 4096)
    to_onnx(mlp(), X, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size >= 64 * 32 * 4
    with pytest.raises(ValueError, match="over the 2 GB"):
        to_onnx(mlp(), X, tmp_path / "model.onnx", external_data=False)


class DiffersWhenExported(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1.01 if torch.compiler.is_exporting() else 1)


class BranchesOnData(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (DiffersWhenExported(32, 32), ParityError, "differs from eager torch's by 0.01"),
        (BranchesOnData(), RuntimeError, "BranchesOnData does not export: .*data-dependent"),
        (torch.sin, TypeError, "expected a torch.nn.Module"),
    ],
    ids=["parity", "control flow", "function"],
)
def test_a_failed_export_leaves_the_earlier_one(tmp_path, module, error, message):
    to_onnx(mlp(), X, tmp_path / "model.onnx", external_data=True)
    before = files_in(tmp_path)
    with pytest.raises(error, match=message):
        to_onnx(module, X, tmp_path / "model.onnx", external_data=True)
    assert files_in(tmp_path) == before


class FixesItsLength(nn.Module):
    def forward(self, x, attention_mask):
        return x / (7 if torch.compiler.is_exporting() else x.shape[1]) + attention_mask


class IgnoresPadding(nn.Module):
    def forward(self, x, attention_mask):
        return x * (attention_mask.clamp(min=1) if torch.compiler.is_exporting() else attention_mask)


@pytest.mark.parametrize("module", [FixesItsLength(), IgnoresPadding()], ids=["size", "padding"])
def test_the_check_varies_a_lone_example(tmp_path, module):
    inputs, axes = (torch.randn(2, 7), torch.ones(2, 7)), ({0: "batch", 1: "sequence"},) * 2
    with pytest.raises(ParityError, match=r"on inputs of the shapes \[\[3, 6\], \[3, 6\]\]"):
        to_onnx(module, inputs, tmp_path / "model.onnx", axes)
    with pytest.raises(ParityError):
        to_onnx(module, inputs, tmp_path / "model.onnx", axes, check_args=[inputs])


def test_a_variation_that_the_module_cannot_run_is_left_out(tmp_path):
    class Picks(nn.Module):
        def forward(self, x, rows):
            return x.index_select(0, rows)

    for row, examples in ((0, 4), (2, 2)):
        report = to_onnx(Picks(), (X, torch.tensor([row])), tmp_path / "model.onnx", ({0: "rows"}, None))
        assert report.checked_examples == examples


def test_two_exports_that_make_one_folder_at_the_same_moment(tmp_path, monkeypatch):
    together, rename = threading.Barrier(2, timeout=30), Path.rename

    def rename_together(source, target):
        together.wait()
        return rename(source, target)

    def export(name):
        with saving.staged(tmp_path / "new" / name) as stage:
            stage.model.write_bytes(name.encode())

    monkeypatch.setattr(Path, "rename", rename_together)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(export, ["rank0", "rank1"]))
    assert files_in(tmp_path / "new") == {"rank0": b"rank0", "rank1": b"rank1"}
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_impossible_paths(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        to_onnx(mlp(), X, tmp_path)
    with pytest.raises(NotADirectoryError, match="file is a file"):
        to_onnx(mlp(), X, tmp_path / "file" / "model.onnx")


def test_bf16_is_checked_with_or_without_a_gpu(tmp_path):
    module = nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1)).bfloat16()
    report = to_onnx(module, X.bfloat16(), tmp_path / "model.onnx")
    assert op_types(report.path) == ["Linear", "Softmax"]
    assert report.checked_on == "CUDAExecutionProvider" or "not the file" in report.checked_on
    assert report.errors["output"] < 1e-2


def test_outputs_keep_their_dtypes_and_names(tmp_path):
    class Sums(nn.Module):
        def forward(self, x):
            return {"sum": x.sum(0), "mean": (mean := x.mean()), "again": mean}

    report = to_onnx(Sums(), X.half(), tmp_path / "model.onnx", verbose=False)
    session, wanted = ortops.InferenceSession(report.path), Sums()(X.half())
    torch.testing.assert_close(session.run(list(wanted), {"x": X.half()}), list(wanted.values()))
