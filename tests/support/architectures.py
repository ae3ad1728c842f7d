"""Small random models of many transformers families, of which none has an adapter but BERT's kin."""

import torch
import transformers as hf

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96}
IDS = {"vocab_size": 99, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXT = SIZES | IDS
GQA = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
IMAGE = SIZES | {"image_size": 16, "patch_size": 4}
LOCAL_AND_GLOBAL = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MODERNBERT = {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 16, "global_attn_every_n_layers": 2}
GPT_NEO = {"attention_types": [[["global", "local"], 1]], "window_size": 12, "max_position_embeddings": 128}

# The settings of two layers, and a layer's nodes: ours, and standard ones.
ARCHITECTURES = {
    "ModernBertModel": (TEXT | MODERNBERT, 8, 0),
    "Qwen3Model": (GQA, 8, 0),
    "MPNetModel": (TEXT, 7, 0),
    "XLMRobertaModel": (TEXT, 7, 0),
    "Dinov2Model": (IMAGE, 7, 0),
    "CLIPVisionModel": (IMAGE, 7, 0),
    "Gemma3TextModel": (GQA | LOCAL_AND_GLOBAL | {"use_bidirectional_attention": True}, 10, 0),
    "GPTNeoXModel": (TEXT, 8, 1),
    "GPTJModel": (IDS | {"n_embd": 64, "n_head": 4, "rotary_dim": 8}, 7, 1),
    "GPTNeoModel": (TEXT | GPT_NEO, 7, 0),
    "GraniteModel": (GQA | {"residual_multiplier": 0.22, "attention_multiplier": 0.1}, 8, 0),
    "Olmo2Model": (GQA, 13, 2),
    "BloomModel": (IDS | {"hidden_size": 64, "n_head": 4}, 7, 0),
    "OPTModel": (TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 64}, 7, 0),
    "DINOv3ViTModel": (IMAGE, 8, 0),
}


def build(name):
    """With random norm weights and biases too: ones and zeros would hide a mix-up."""
    kind = getattr(hf, name)
    model = (
        kind(kind.config_class(**ARCHITECTURES[name][0], num_hidden_layers=2)).eval().requires_grad_(False)
    )
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model
