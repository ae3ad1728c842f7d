"""Small random Hugging Face models of several families, for one forward pass."""

import torch
import transformers as hf

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
ONE_LAYER = SIZES | {"num_hidden_layers": 1}
TEXT = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**SIZES, **TEXT, "num_key_value_heads": 2, "head_dim": 8}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, **TEXT}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}  # below the tests' lengths
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1, **TEXT}
for part, heads in (("encoder", 4), ("decoder", 2)):
    WHISPER |= {f"{part}_layers": 2, f"{part}_attention_heads": heads, f"{part}_ffn_dim": 48}

# The model's class, the settings of its config, and the nodes that two layers of it must have.
FAMILIES = {
    "bert": (hf.BertModel, SIZES | TEXT, {"LayerNorm+residual": 4, "Linear+gelu": 2, "Linear": 7}),
    "llama": (hf.LlamaForCausalLM, DECODER, {"RMSNorm+residual": 4, "Linear+swiglu": 2, "Attention": 2}),
    "qwen3": (hf.Qwen3ForCausalLM, DECODER, {"RMSNorm+residual": 4, "RMSNorm": 1, "QKNormRoPE": 2}),
    "gemma2": (
        hf.Gemma2ForCausalLM,
        DECODER | {"sliding_window": 4},
        {"RMSNorm+residual": 4, "RMSNorm": 5, "Linear+geglu_tanh": 2},
    ),
    "gpt2": (
        hf.GPT2LMHeadModel,
        {"n_embd": 32, "n_layer": 2, "n_head": 4, **TEXT},
        {"LayerNorm+residual": 4, "Linear+gelu_tanh": 2, "Linear": 7},
    ),
    "roberta": (hf.RobertaModel, SIZES | TEXT, {"Linear": 7}),
    "distilbert": (
        hf.DistilBertModel,
        {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, **TEXT},
        {"Linear": 6},
    ),
    "t5": (hf.T5ForConditionalGeneration, T5, {"Linear+relu": 4, "Linear": 19}),
    "t5_encoder": (hf.T5EncoderModel, T5 | {"feed_forward_proj": "gated-gelu"}, {"Linear": 6}),
    "whisper": (hf.WhisperForConditionalGeneration, WHISPER, {"Linear": 19}),
    "vit": (hf.ViTModel, SIZES | {"image_size": 16, "patch_size": 8}, {"LayerNorm+residual": 4, "Linear": 8}),
}


def initialised(family, layers=2):
    """As transformers makes it. A second layer doubles a trace's time, and shows what layers share."""
    kind, settings, _ = FAMILIES[family]
    depths = {name: layers for name in settings if name.endswith(("_layer", "_layers"))}
    return kind(kind.config_class(**settings | depths)).eval()


def build(family, layers=2):
    """With random norm weights and biases too: ones and zeros would hide a mix-up."""
    model = initialised(family, layers).requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def inputs_for(session, dtype):
    mask = (torch.arange(19) < torch.tensor([[19], [11], [2], [16]])).long()
    ids = torch.randint(99, mask.shape)
    known = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": ids % 2,
        "decoder_input_ids": ids[:, :15],
    }
    known["pixel_values"] = torch.randn(5, 3, 16, 16).to(dtype)
    known["input_features"] = torch.randn(4, 8, 40).to(dtype)
    return {entry.name: known[entry.name] for entry in session.get_inputs()}
