"""A sentence-transformers checkpoint's modules and settings are exported, or refused by name."""

import json

import pytest
import torch
import transformers as hf
from torch.nn import functional as F

from ortops import Encoder
from ortops.export import export_pretrained
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.pipeline import read_pipeline
from ortops.export.pretrained.pooling import MODES
from ortops.runtime.environment import CPU
from tests.support.harness import on_gpu, open_session, run_stock
from tests.support.sentence_models import (
    MEAN,
    NORMALIZE,
    WORDS,
    checkpoint,
    declare,
    eager_outputs,
    letter_tokenizer,
    pooled,
    tiny_bert,
)

# Whole, padded on the right, on the left, with holes, and one token.
ROWS = ["111111111", "111100000", "000011111", "010110100", "000010000"]
MASK = torch.tensor([list(map(int, row)) for row in ROWS])


@pytest.mark.parametrize("setting", ["cpu-float32", on_gpu("cuda-float16"), on_gpu("cuda-bfloat16")])
def test_all_modules_and_modes_with_any_padding(tmp_path, setting):
    device, dtype = setting.split("-")
    model, modes = tiny_bert(), MODES[::-1]
    first = {"linear.weight": torch.randn(24, 192) / 30, "linear.bias": torch.randn(24)}
    second = {"linear.weight": torch.randn(16, 24) / 5, "residual.weight": torch.randn(16, 24) / 5}
    norm = {"norm.weight": torch.randn(16), "norm.bias": torch.randn(16)}
    plain = {"activation_function": "torch.nn.modules.linear.Identity", "bias": False, "use_residual": True}
    source = checkpoint(
        tmp_path / "source",
        model,
        ("Pooling", {"embedding_dimension": 32, "pooling_mode": modes}),
        ("Dense", {"in_features": 192, "out_features": 24}, first),
        ("Dropout", {"dropout": 0.5}),
        ("Dense", {"in_features": 24, "out_features": 16, **plain}, second),
        ("LayerNorm", {"dimension": 16}, norm),
        NORMALIZE,
    )
    report = export_pretrained(source, tmp_path / "out", dtype, verbose=False)
    assert not report.left and not {"GatherND", "NonZero", "ArgMax"} & report.standard.keys()
    session = open_session(tmp_path / "out", device, cuda_graph=device == "cuda")
    assert [x.name for x in session.get_inputs()] == ["input_ids", "attention_mask", "token_type_ids"]
    assert [x.name for x in session.get_outputs()][:2] == ["last_hidden_state", "pooler_output"]
    last = session.get_outputs()[-1]
    assert (last.name, last.type, last.shape) == ("sentence_embedding", "tensor(float)", ["batch", 16])

    for mask in (MASK, MASK.flip(0)):  # the second is a replay
        ids = torch.randint(len(WORDS), mask.shape)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        rows = zip(model(**inputs)[0], mask, strict=True)
        x = torch.stack([torch.cat([pooled(mode, *row) for mode in modes]) for row in rows])
        x = F.linear(x, *first.values()).tanh() @ sum(second.values()).T
        expected = F.normalize(F.layer_norm(x, [16], *norm.values()))
        for outputs in (session.run(None, inputs), run_stock(report.path, inputs, device)):
            error = (outputs[-1] - expected).norm() / expected.norm()
            assert error < {"float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}[dtype]


def head_of(folder):
    return read_pipeline(Checkpoint(str(folder), True), tiny_bert(), generates=False).head


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_alone(tmp_path, mode):
    hidden = torch.randn(*MASK.shape, 32) - 3
    expected = torch.stack([pooled(mode, *row) for row in zip(hidden, MASK, strict=True)])
    head = head_of(declare(tmp_path, ("Pooling", {"pooling_mode": mode})))
    torch.testing.assert_close(head(hidden, MASK), expected)


def test_older_flags_join_in_a_fixed_order_and_weights_may_be_pickled(tmp_path):
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_lasttoken": False,
        "pooling_mode_cls_token": True,
    }
    declare(tmp_path, ("Pooling", flags), ("Dense", {"in_features": 64, "out_features": 8, "bias": False}))
    torch.save({"linear.weight": torch.ones(8, 64).half()}, tmp_path / "2_Dense" / "pytorch_model.bin")
    head = head_of(tmp_path)
    assert head.modes == ("cls", "mean") and torch.equal(head.steps[0].linear.weight, torch.ones(8, 64))


DENSE = {"in_features": 32, "out_features": 8}
WEIGHTS = {"linear.weight": torch.ones(8, 32), "linear.bias": torch.ones(8)}
REFUSED = {
    "mode 'median'": [("Pooling", {"pooling_mode": ["mean", "median"]})],
    "pooling_mode_attention=True": [("Pooling", {"pooling_mode_attention": True})],
    "Pooling .* without its config.json": [("Pooling", None)],
    "after another Pooling": [MEAN, MEAN],
    "Dense .* without a Pooling before it": [("Dense", DENSE, WEIGHTS), MEAN],
    "WeightedLayerPooling": [("WeightedLayerPooling", {}), MEAN],
    "Router": [MEAN, ("Router", {})],
    "without its model.safetensors": [MEAN, ("Dense", DENSE)],
    "with the tensors .*linear.bias": [MEAN, ("Dense", DENSE | {"bias": False}, WEIGHTS)],
    "from 16 to 8 features, after a width of 32": [MEAN, ("Dense", DENSE | {"in_features": 16}, WEIGHTS)],
    "activation_function='own.Tanh'": [MEAN, ("Dense", DENSE | {"activation_function": "own.Tanh"}, WEIGHTS)],
    "module_input_name='token_embeddings'": [MEAN, ("Normalize", {"module_input_name": "token_embeddings"})],
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_module_that_cannot_be_exported_is_refused(tmp_path, message):
    with pytest.raises(ValueError, match=f"{message}.*cannot be exported"):
        head_of(declare(tmp_path, *REFUSED[message]))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("own", "processing_kwargs", {"text": {"max_length": 5}}),
        ("own", "tokenizer_args", {"add_eos_token": True}),
        ("own", "config_args", {"num_hidden_layers": 1}),
        ("own", "modality_config", {"message": {"method": "forward"}}),
        ("own", "transformer_task", "fill-mask"),
        ("own", "query_length", 32),
        ("own", "max_seq_length", "256"),
        ("own", "of_a_later_release", 1),
        ("whole", "model_type", "SparseEncoder"),
        ("whole", "default_prompt_name", "passage"),
        ("whole", "truncate_dim", 0),
    ],
)
def test_a_setting_that_cannot_be_exported_is_refused(tmp_path, file, key, value):
    with pytest.raises(ValueError, match=f"has {key}=.* in .*json, which cannot be exported"):
        head_of(declare(tmp_path, MEAN, **{file: {key: value}}))


def test_a_model_object_is_exported_without_a_pipeline_that_cannot_be(tmp_path):
    source = checkpoint(tmp_path / "source", tiny_bert(), MEAN, ("Router", {}))
    report = export_pretrained(hf.AutoModel.from_pretrained(source), tmp_path / "out", check=False)
    assert [left.kind for left in report.left] == ["Pooling", "Router"]
    with pytest.raises(ValueError, match=r"cannot encode texts, as .* module Router"):
        Encoder(tmp_path / "out", [CPU])


def test_a_pooled_language_model_is_an_encoder(tmp_path):
    model = tiny_bert(hf.Qwen3ForCausalLM, num_key_value_heads=2, head_dim=8, max_position_embeddings=40)
    source = checkpoint(tmp_path / "source", model, ("Pooling", {"pooling_mode": "lasttoken"}))
    tokenizer = letter_tokenizer(padding_side="left", truncation_side="left")
    export_pretrained(source, tmp_path / "out", tokenizer=tokenizer, check=False)
    manifest = json.loads((tmp_path / "out" / "ortops.json").read_text())
    assert (manifest["architecture"], manifest["encoder"]["max_seq_length"]) == ("Qwen3Model", 40)
    texts = ["a b", "kernels", "long " * 20 + "end"]
    expected = torch.stack([y[-1] for y in eager_outputs(model.model, tokenizer, texts, 40)])
    torch.testing.assert_close(torch.from_numpy(Encoder(tmp_path / "out", [CPU]).embed(texts)), expected)
