"""A format 1 decoder or draft head, rewritten in memory, computes what its stored graph does."""

import shutil

import onnx
import pytest

from ortops import _C, formats
from ortops.export import EagleHead, export_pretrained
from ortops.formats.migration import current_graph
from ortops.verify.difference import relative_error
from tests.support.decoders import build
from tests.support.harness import PROVIDERS, each_device
from tests.support.migration import interface_of, results_of_both
from tests.support.released import DATA, FOLDERS_THAT_GENERATE

OLD = DATA / "format1"
GRAPHS = [
    f"{name.removeprefix('format1/')}/{file}"
    for name in FOLDERS_THAT_GENERATE
    for file in ("model.onnx", "draft.onnx")
    if name.startswith("format1") and (DATA / name / file).exists()
]


def migrated(name):
    return onnx.load_from_string(current_graph(OLD / name))


@each_device
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.usefixtures("fp8_gemms")
def test_ragged_steps_and_a_tree_over_shuffled_blocks(name, kernels, device):
    is_rounded = any(kind in name for kind in ("int8", "fp8", "fp16"))
    for expected, found in results_of_both(OLD / name, PROVIDERS[device], kernels):
        assert found.keys() == expected.keys()
        for output, wanted in expected.items():
            assert relative_error(found[output], wanted, 1e-4) < (1e-2 if is_rounded else 1e-4), output


@pytest.mark.parametrize("name", [name for name in GRAPHS if "unfused" in name])
def test_an_unfused_graph_stays_standard_onnx(name):
    model = migrated(name)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions


@pytest.mark.parametrize(
    ("name", "family", "sizes"),
    [
        ("gemma2-eagle3-unfused", "gemma2", {"hidden_size": 16, "head_dim": 8, "sliding_window": 5}),
        ("t5", "t5", {}),
        ("whisper", "whisper", {"d_model": 16, "encoder_attention_heads": 2}),
    ],
)
def test_it_has_the_inputs_and_outputs_of_a_new_export(tmp_path, name, family, sizes):
    model = build(family, **sizes)
    draft = EagleHead.for_model(model) if "eagle3" in name else None
    export_pretrained(model, tmp_path, draft=draft, check=False, verbose=False)
    for file in ["model.onnx", *["draft.onnx"] * bool(draft)]:
        assert current_graph(tmp_path / file) == tmp_path / file
        assert interface_of(migrated(f"{name}/{file}")) == interface_of(onnx.load(tmp_path / file))


@pytest.mark.parametrize("name", ["llama-eagle3-tp2/model.rank1.onnx", "qwen3-unfused/model.onnx"])
def test_it_needs_no_weights_and_writes_nothing(tmp_path, name):
    alone = shutil.copy(OLD / name, tmp_path / "model.onnx")
    model = onnx.load_from_string(current_graph(alone))
    assert model == migrated(name) and list(tmp_path.iterdir()) == [alone]
    assert {entry.key: entry.value for entry in model.metadata_props} == {formats.VERSION_KEY: "2"}
    assert not {"CachedAttention", "SampleTokens"} & {
        n.op_type for n in model.graph.node if n.domain == _C.DOMAIN
    }


def with_other_nodes(content):
    model = onnx.load_from_string(content)
    for node in model.graph.node:
        node.op_type = node.op_type.replace("MatMul", "Gemm")
    return model.SerializeToString()


def of_version_9(content):
    model = onnx.load_from_string(content)
    onnx.helper.set_model_props(model, {formats.VERSION_KEY: "9"})
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "gpt2",
            lambda content: content[: len(content) // 2],
            "model.onnx is not an ONNX file, or is cut short",
        ),
        ("gpt2", lambda content: b"", "model.onnx is not an ONNX file, or is cut short"),
        ("gpt2", of_version_9, "model.onnx has format version 9"),
        ("bert", lambda content: content, r"model.onnx is damaged \(its graph lacks key_cache.0, logit_rows"),
        ("qwen3-unfused", with_other_nodes, r"model.onnx is damaged \(its attention lacks the MatMul"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, change, message):
    (tmp_path / "model.onnx").write_bytes(change((OLD / name / "model.onnx").read_bytes()))
    with pytest.raises(ValueError, match=message):
        current_graph(tmp_path / "model.onnx")
