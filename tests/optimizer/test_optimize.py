"""`ortops.optimize` on whole models, as people have them."""

import functools
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import onnxruntime as ort
import pytest
import torch
from huggingface_hub import hf_hub_download

import ortops
from ortops import cli
from ortops.runtime.environment import CPU
from ortops.verify.difference import relative_error
from tests.support import hub, memo, plain_exports
from tests.support.harness import attributes_of, each_device, on_gpu, open_session, open_stock

ENCODER = {"Linear": 7, "Linear+gelu": 2, "LayerNorm+residual": 4, "Attention": 2, "EmbedLayerNorm": 1}
ROTARY = {"Linear": 7, "RMSNorm+residual": 4, "QKNormRoPE": 2, "Attention": 2}
DECODER = ROTARY | {"Linear+swiglu": 2, "RMSNorm": 1}
GEMMA = ROTARY | {"Linear+geglu_tanh": 2, "RMSNorm": 5}
GPT2 = {"Linear": 7, "Linear+gelu_tanh": 2, "LayerNorm+residual": 4, "LayerNorm": 1, "Attention": 2}
# The model, its attention, the opset, whether torch.export or TorchScript traced it, and what must be fused.
EXPORTS = {
    "bert-18": ("bert", "sdpa", 18, True, ENCODER),
    "bert-23": ("bert", "sdpa", 23, True, ENCODER),
    "bert-13-torchscript": ("bert", "eager", 13, False, ENCODER),
    "llama-18": ("llama", "sdpa", 18, True, DECODER),
    "llama-23": ("llama", "sdpa", 23, True, DECODER),
    "llama-18-torchscript": ("llama", "sdpa", 18, False, DECODER),
    "gemma2-18": ("gemma2", "eager", 18, True, GEMMA),
    "gpt2-18": ("gpt2", "sdpa", 18, True, GPT2),
}
pytestmark = pytest.mark.filterwarnings("ignore")  # TorchScript's
optimize = functools.partial(ortops.optimize, verbose=False)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @memo.seeded
    def export(name):
        model, attention, opset, dynamo, _ = EXPORTS[name]
        module = plain_exports.build(model, attention)
        return module, plain_exports.export(module, tmp_path_factory.mktemp(name) / "in.onnx", opset, dynamo)

    return export


def signature(path):
    graph = onnx.load(path, load_external_data=False).graph
    return [(value.name, value.type) for value in (*graph.input, *graph.output)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_like_eager(session, module, tolerance=1e-4):
    """At other sizes than the optimiser saw, and with padding on the left too."""
    for batch, length, is_left in ((1, 1, False), (5, 40, False), (3, 17, True)):
        inputs = plain_exports.tokens(batch, length)
        inputs["attention_mask"] = inputs["attention_mask"].flip(1) if is_left else inputs["attention_mask"]
        kept = inputs["attention_mask"].numpy() == 1
        found, expected = session.run(None, {name: x.numpy() for name, x in inputs.items()}), module(**inputs)
        for ours, eager in zip(found, expected, strict=True):
            ours, eager = (y[kept] if y.ndim == 3 else y for y in (ours, eager.numpy()))
            assert relative_error(ours, eager) < tolerance


@each_device
@pytest.mark.parametrize("name", EXPORTS)
def test_plain_exports(exported, tmp_path, name, device):
    (module, source), out = exported(name), tmp_path / "out.onnx"
    before = contents(source.parent)
    report = optimize(source, out)
    assert report.fused == EXPORTS[name][-1] and not report.left
    assert not report.standard.keys() & {"Gemm", "Softmax", "Attention", "ReduceMean"}
    assert report.standard["MatMul"] <= 1  # the RoPE angles
    assert report.checked_examples and max(report.errors.values()) < 1e-4
    assert contents(source.parent) == before and signature(out) == signature(source)
    onnx.checker.check_model(out)
    assert_like_eager(open_session(out, device), module)
    assert_like_eager(open_stock(out, device), module)


@pytest.mark.parametrize(("name", "causal"), [("bert-18", 0), ("llama-18", 1), ("llama-23", 1)])
def test_masks_become_padding_and_causality(exported, tmp_path, name, causal):
    report = optimize(exported(name)[1], tmp_path / "out.onnx")
    assert attributes_of(report.path, "Attention", "causal") == [[causal]] * 2
    assert not report.standard.keys() & {"GatherND", "And", "Where"}


@pytest.mark.parametrize("opset", [18, 23])
def test_a_window_longer_than_any_trial_is_kept(tmp_path, opset):
    module = plain_exports.build("mistral", sliding_window=30, num_hidden_layers=1)
    optimize(plain_exports.export(module, tmp_path / "in.onnx", opset), tmp_path / "out.onnx")
    assert_like_eager(open_session(tmp_path / "out.onnx", "cpu"), module)


@each_device
@pytest.mark.parametrize("name", ["bert-18", "llama-18"])
@pytest.mark.parametrize(
    ("options", "tolerance"), [({"dtype": "fp16"}, 1e-2), ({"dtype": "bf16"}, 8e-2), ({"tf32": True}, 1e-2)]
)
def test_less_precision(exported, tmp_path, name, options, tolerance, device):
    module, source = exported(name)
    report = optimize(source, tmp_path / "out.onnx", **options)
    graph = onnx.load(report.path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "Linear"):
        assert types[node.input[1]] == {"fp16": 10, "bf16": 16, None: 1}[options.get("dtype")]
        assert onnx.helper.get_node_attr_value(node, "tf32") == ("tf32" in options)
    assert signature(report.path) == signature(source) and (name != "bert-18" or report.standard["Cast"] <= 4)
    assert_like_eager(open_session(report.path, device), module, tolerance)


@pytest.mark.parametrize("mode", ["cpu", on_gpu("cuda"), on_gpu("cuda-graph")])
def test_packed_tokens(exported, tmp_path, mode):
    module, source = exported("bert-18")
    report = optimize(source, tmp_path / "out.onnx", pack_tokens=True, dtype="fp16")
    assert report.fused == ENCODER | {"PackTokens": 1, "TakeRows": 1}
    session = open_session(report.path, mode.removesuffix("-graph"), cuda_graph=mode.endswith("graph"))
    assert_like_eager(session, module, 1e-2)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_an_fp16_source_with_its_casts(tmp_path, name):
    source = plain_exports.export(plain_exports.build(name).half(), tmp_path / "in.onnx", 14, dynamo=False)
    report = optimize(source, tmp_path / "out.onnx")
    assert report.fused["Attention"] == 2 and not report.left and "ReduceMean" not in report.standard
    assert_like_eager(open_session(report.path, "cpu"), plain_exports.build(name), 1e-2)


def test_torchs_own_layer_whose_mask_marks_the_padding(tmp_path):
    layer, axes = torch.nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval(), {0: "b", 1: "s"}
    inputs = {
        "src": torch.randn(3, 9, 32),
        "src_key_padding_mask": torch.arange(9) >= torch.tensor([[9], [2], [5]]),
    }
    torch.onnx.export(
        layer, (), tmp_path / "in.onnx", kwargs=inputs, dynamic_shapes=dict.fromkeys(inputs, axes)
    )
    report = optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert report.fused["Attention"] == 1 and not report.left
    (y,) = open_session(report.path, "cpu").run(None, inputs)
    torch.testing.assert_close(y, layer(**inputs))


@pytest.mark.parametrize("name", ["llama-18", "gemma2-18"])
def test_a_causal_model_is_packed(exported, tmp_path, name):
    module, source = exported(name)
    assert optimize(source, tmp_path / "out.onnx", pack_tokens=True).fused["PackTokens"] == 1
    assert_like_eager(open_session(tmp_path / "out.onnx", "cpu"), module)


def test_a_model_without_a_padding_mask_cannot_be_packed(tmp_path):
    torch.onnx.export(torch.nn.Linear(8, 8), (torch.randn(2, 3, 8),), tmp_path / "in.onnx", dynamo=False)
    with pytest.raises(ValueError, match="pack_tokens: the model has no self attention"):
        optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", pack_tokens=True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_metadata_outlives_a_raised_opset(exported, tmp_path):
    model = onnx.load(exported("bert-13-torchscript")[1])
    model.metadata_props.add(key="labels", value="yes,no")
    onnx.save(model, tmp_path / "in.onnx")
    written = onnx.load(optimize(tmp_path / "in.onnx", tmp_path / "out.onnx").path)
    assert {entry.key: entry.value for entry in written.metadata_props} == {
        "labels": "yes,no",
        "ortops.format_version": "2",
    }
    assert {entry.domain: entry.version for entry in written.opset_import} == {"": 18, "ai.ortops": 1}


def test_a_second_pass_changes_nothing(exported, tmp_path):
    first = optimize(exported("bert-18")[1], tmp_path / "first.onnx", external_data=True)
    second = optimize(first.path, tmp_path / "second.onnx")
    assert (second.fused, second.standard) == (first.fused, first.standard)
    assert max(second.errors.values()) == 0 and (tmp_path / "first.onnx.data").exists()


def test_a_graph_that_ort_has_optimised_and_saved(exported, tmp_path):
    module, source = exported("bert-13-torchscript")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "in.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(source, options, [CPU])
    assert "FusedMatMul" in {node.op_type for node in onnx.load(tmp_path / "in.onnx").graph.node}
    report = optimize(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert report.fused == ENCODER | {"Linear": 6}
    assert [left.reason for left in report.left] == ["its attribute activation is Tanh"]  # the pooler
    assert_like_eager(open_session(tmp_path / "out.onnx", "cpu"), module)


@pytest.mark.hub
@each_device
@pytest.mark.parametrize("first_pass", [False, True], ids=["as-published", "after-orts-optimizer"])
def test_minilm(tmp_path, first_pass, device):
    with hub.downloading(name := "Xenova/all-MiniLM-L6-v2"):
        published = hf_hub_download(name, "onnx/model.onnx")
    source = published
    if first_pass:
        from onnxruntime.transformers.optimizer import optimize_model

        fused = optimize_model(published, opt_level=0)
        assert fused.get_fused_operator_statistics()["Attention"] == 6
        fused.save_model_to_file(source := str(tmp_path / "in.onnx"))
    report = optimize(source, tmp_path / "out.onnx", pack_tokens=True)
    assert report.fused == {
        "Linear": 18,
        "Linear+gelu": 6,
        "LayerNorm+residual": 12,
        "Attention": 6,
    } | dict.fromkeys(["EmbedLayerNorm", "PackTokens", "TakeRows"], 1)
    assert signature(report.path) == signature(source)
    feed = {name: x.numpy() for name, x in plain_exports.tokens(3, 200).items()}
    feed["token_type_ids"], kept = feed["input_ids"] % 2, feed["attention_mask"] == 1
    ours, theirs = (
        s.run(None, feed)[0][kept] for s in (open_session(report.path, device), open_stock(published, "cpu"))
    )
    assert relative_error(ours, theirs) < 1e-4


def test_the_command_needs_no_torch(exported, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from ortops.cli import main; sys.exit(main())"
    np.savez(tmp_path / "example.npz", **{n: x.int().numpy() for n, x in plain_exports.tokens(2, 9).items()})
    words = ["optimize", exported("bert-23")[1], tmp_path / "out.onnx", "--example", tmp_path / "example.npz"]
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("running on the CPU") <= 1
    assert "2 Attention" in result.stderr and "5 examples" in result.stderr


@pytest.mark.parametrize("name", ["in.onnx", "link.onnx", "in.onnx.data", "../source/in.onnx"])
def test_the_source_is_never_replaced(exported, tmp_path, name, capsys):
    folder = shutil.copytree(exported("bert-18")[1].parent, tmp_path / "source")
    (folder / "link.onnx").symlink_to("in.onnx")
    shutil.copy(folder / "in.onnx", folder / "copy.onnx")  # which reads in.onnx.data too
    before = contents(folder)
    for source in ("in.onnx", *["copy.onnx"] * (name != "link.onnx")):
        assert cli.main(["optimize", str(folder / source), str(folder / name)]) == 1
        assert "which is part of the source" in capsys.readouterr().err
    assert contents(folder) == before


def test_a_result_that_differs_is_not_written(exported, tmp_path):
    (tmp_path / "out.onnx").write_text("earlier")
    with pytest.raises(ortops.ParityError, match=r"differs from the source's by .* nothing was written"):
        optimize(exported("bert-18")[1], tmp_path / "out.onnx", dtype="fp16", tolerance=1e-6)
    assert contents(tmp_path) == {"out.onnx": b"earlier"}


def test_wrong_arguments(exported, tmp_path):
    source, out = exported("bert-18")[1], tmp_path / "out.onnx"
    (tmp_path / "text.onnx").write_text("no model")
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "cut.onnx").write_bytes(source.read_bytes()[:5000])
    for name in ("text.onnx", "empty.onnx", "cut.onnx"):
        with pytest.raises(ValueError, match=f"{name} is not an ONNX file"):
            optimize(tmp_path / name, out)
    with pytest.raises(FileNotFoundError, match=r"keeps weights in .*in\.onnx\.data"):
        optimize(shutil.copy(source, tmp_path), out)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        optimize(tmp_path / "none.onnx", out)
    with pytest.raises(ValueError, match="dtype is int8"):
        optimize(source, out, dtype="int8")
    with pytest.raises(ValueError, match=r"an example has the inputs \['x'\]"):
        optimize(source, out, {"x": np.ones(3)})
    with pytest.raises(ValueError, match="input_ids has 500, and its embedding has 99 rows"):
        optimize(source, out, dict.fromkeys(["input_ids", "attention_mask"], torch.full((2, 3), 500)))
    with pytest.raises(ValueError, match="cannot be tried on the examples"):
        optimize(source, out, dict.fromkeys(["input_ids", "attention_mask"], torch.ones(2, 70).long()))
    assert not out.exists()


def test_the_check_sees_a_fault_in_any_row_of_an_embedding(exported, tmp_path, monkeypatch):
    def zero_later_rows(graph, *_):
        table = graph.nodes("ortops.EmbedLayerNorm")[0].inputs[0]
        values = table.const_value.numpy().copy()
        values[1:] = 0
        table.const_value = onnx_ir.tensor(values, name=table.name)

    monkeypatch.setattr("ortops.optimizer.precision.lower", zero_later_rows)
    with pytest.raises(ortops.ParityError):
        optimize(exported("bert-18")[1], tmp_path / "out.onnx")
