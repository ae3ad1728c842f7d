"""All that changes a Hugging Face model's result is exported, or refused by name."""

import inspect
import json
import logging
import types

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn

from ortops import Generator
from ortops.cli import main
from ortops.export import export_pretrained
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.model import load_model
from ortops.export.pretrained.tokenizer import find_tokenizer
from ortops.runtime.environment import CPU
from tests.support.decoders import TEMPLATE, build, byte_tokenizer, eager_tokens, prompts_for, token_lists
from tests.support.harness import open_session
from tests.support.models import ONE_LAYER

QUICK = {"check": False, "verbose": False}


def encoder(kind=hf.BertModel, **options):
    return kind(kind.config_class(**ONE_LAYER, vocab_size=99, **options)).eval()


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes, indent=2))


def saved(tmp_path, model, tensors=(), **config):
    """With further tensors, and changes to its config."""
    folder = tmp_path / "source"
    model.save_pretrained(folder)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    weights |= {name: torch.ones(4) for name in tensors}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    update_json(folder / "config.json", **config)
    return folder


def assert_refused(tmp_path, source, message, **options):
    with pytest.raises(ValueError, match=message):
        export_pretrained(source, tmp_path / "out", **QUICK, **options)
    assert not (tmp_path / "out").exists()


def assert_generates_as(model, tmp_path, source=None):
    export_pretrained(model if source is None else source, tmp_path / "out", **QUICK)
    prompts = prompts_for(model, 14)
    assert Generator(tmp_path / "out", [CPU]).generate(prompts, 6) == [eager_tokens(model, prompts[0], 6)]


def loaded(folder):
    return load_model(Checkpoint(str(folder), True), None, lambda kind: kind.can_generate())[:2]


@pytest.mark.parametrize(
    ("make", "tensor", "config"),
    [
        (lambda: build("llama"), "model.layers.0.mlp.up_proj.weight_scale", {}),
        (lambda: build("llama"), "model.layers.2.input_layernorm.weight", {}),
        (lambda: build("llama"), "v_head.summary.weight", {}),
        (encoder, "linear.weight", {}),
        (encoder, "linear.weight", {"architectures": ["HF_ColBERT"]}),
        (encoder, "cls.predictions.bias", {"architectures": ["SparseEncoder"]}),
        (encoder, "classifier.weight", {"architectures": None}),
        (lambda: encoder(hf.BertForMaskedLM), "bert.encoder.layer.0.output.dense.lora_A.weight", {}),
        (lambda: encoder(hf.BertForTokenClassification), "crf.transitions", {}),
    ],
)
def test_a_tensor_that_the_class_does_not_use_is_refused(tmp_path, make, tensor, config):
    assert_refused(
        tmp_path, saved(tmp_path, make(), [tensor], **config), f"does not use, such as .*{tensor[5:]}"
    )


@pytest.mark.parametrize(
    ("make", "tensors", "expected"),
    [
        (lambda: encoder(hf.BertForPreTraining), ["bert.embeddings.position_ids"], "BertModel"),
        (lambda: encoder(hf.RobertaForMaskedLM), [], "RobertaModel"),
        (lambda: encoder(hf.DistilBertForMaskedLM), [], "DistilBertModel"),
        (lambda: encoder(hf.ModernBertForMaskedLM, pad_token_id=0), [], "ModernBertModel"),
        (
            lambda: encoder(hf.BertForTokenClassification),
            ["bert.pooler.dense.weight", "cls.predictions.bias"],
            "BertForTokenClassification",
        ),
        (lambda: build("gpt2"), ["transformer.h.0.attn.masked_bias"], "GPT2LMHeadModel"),
        (lambda: build("llama"), ["model.layers.0.self_attn.rotary_emb.inv_freq"], "LlamaForCausalLM"),
    ],
)
def test_pretraining_heads_and_old_buffers_are_left_out(tmp_path, make, tensors, expected):
    source = make()
    model, left = loaded(saved(tmp_path, source, tensors))
    assert (type(model).__name__, left) == (expected, [])
    ids = torch.tensor(token_lists(5))
    torch.testing.assert_close(model.base_model(ids)[0], source.base_model(ids)[0])


def test_an_unknown_class_without_tensors_of_its_own_is_named(tmp_path):
    model, (left,) = loaded(saved(tmp_path, encoder(), architectures=["Retriever"]))
    assert (type(model), left.kind) == (hf.BertModel, "Retriever")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "declares FP8, and no weight is stored in that"),
        ({"auto_map": {"AutoModel": "own.Bidirectional"}}, "remote code .*own.Bidirectional"),
        ({"auto_map": {"AutoConfig": "own.Config"}, "model_type": "own"}, "remote code .*own.Config"),
        ({"vocab_size": 100}, r"of shape \[99, 48\], and its config.json gives \[100, 48\]"),
    ],
)
def test_a_config_of_another_model_is_refused(tmp_path, config, message):
    assert_refused(tmp_path, saved(tmp_path, build("llama"), **config), message)


def test_phi3s_own_code_is_that_of_transformers(tmp_path):
    own = {
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    }
    assert type(loaded(saved(tmp_path, build("phi3"), auto_map=own))[0]) is hf.Phi3ForCausalLM
    own["AutoModelForCausalLM"] = "modeling_phi3_v.Phi3VForCausalLM"
    assert_refused(tmp_path, saved(tmp_path, build("phi3"), auto_map=own), "remote code.*Phi3VForCausalLM")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("sentence_transformers.models.Dense", "Dense"),
        ("sentence_transformers.sparse_encoder.models.SpladePooling", "SpladePooling"),
        ("own_code.Pooling", "own_code.Pooling"),
    ],
)
def test_a_sentence_transformers_module_that_would_be_dropped_is_refused(tmp_path, kind, name):
    folder = saved(tmp_path, encoder())
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "1", "type": kind}]
    (folder / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
    assert_refused(tmp_path, folder, f"sentence-transformers module {name} ")
    if name == "Dense":
        report = export_pretrained(hf.AutoModel.from_pretrained(folder), tmp_path / "out", **QUICK)
        assert [left.kind for left in report.left] == ["Dense"]


def test_the_command_shows_transformers_warnings(tmp_path, capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert main(["export", str(saved(tmp_path, encoder(), ["linear.weight"])), str(tmp_path / "out")]) == 1
    assert "linear.weight" in capsys.readouterr().err and "linear.weight" in caplog.text


def test_a_mistral_with_layer_types_is_the_model_that_the_auto_class_loads(tmp_path):
    folder = saved(tmp_path, build("mistral"), layer_types=["full_attention", "sliding_attention"])
    assert_generates_as(hf.AutoModelForCausalLM.from_pretrained(folder), tmp_path, folder)
    export_pretrained(folder, tmp_path / "out", cache=False, **QUICK)
    ids = torch.tensor(token_lists(30))
    (logits,) = open_session(tmp_path / "out", "cpu").run(None, {"input_ids": ids, "attention_mask": ids**0})
    expected = hf.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "config", [{"layer_types": ["sliding_attention"] * 2}, {"model_type": "llama"}], ids=str
)
def test_a_remapped_checkpoint_generates_as_the_auto_class_does(tmp_path, config):
    folder = saved(tmp_path, build("mistral"), **config)
    if "model_type" in config:  # or the Llama's cache would keep to the window
        update_json(folder / "config.json", sliding_window=None)
    assert_generates_as(hf.AutoModelForCausalLM.from_pretrained(folder), tmp_path, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_byte_order_mark_are_read(tmp_path, encoding):
    folder, model = tmp_path / "source", build("llama", vocab_size=259)
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(folder, max_shard_size="100KB")
    byte_tokenizer().save_pretrained(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    export_pretrained(folder, tmp_path / "out", **QUICK)
    assert json.loads((tmp_path / "out" / "ortops.json").read_text())["generation"]["eos_token_ids"] == [2, 7]
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.chat_template, tokenizer.get_vocab()) == (TEMPLATE, byte_tokenizer().get_vocab())


def test_a_vocabulary_with_a_byte_order_mark_keeps_its_first_token(tmp_path):
    model, words = encoder(), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "kernel"]
    folder = saved(tmp_path, model)
    (folder / "vocab.txt").write_text("\n".join(words), "utf-8-sig")
    tokenizer = find_tokenizer(Checkpoint(str(folder), True), model)
    assert tokenizer.get_vocab() == {word: id for id, word in enumerate(words)}


@pytest.mark.parametrize(
    "file", ["generation_config.json", "config.json", "tokenizer_config.json", "tokenizer.json"]
)
def test_a_trailing_comma_is_an_error_with_its_file_and_line(tmp_path, file):
    folder = saved(tmp_path, build("llama", vocab_size=259))
    byte_tokenizer().save_pretrained(folder)
    (folder / file).write_text('{\n  "eos_token_id": [2, 7],}')
    assert_refused(tmp_path, folder, f"/{file} is not valid JSON .* line 2 column .*trailing comma")


def test_a_resized_model_needs_its_own_tokenizer(tmp_path):
    folder, tokenizer = saved(tmp_path, build("llama", vocab_size=272)), byte_tokenizer()  # padded beyond 259
    tokenizer.save_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    assert len(find_tokenizer(Checkpoint(str(folder), False), model)) == 259

    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer))
    assert_refused(tmp_path, model, "260 token embeddings, as after resize_token_embeddings.*tokenizer=")
    export_pretrained(model, tmp_path / "out", tokenizer=tokenizer, **QUICK)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out")("<tool>").input_ids == [259]


def test_a_tokenizer_that_is_remote_code_is_refused(tmp_path):
    folder = saved(tmp_path, build("llama"))
    update_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    assert_refused(tmp_path, folder, "auto_map in tokenizer_config.json.*tokenizer=")


def test_saved_sampling_settings_are_named_in_the_report(tmp_path):
    folder = saved(tmp_path, build("llama"))
    named = {"do_sample": True, "temperature": 0.6, "length_penalty": 1.1, "num_beams": 4}
    named |= {"max_new_tokens": 9, "encoder_no_repeat_ngram_size": 2, "chat_format": "chatml"}
    silent = {"top_p": 1.0, "min_length": 0, "cache_implementation": "static", "suppress_tokens": [4]}
    silent |= {
        "repetition_penalty": 1.1,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[5]],
        "min_new_tokens": 3,
    }
    (folder / "generation_config.json").write_text(json.dumps(named | silent))
    report = export_pretrained(folder, tmp_path / "out", **QUICK)
    assert report.unapplied == named and "num_beams=4" in str(report)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("forced_bos_token_id", 0),
        ("forced_eos_token_id", 2),
        ("sequence_bias", [[[5], 9.0]]),
        ("stop_strings", ["END"]),
        ("guidance_scale", 1.5),
        ("token_healing", True),
    ],
)
def test_any_other_setting_that_changes_the_text_is_refused(tmp_path, name, value):
    model = build("llama")
    setattr(model.generation_config, name, value)
    assert_refused(tmp_path, model, f"generation config has {name}=")


def test_a_whisper_with_other_features_is_refused(tmp_path):
    folder = saved(tmp_path, build("whisper"))
    hf.WhisperFeatureExtractor(feature_size=8, hop_length=320).save_pretrained(folder)
    assert_refused(tmp_path, folder, "hop_length=320")


class Doubled(hf.models.llama.modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def first(model):
    return model.model.layers[0]


# How a Llama is altered, by what its refusal says.
ALTERATIONS = {
    "lm_head has the forward hook": lambda m: m.lm_head.register_forward_hook(lambda _, __, y: y + 1),
    "layers.0 has the forward pre-hook": lambda m: first(m).register_forward_pre_hook(lambda _, x: x),
    "LlamaForCausalLM has the forward hook": lambda m: m.register_forward_hook(lambda *_: None),
    "mlp has a forward of its own": lambda m: setattr(first(m).mlp, "forward", torch.tanh),
    "0.mlp has a forward of its": lambda m: setattr(first(m).mlp, "forward", m.model.layers[1].mlp.forward),
    "has a generate of its own": lambda m: setattr(m, "generate", types.MethodType(print, m)),
    "model.norm is a .*Doubled": lambda m: setattr(m.model, "norm", Doubled(48)),
    "act_fn is a .*Softmax": lambda m: setattr(first(m).mlp, "act_fn", nn.Softmax(-1)),
    "lm_head has the added tensor scale": lambda m: m.lm_head.register_buffer("scale", torch.ones(1)),
    "0 has the added tensor gate": lambda m: setattr(first(m), "gate", nn.Parameter(torch.ones(1))),
    "v_head is an added Linear": lambda m: setattr(m, "v_head", nn.Linear(48, 1)),
    "layers.2 is a layer beyond": lambda m: m.model.layers.append(first(m)),
    "lm_head has a parametrization": lambda m: nn.utils.parametrizations.weight_norm(m.lm_head),
    "self_attn has is_causal=False": lambda m: setattr(first(m).self_attn, "is_causal", False),
    "other rotary frequencies": lambda m: m.model.rotary_emb.inv_freq.div_(2),
    "has a quantization_config": lambda m: setattr(m.config, "quantization_config", {"quant_method": "awq"}),
}


@pytest.mark.parametrize("message", ALTERATIONS)
def test_an_altered_decoder_is_refused_without_the_check(tmp_path, message):
    model = build("llama")
    ALTERATIONS[message](model)
    assert_refused(tmp_path, model, message)


def test_changes_outside_the_model_are_refused(tmp_path, monkeypatch):
    model, hooks = build("llama"), nn.modules.module
    for register in (hooks.register_module_forward_hook, hooks.register_module_forward_pre_hook):
        with register(lambda *_: None):
            assert_refused(tmp_path, model, "a global forward hook")
    with monkeypatch.context() as patch:
        patch.setattr(type(first(model).mlp), "forward", lambda _, x: x)
        assert_refused(tmp_path, model, "put into the class LlamaMLP")
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "own", lambda *_, **__: None)
    model.config._attn_implementation = "own"
    assert_refused(tmp_path, model, "attn_implementation 'own'")


def test_harmless_changes_to_a_decoder_are_exported(tmp_path):
    model = build("gpt2")
    model(torch.tensor(token_lists(3)), output_hidden_states=True)  # transformers then adds hooks of its own
    model.enable_input_require_grads()
    block = model.transformer.h[0]
    conv, block.mlp.c_fc = block.mlp.c_fc, nn.Linear(32, 128)
    block.mlp.c_fc.load_state_dict({"weight": conv.weight.t(), "bias": conv.bias})
    block.mlp.dropout, block.attn.forward, model.loss = nn.Identity(), block.attn.forward, nn.MSELoss()
    block.mlp.act = nn.ReLU()
    assert_generates_as(model, tmp_path, torch.compile(model))
    model.forward = torch.compile(model.forward)
    assert export_pretrained(model, tmp_path / "out", **QUICK).fused["PagedAttention"] == 2


def test_a_hook_in_the_traced_encoder_is_exported(tmp_path):
    model = build("t5")
    model.encoder.final_layer_norm.register_forward_hook(lambda _module, _inputs, y: -3 * y)
    assert_generates_as(model, tmp_path)
    model.decoder.final_layer_norm.register_forward_hook(lambda _module, _inputs, y: -3 * y)
    assert_refused(tmp_path / "next", model, "decoder.final_layer_norm has the forward hook")


def test_a_bias_that_a_decoders_head_lacks_is_refused(tmp_path):
    assert_refused(tmp_path, saved(tmp_path, build("llama"), ["lm_head.bias"]), "such as lm_head.bias")


def test_a_misnamed_architecture_is_named(tmp_path):
    source = saved(tmp_path, build("llama", tie_word_embeddings=False), architectures=["LLaMAForCausalLM"])
    assert_refused(tmp_path, source, "architectures in its config.json are .'LLaMAForCausalLM'.")


@pytest.mark.parametrize("name", ["sliding_window", "attention_chunk_size"])
def test_a_window_that_only_the_cache_applies_is_refused(tmp_path, name):
    assert_refused(tmp_path, saved(tmp_path, build("llama"), **{name: 16}), f"{name}=16, which this class's")


def test_a_model_after_mixed_precision_training_passes_its_check(tmp_path):
    model = build("llama").bfloat16().float()  # which rounds its RoPE frequencies
    bare = types.MethodType(inspect.unwrap(type(model).forward), model)  # as accelerate leaves it
    for forward in (torch.autocast("cpu", torch.bfloat16)(model.forward), bare):
        model.forward = forward
        assert export_pretrained(model, tmp_path, verbose=False).errors["logits"] < 1e-4
