"""LoRA adapters are merged to what PEFT's own forward pass computes, or refused by name."""

import copy
import json
import sys

import pytest
import safetensors.torch
import torch
import transformers as hf

from ortops import Generator
from ortops.cli import main
from ortops.export import export_pretrained
from ortops.export.options import Options
from ortops.export.pretrained.loading import load
from ortops.runtime.environment import CPU
from tests.support.decoders import build, byte_tokenizer, eager_tokens, token_lists
from tests.support.harness import open_session
from tests.support.models import ONE_LAYER

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's advice

QUICK = {"check": False, "verbose": False}
IDS = torch.tensor([[5, 17, 3, 60, 8, 41, 17, 96]])
ATTENTION = ["q_proj", "v_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora(**settings):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | settings)


def trained(model):
    with torch.no_grad():
        for x in {x: None for x in model.parameters() if x.requires_grad}:
            x.add_(0.1 * torch.randn_like(x))
    return model.eval()


def adapted(base, **settings):
    return trained(peft.get_peft_model(base, lora(**settings)))


def saved_base(tmp_path, model):
    model.save_pretrained(tmp_path / "base")
    model.name_or_path = model.config.name_or_path = str(tmp_path / "base")
    return model


def saved_adapter(tmp_path, model, **changes):
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes), "utf-8-sig")
    return file.parent


def loaded(source, **options):
    fixed = {"fused": True, "tolerance": None, "pack_tokens": None, "quantization": None}
    return load(source, Options(**QUICK, **fixed, **options))


@torch.no_grad()
def logits(model):
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, **inputs)[0]


def assert_merged(source, reference, **options):
    merged = loaded(source, **options).model
    merged.config._attn_implementation = reference.config._attn_implementation  # sdpa may lack a softcap
    assert not any(type(module).__module__.startswith("peft") for module in merged.modules())
    torch.testing.assert_close(logits(merged), logits(reference), rtol=1e-4, atol=1e-4)


def state_of(model):
    tensors = model.state_dict(keep_vars=True).items()
    values = [(name, id(x), x.requires_grad, x.tolist()) for name, x in tensors]
    return values, repr(model), model.config.to_dict(), logits(model).tolist()


def assert_refused(tmp_path, source, message, **options):
    with pytest.raises(ValueError, match=message):
        export_pretrained(source, tmp_path / "out", **QUICK, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.3}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "o_proj"]}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 20}, "layers_to_transform": 1}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("llama_biased", {"bias": "all", "lora_bias": True}),
        (
            "llama_biased",
            {"target_modules": ["embed_tokens"]},
        ),  # its output layer is tied, and stays as it is
        ("llama_biased", {"target_modules": ["lm_head"]}),
        ("llama_biased", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama_biased", {"modules_to_save": ["embed_tokens"]}),
        ("llama_biased", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama_biased", {"trainable_token_indices": [5, 17]}),
        ("gemma2", {"target_modules": ["embed_tokens", "up_proj"]}),  # which scales its embedding
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
        ("qwen3_moe", {"target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
        ("gpt_oss", {"target_parameters": EXPERTS}),
        ("t5", {"target_modules": ["q", "k", "wo"], "task_type": "SEQ_2_SEQ_LM"}),
    ],
)
def test_an_adapter_is_merged_from_an_object_and_from_a_folder(tmp_path, name, settings):
    base = saved_base(tmp_path, build(name))
    model = adapted(copy.deepcopy(base), **settings)
    assert not torch.allclose(logits(model), logits(base), atol=1e-2)
    folder, before = saved_adapter(tmp_path, model), (state_of(model), state_of(base))
    assert_merged(model, model)
    assert_merged(folder, model)
    assert_merged(base, model, adapter=folder)
    assert (state_of(model), state_of(base)) == before


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama_biased", {"target_modules": ["embed_tokens", "k_proj"]}),
        ("mixtral", {"target_parameters": EXPERTS}),
    ],
)
def test_the_export_generates_as_peft_does(tmp_path, name, settings):
    model = adapted(saved_base(tmp_path, build(name)), **settings)
    folder = saved_adapter(tmp_path, model, base_model_name_or_path=None)
    assert main(["export", str(tmp_path / "base"), str(tmp_path / "named"), "--adapter", str(folder)]) == 0
    export_pretrained(model, tmp_path / "object", **QUICK)
    (prompt,) = token_lists(14)
    expected = eager_tokens(model.get_base_model(), prompt, 8)
    assert expected != eager_tokens(build(name), prompt, 8)
    for export in ("named", "object"):
        assert Generator(tmp_path / export, [CPU]).generate([prompt], 8) == [expected]


@pytest.mark.gpu
def test_a_peft_model_on_the_gpu(tmp_path):
    model = adapted(build("llama_wide").cuda().half(), use_dora=True)
    assert export_pretrained(model, tmp_path, verbose=False).errors["logits"] < 1e-2
    ids = IDS.cuda()
    torch.testing.assert_close(loaded(model).model(ids).logits, model(ids).logits, rtol=0.03, atol=0.05)


def test_a_classifier_gets_its_head_and_labels_from_the_adapter(tmp_path):
    config = hf.BertConfig(**ONE_LAYER, vocab_size=99)
    hf.BertForPreTraining(config).save_pretrained(tmp_path / "base")
    base = hf.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    model = adapted(base, target_modules=["query", "value"], task_type="SEQ_CLS")
    report = export_pretrained(saved_adapter(tmp_path, model), tmp_path / "out", **QUICK)
    assert report.fused["Attention"] == 1
    feed = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
    (found,) = open_session(tmp_path / "out" / "model.onnx", "cpu").run(None, feed)
    torch.testing.assert_close(torch.as_tensor(found), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "task"), [(hf.BertModel, "FEATURE_EXTRACTION"), (hf.BertModel, None), (hf.BertForMaskedLM, None)]
)
def test_an_encoder_of_a_pretraining_checkpoint(tmp_path, kind, task):
    hf.BertForMaskedLM(hf.BertConfig(**ONE_LAYER, vocab_size=99)).save_pretrained(tmp_path / "base")
    model = adapted(
        kind.from_pretrained(tmp_path / "base"), target_modules=["query", "value"], task_type=task
    )
    assert_merged(saved_adapter(tmp_path, model), model.get_base_model().base_model)


def test_a_convolution():
    sizes = {"image_size": 16, "patch_size": 8}
    base = hf.ViTModel(hf.ViTConfig(**ONE_LAYER, **sizes))
    model, x = adapted(base, target_modules=["projection"], task_type=None), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(loaded(model).model(x)[0], model(x)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use_dora", [False, True])
def test_several_disabled_and_merged_adapters_count_as_in_peft(use_dora):
    model = adapted(build("llama"), use_dora=use_dora)
    model.add_adapter("second", lora(target_modules=["q_proj", "up_proj"], use_dora=use_dora))
    model.add_adapter("unused", lora(init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    assert_merged(trained(model), model)
    with model.disable_adapter():
        assert_merged(model, build("llama"))
    model.merge_adapter(["second"])
    assert_merged(model, model)
    model.base_model.disable_adapter_layers()
    assert_merged(model, build("llama"))
    assert model.base_model.model.model.layers[0].mlp.up_proj.merged


def test_an_adapter_that_transformers_added():
    model = build("llama")
    model.add_adapter(lora(modules_to_save=["lm_head"]))
    assert_merged(trained(model), model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_weight_is_merged_in_fp32_and_rounded_once(tmp_path, dtype):
    model = adapted(saved_base(tmp_path, build("llama").bfloat16()))
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    exact = layer.weight.float() + layer.lora_B.default.weight @ layer.lora_A.default.weight * 1.5
    for source in (model, saved_adapter(tmp_path, model)):
        merged = loaded(source, dtype=dtype).model
        assert {x.dtype for x in merged.parameters()} == {dtype} == {merged.config.dtype}
        assert torch.equal(merged.model.layers[0].self_attn.q_proj.weight, exact.to(dtype))


@pytest.mark.parametrize("name", ["llama", "llama_biased"])
def test_added_tokens_come_with_the_adapters_tokenizer_and_settings(tmp_path, name):
    base, tokenizer = saved_base(tmp_path, build(name, vocab_size=259)), byte_tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    unresized = saved_adapter(tmp_path / "unresized", adapted(copy.deepcopy(base)))
    assert len(loaded(unresized).tokenizer) == 259
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(unresized)
    assert_refused(tmp_path, unresized, "has 260 tokens, and the model has embeddings for 259")

    base.resize_token_embeddings(264, mean_resizing=False)
    model = adapted(base)
    folder = saved_adapter(tmp_path, model)
    assert_refused(tmp_path, folder, "264 token embeddings.*save the adapter's tokenizer in .*tokenizer=")
    tokenizer.save_pretrained(folder)
    hf.GenerationConfig(eos_token_id=259).save_pretrained(folder)
    assert_merged(folder, model)
    source = loaded(folder)
    assert source.tokenizer.encode("<tool>") == [source.model.generation_config.eos_token_id]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama_biased", {"modules_to_save": ["lm_head"]}),
        ("llama_biased", {"trainable_token_indices": [5, 100]}),
    ],
)
def test_added_tokens_that_were_trained_are_saved_twice(tmp_path, name, settings):
    base = saved_base(tmp_path, build(name))
    base.resize_token_embeddings(104, mean_resizing=False)
    model = adapted(base, **settings)
    folder = saved_adapter(tmp_path, model)
    assert_merged(folder, model)
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    (twin,) = (key for key in tensors if "lm_head.modules" in key or "lm_head.token_adapter.train" in key)
    safetensors.torch.save_file(tensors | {twin: tensors[twin] + 1}, file)
    assert_refused(tmp_path, folder, "unexpected adapter keys.*lm_head")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "of the type IA3, and only LORA.*merge_and_unload"),
        ({"alora_invocation_tokens": [5]}, r"alora_invocation_tokens=\[5\], which is not merged"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication="),
        ({"of_a_later_release": 2}, "of_a_later_release=2"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa', so it may be for other weights"),
        ({"base_model_name_or_path": None}, "names no base_model_name_or_path.*--adapter"),
        (
            {"base_model_name_or_path": "/no/such/folder"},
            "adapts /no/such/folder, which is no model.*--adapter",
        ),
        ({"r": 3}, "does not fit this LlamaForCausalLM.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "does not fit.*unexpected adapter keys.*v_proj"),
        ({"target_modules": [*ATTENTION, "o_proj"]}, "does not fit.*missing adapter keys.*o_proj"),
        ({"modules_to_save": ["lm_head"]}, "does not fit.*lm_head"),
        ({"task_type": "SEQ_CLS"}, "lacks 1 weights of LlamaForSequenceClassification, such as score.weight"),
    ],
)
def test_a_saved_adapter_that_cannot_be_merged_is_refused(tmp_path, changes, message):
    model = adapted(saved_base(tmp_path, build("llama")))
    assert_refused(tmp_path, saved_adapter(tmp_path, model, **changes), message)


def test_a_folder_that_is_not_just_a_sound_adapter_is_refused(tmp_path):
    base = saved_base(tmp_path, build("llama"))
    folder = saved_adapter(tmp_path, adapted(copy.deepcopy(base)))
    assert_refused(tmp_path, base, "is not a PEFT adapter", adapter=tmp_path / "base")
    assert_refused(tmp_path, folder, "cannot be the base of another", adapter=folder)
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(tensors | {"base_model.model.v_head.weight": torch.ones(3)}, file)
    assert_refused(tmp_path, folder, "unexpected adapter keys.*v_head")
    safetensors.torch.save_file({name: x * torch.nan for name, x in tensors.items()}, file)
    assert_refused(tmp_path, folder, "q_proj is not finite with its adapter merged")
    base.save_pretrained(folder)
    assert_refused(tmp_path, folder, "both a whole model and an adapter")
    file.write_bytes(file.read_bytes()[:-9])
    assert_refused(tmp_path, base, "adapter_model.safetensors is damaged or cut short", adapter=folder)
    file.unlink()
    assert_refused(tmp_path, base, "lacks the adapter's weights", adapter=folder)


def test_an_object_that_cannot_be_merged_is_refused(tmp_path):
    prompt = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    assert_refused(tmp_path, peft.get_peft_model(build("llama"), prompt), "of the type PROMPT_TUNING")
    assert_refused(tmp_path, adapted(build("llama"), lora_bias=True), "q_proj has no bias to merge")
    model = adapted(build("llama"))
    layer = model.get_base_model().model.layers[1].self_attn.v_proj
    for module in (model, layer, layer.base_layer, layer.lora_A.default):
        with module.register_forward_hook(lambda *_: None):
            assert_refused(tmp_path, model, "has the forward hook <lambda>")
    layer.forward = layer.base_layer.forward
    assert_refused(tmp_path, model, "v_proj has a forward of its own")


def test_accelerates_wrappers_do_not_lead_back_to_the_unmerged_model():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    base = build("llama")
    for module in list(base.modules()):
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    model = adapted(base)
    expected, merged = logits(model), loaded(torch.compile(model)).model
    with model.disable_adapter():
        torch.testing.assert_close(logits(merged), expected, rtol=1e-4, atol=1e-4)


def test_without_peft_the_error_names_the_extra(tmp_path, monkeypatch):
    folder = saved_adapter(tmp_path, adapted(saved_base(tmp_path, build("llama"))))
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(RuntimeError, match=r"needs peft: install ortops with its \[lora\] extra"):
        export_pretrained(folder, tmp_path / "out")
