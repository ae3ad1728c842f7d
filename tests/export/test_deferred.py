"""A checkpoint's weights are read as they are used, and give the export of the model in memory."""

import gc
import weakref

import pytest
import torch
import transformers as hf

from ortops.export import export_pretrained
from ortops.export.deferred import DeferredTensor
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.model import load_model
from tests.support.decoders import build, token_lists

QUICK = {"check": False, "verbose": False}


def counted(values):
    reads = []
    return DeferredTensor.of(lambda: reads.append(1) or values.clone(), values.shape, values.dtype), reads


def test_views_read_nothing_and_an_op_reads_once():
    values = torch.randn(3, 8, 5)
    x, reads = counted(values)

    def views(x):
        return [x.detach()[1].t(), *x.chunk(2, 1), x.unflatten(1, (4, 2))[:, :, 1], x.flatten(0, 1)[5:]]

    with torch.inference_mode():
        found = views(x)
    assert x.new_zeros(2).tolist() == [0, 0]
    assert x.detach().data_ptr() == x.data_ptr() not in (x[1].data_ptr(), counted(values)[0].data_ptr())
    assert not reads and all(isinstance(view, DeferredTensor) for view in found)
    assert all(map(torch.equal, found, views(values))) and len(reads) == 1
    with pytest.raises(RuntimeError, match="cannot write"):
        x[0].zero_()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ops_that_may_copy(mode):
    values = torch.randn(3, 8, 5)
    x, _ = counted(values)
    with mode():
        for change in (
            lambda x: x.to("cpu", torch.half),
            lambda x: x.mT.contiguous(),
            lambda x: x.mT.reshape(-1),
        ):
            assert type(change(x)) is torch.Tensor and torch.equal(change(x), change(values))


def test_only_the_last_two_stay_in_memory_and_go_with_their_tensors():
    made = []

    def make():
        made.append(weakref.ref(values := torch.ones(4)))
        return values

    tensors = [DeferredTensor.of(make, [4], torch.float32) for _ in range(5)]
    assert [x.sum() for x in tensors] == [4] * 5
    assert [ref() is not None for ref in made] == [False, False, False, True, True]
    del tensors
    gc.collect()
    assert not any(ref() is not None for ref in made)


def assert_same_export(tmp_path, folder, dtype=None, **options):
    whole = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype or "auto")
    for name, source in (("whole", whole), ("read", folder)):
        with torch.inference_mode("tp" in options):  # which changes how ops reach a deferred tensor
            export_pretrained(source, tmp_path / name, dtype, **QUICK, **options)
    files = {path.name: path.read_bytes() for path in (tmp_path / "whole").iterdir()}
    assert any(name.endswith(".data") for name in files)
    assert {path.name: path.read_bytes() for path in (tmp_path / "read").iterdir()} == files


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama_biased", {"dtype": torch.float16}),  # its embedding is tied
        ("gpt2", {}),
        ("bloom", {"tp": 2}),
        ("phi3", {"quantize": "int8"}),
        ("mixtral", {"dtype": torch.bfloat16, "tp": 2}),
        ("qwen2_moe", {}),
        ("qwen3_moe", {"quantize": "int8"}),
        ("gpt_oss", {"dtype": torch.float16}),
    ],
)
def test_shards_give_the_same_bytes_as_the_model_in_memory(tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or only one calibrates on the GPU
    build(name).save_pretrained(tmp_path / "source", max_shard_size="40KB")
    calibration = {"calibration": [{"input_ids": [ids]} for ids in token_lists(30, 30)]}
    assert_same_export(
        tmp_path, tmp_path / "source", **options, **calibration if "quantize" in options else {}
    )


def test_a_pickled_checkpoint_without_generation_settings(tmp_path):
    model, folder = build("llama_biased"), tmp_path / "source"
    model.config.architectures, model.config.eos_token_id = [type(model).__name__], [7, 9]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_same_export(tmp_path, folder)


def test_experts_are_joined_only_when_they_are_read(tmp_path):
    model = build("mixtral")
    model.save_pretrained(tmp_path)
    loaded, *_ = load_model(Checkpoint(str(tmp_path), True), torch.float16, lambda _: True)
    for (name, x), expected in zip(loaded.named_parameters(), model.parameters(), strict=True):
        assert isinstance(x, DeferredTensor) == (x.ndim > 1), name
        assert torch.equal(x, expected.half()), name


def test_missing_and_damaged_weights_are_refused(tmp_path):
    build("llama").save_pretrained(tmp_path / "source")
    file = tmp_path / "source" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or cut short"):
        export_pretrained(file.parent, tmp_path / "out", **QUICK)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no weights, expected model\.safetensors"):
        export_pretrained(file.parent, tmp_path / "out", **QUICK)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama_biased", "qwen3_moe"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_model_larger_than_the_gpu_is_streamed_through_it(tmp_path, monkeypatch, name, quantize):
    monkeypatch.setattr("ortops.export.verify.eager._LARGE_MODEL", 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (0, 0))
    build(name).save_pretrained(tmp_path / "source")
    calibration = [{"input_ids": [ids]} for ids in token_lists(*[100] * 5)] if quantize else None
    report = export_pretrained(
        tmp_path / "source", tmp_path / "out", "fp16", quantize, calibration=calibration, verbose=False
    )
    assert "CUDA" in report.checked_on and report.errors["logits"] < (0.2 if quantize else 1e-2)
