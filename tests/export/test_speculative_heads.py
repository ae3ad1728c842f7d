"""Reading, writing and exporting draft heads."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from examples import train_head
from ortops import Generator
from ortops.export import EagleHead, ParityError, export_pretrained
from tests.support.decoders import build, byte_tokenizer, eager_tokens, token_lists
from tests.support.heads import LAYOUTS, VARIANTS, Checkpoint


@pytest.fixture(scope="module")
def model():
    return build("llama", num_hidden_layers=5)


@pytest.mark.parametrize("layout", [*LAYOUTS, *VARIANTS])
def test_speculative_layouts_load_and_save(model, tmp_path, layout):
    checkpoint, (ids,) = Checkpoint(model, layout), token_lists(20)
    expected = checkpoint.run(checkpoint.features(ids[:-1]), ids[1:])
    states = model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
    EagleHead.from_pretrained(checkpoint.save(tmp_path / "given")).save_pretrained(tmp_path / "saved")
    for name in ("given", "saved"):
        head = EagleHead.from_pretrained(tmp_path / name)
        results = head(model, head.features(model, states), torch.tensor([ids[1:]]))
        torch.testing.assert_close([x[0] for x in results], list(expected), rtol=1e-3, atol=1e-3)
    if layout != "speculators":
        torch.testing.assert_close(load_file(tmp_path / "saved" / "model.safetensors"), checkpoint.weights)


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"sliding_window": 512, "use_sliding_window": False, "max_window_layers": 28}, None),
        ({"sliding_window": 512, "use_sliding_window": True, "max_window_layers": 28}, None),
        ({"sliding_window": 512, "use_sliding_window": True}, 512),
        ({"sliding_window": 512, "layer_types": ["full_attention"]}, None),
        ({"sliding_window": 512, "layer_types": ["sliding_attention"]}, 512),
        (
            {"sliding_window": None, "rope_scaling": None, "quantization_config": None, "norm_output": False},
            None,
        ),
        (
            {
                "architectures": ["Eagle3Speculator"],
                "auto_map": {},
                "speculators_config": {"algorithm": "eagle3"},
            },
            None,
        ),
        (
            {
                "speculators_model_type": "eagle3",
                "speculators_version": "0.3.0",
                "embed_requires_grad": False,
            },
            None,
        ),
        (
            {
                "eagle_config": {
                    "use_aux_hidden_state": True,
                    "use_last_layernorm": True,
                    "parallel_draft_step": 1,
                }
            },
            None,
        ),
        (
            {"torch_dtype": "float16", "use_cache": True, "top_k": 50, "pruned_heads": {}, "pad_token_id": 0},
            None,
        ),
        (hf.LlamaConfig().to_dict(), None),
    ],
)
def test_speculative_ordinary_configs_load(model, tmp_path, settings, window):
    checkpoint = Checkpoint(model, "specforge")
    config = (
        settings | checkpoint.config | ({"eagle_config": x} if (x := settings.get("eagle_config")) else {})
    )
    (checkpoint.save(tmp_path) / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert EagleHead.from_pretrained(tmp_path).windows == [window]


def test_speculative_export_checks_the_head(model, tmp_path):
    class Negated(EagleHead):
        def forward(self, *arguments):
            hidden, logits = super().forward(*arguments)
            return hidden, -logits

    with pytest.raises(ParityError, match="draft logits differ"):
        export_pretrained(model, tmp_path / "out", draft=Negated.for_model(model), verbose=False)
    head = EagleHead.for_model(model)
    head.lm_head.register_forward_hook(lambda _module, _inputs, logits: -logits)
    with pytest.raises(ValueError, match=r"the draft head\.lm_head has a hook"):
        export_pretrained(model, tmp_path / "out", draft=head, check=False, verbose=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("layout", "name", "changes", "message"),
    [
        ("eagle", "llama", {"hidden_size": 64}, "a hidden size of 48, and the model's is 64"),
        ("eagle3", "llama", {"hidden_size": 64}, "a hidden size of 48, and the model's is 64"),
        ("eagle", "llama", {"vocab_size": 120}, "vocabulary of 99, and the model's is 120"),
        ("eagle3", "llama", {}, r"the layers \[2, 1, -1\], and the model has 0 to 1"),
        ("eagle", "llama", {"tie_last_hidden_states": False}, "tie_last_hidden_states=False"),
        ("eagle", "t5", {}, "the model has an encoder"),
    ],
)
def test_speculative_heads_that_do_not_fit(model, tmp_path, layout, name, changes, message):
    head = Checkpoint(model, layout).save(tmp_path / "head")
    with pytest.raises(ValueError, match=f"the draft head does not fit .*{message}"):
        export_pretrained(build(name, **changes), tmp_path / "out", draft=head, verbose=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        ({"fc.weight": None}, {}, "is not an EAGLE or EAGLE-3 head"),
        ({"norm.weight": None}, {}, "lacks norm.weight"),
        ({"midlayer.self_attn.q_norm.weight": torch.ones(16)}, {}, r"lacks .*k_norm\.weight"),
        ({"midlayer.self_attn.v_norm.weight": torch.ones(16)}, {}, "v_norm.weight, which is in no layout"),
        ({}, {"intermediate_size": 41}, r"has shape \[40, 48\], and its config asks for \[41, 48\]"),
        ({}, {"hidden_size": None}, "lacks the integer hidden_size"),
        ({}, {"num_attention_heads": 5}, "the draft head's config"),
        ({}, {"partial_rotary_factor": 1.5}, "partial_rotary_factor is 1.5, expected one number"),
        ({}, {"partial_rotary_factor": 1, "rope_parameters": {"partial_rotary_factor": 0.5}}, "is 1 and 0.5"),
        ({}, {"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section="),
        (
            {},
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64},
            "past 64 tokens",
        ),
        ({}, {"logit_scale": 0.5}, "logit_scale=0.5"),
        ({}, {"model_type": "gemma2"}, "model_type='gemma2'"),
        (
            {},
            {"attn_logit_softcapping": 50.0},
            "attn_logit_softcapping=50.0, a setting that ortops does not know",
        ),
        ({}, {"transformer_layer_config": {"qk_layernorm": True}}, "qk_layernorm=True"),
        ({}, {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ({}, {"layer_types": ["linear_attention"]}, "layer_types are"),
        ({}, {"sliding_window": 0}, "sliding_window is 0"),
        ({}, {"fc_norm": True}, r"lacks fc_norm\.0\.weight"),
        ({}, {"eagle_config": {"norm_before_fc": True}}, r"lacks input_norm\.weight"),
        ({}, {"fc_norm": True, "norm_before_fc": True}, "both fc_norm and norm_before_fc"),
        ({"input_norm.weight": torch.ones(144)}, {}, "input_norm.weight, which is in no layout"),
        ({"layers.0.hidden_norm.weight": torch.ones(48)}, {}, "both midlayer and layers.0"),
        ({"d2t": None}, {}, "74 tokens and no d2t"),
        ({"d2t": torch.full([74], 26)}, {}, "d2t leads outside"),
    ],
)
def test_speculative_checkpoints_that_are_refused(model, tmp_path, weights, config, message):
    head = Checkpoint(model, "eagle3")
    head.weights = {name: x for name, x in (head.weights | weights).items() if x is not None}
    head.config |= config
    with pytest.raises(ValueError, match=message):
        export_pretrained(model, tmp_path / "out", draft=head.save(tmp_path / "head"), verbose=False)


@pytest.mark.parametrize(
    ("layout", "file"), [("eagle", "pytorch_model.bin"), ("specforge", "model.safetensors")]
)
def test_speculative_head_files_that_are_damaged(model, tmp_path, layout, file):
    folder = Checkpoint(model, layout).save(tmp_path / "head")
    with pytest.raises(ValueError, match="without a cache"):
        export_pretrained(model, tmp_path / "out", cache=False, draft=folder, verbose=False)
    for content in ((folder / file).read_bytes()[:-99], b"", b"version https"):
        (folder / file).write_bytes(content)
        with pytest.raises(ValueError, match=f"{file} is damaged"):
            EagleHead.from_pretrained(folder)
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors or pytorch_model\.bin"):
        EagleHead.from_pretrained(folder)
    (folder / "config.json").write_text("[")
    with pytest.raises(ValueError, match="is not the config of a draft head"):
        EagleHead.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        EagleHead.from_pretrained(tmp_path / "absent")


@pytest.fixture
def a_step_each_second(monkeypatch):
    """The trainer goes by the clock, so its result would depend on the machine's speed."""
    monkeypatch.setattr(train_head, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_speculative_trainer_saves_a_head_that_fits(tmp_path, monkeypatch, a_step_each_second):
    tokenizer = byte_tokenizer()
    model = build("llama", vocab_size=len(tokenizer), eos_token_id=None)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("A head learns from its model. " * 9)
    arguments = [
        tmp_path / "model",
        tmp_path / "head",
        "--text",
        tmp_path / "text.txt",
        "--seconds",
        5,
        "--length",
        40,
    ]
    monkeypatch.setattr(sys, "argv", ["train_head.py", *map(str, arguments)])
    train_head.main()
    EagleHead.from_pretrained(tmp_path / "head").require_fit(model)
    with pytest.raises(SystemExit):  # which would overwrite it
        train_head.main()


def test_speculative_trainer_teaches_a_head_to_draft(tmp_path, a_step_each_second):
    model = build("llama", vocab_size=259, eos_token_id=None)
    (prompt,) = token_lists(5)
    text = torch.tensor(prompt + eager_tokens(model, prompt, 40))
    export_pretrained(
        model, tmp_path / "out", draft=train_head.train_head(model, text, (1, 45), 300), verbose=False
    )
    generator = Generator(tmp_path / "out")
    assert generator.generate([prompt], 36, tree=[[0, 1, 2, 3, 4]]) == [text[5:41].tolist()]
    assert generator.statistics.tokens_per_round > 3
