"""Small random models of every family that generates, and what Hugging Face makes of their prompts."""

import copy

import tokenizers
import torch
import transformers as hf

from tests.support.models import T5, TEXT, WHISPER

LLAMA = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "max_position_embeddings": 256}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, **TEXT}
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # multiples of 64 take the kernel for few rows
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, **TEXT}
BLOOM = {"hidden_size": 48, "n_layer": 2, "n_head": 6, **TEXT}  # no power of two, for the slopes
EXPERTS = LLAMA | {"num_experts": 5, "num_experts_per_tok": 3}
QWEN_EXPERTS = EXPERTS | SLIDING | {"moe_intermediate_size": 40}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
NEOX = {key: value for key, value in LLAMA.items() if key not in ("num_key_value_heads", "head_dim")}
NEOX |= {"hidden_size": 64}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
SCALINGS = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": 64},
    "llama3": {"original_max_position_embeddings": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": {
        "original_max_position_embeddings": 128,
        "short_factor": [1.5] * 8,
        "long_factor": [4.0] * 8,
    },
}

# Each model's class, and the settings of its config.
MODELS = {
    "llama": (hf.LlamaForCausalLM, LLAMA),
    "llama_wide": (hf.LlamaForCausalLM, LLAMA | WIDE),
    "llama_biased": (
        hf.LlamaForCausalLM,
        LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    **{
        f"llama_{kind}": (
            hf.LlamaForCausalLM,
            LLAMA | {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **settings}},
        )
        for kind, settings in SCALINGS.items()
    },
    "mistral": (hf.MistralForCausalLM, LLAMA | {"sliding_window": 9}),
    "qwen2": (hf.Qwen2ForCausalLM, LLAMA | SLIDING),
    "qwen3": (hf.Qwen3ForCausalLM, LLAMA | SLIDING),
    "gemma2": (
        hf.Gemma2ForCausalLM,
        LLAMA
        | {
            "sliding_window": 9,
            "query_pre_attn_scalar": 8,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma": (hf.GemmaForCausalLM, LLAMA),
    "gemma3": (
        hf.Gemma3ForCausalLM,
        LLAMA
        | ALTERNATING
        | {
            "query_pre_attn_scalar": 24,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
            },
        },
    ),
    "phi3": (
        hf.Phi3ForCausalLM,
        LLAMA | {"sliding_window": 9, "partial_rotary_factor": 0.75},
    ),
    "granite": (
        hf.GraniteForCausalLM,
        LLAMA | MULTIPLIERS | {"logits_scaling": 1.5, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "granite4": (
        hf.GraniteMoeHybridForCausalLM,
        LLAMA
        | MULTIPLIERS
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0}
        | {"shared_intermediate_size": 56, "mamba_n_heads": 4},
    ),
    "olmo2": (hf.Olmo2ForCausalLM, LLAMA),
    "smollm3": (hf.SmolLM3ForCausalLM, LLAMA | SLIDING | {"no_rope_layer_interval": 2}),
    "ministral": (hf.MinistralForCausalLM, LLAMA | ALTERNATING),
    "gpt_neox": (hf.GPTNeoXForCausalLM, NEOX),
    "mixtral": (hf.MixtralForCausalLM, EXPERTS | {"intermediate_size": 80, "sliding_window": 9}),
    "qwen2_moe": (
        hf.Qwen2MoeForCausalLM,
        QWEN_EXPERTS | {"hidden_size": 64, "shared_expert_intermediate_size": 56},
    ),
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "gpt_oss": (
        hf.GptOssForCausalLM,
        EXPERTS
        | ALTERNATING
        | {
            "swiglu_limit": 1.5,  # which these weights pass
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "truncate": False}
            | SCALINGS["yarn"],
        },
    ),
    "gpt2": (hf.GPT2LMHeadModel, GPT2),
    "gpt2_wide": (hf.GPT2LMHeadModel, GPT2 | {"n_embd": 64}),
    "gpt2_by_layer": (
        hf.GPT2LMHeadModel,
        GPT2 | {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    ),
    "bloom": (hf.BloomForCausalLM, BLOOM),
    "bloom_post_norm": (hf.BloomForCausalLM, BLOOM | {"apply_residual_connection_post_layernorm": True}),
    "t5": (hf.T5ForConditionalGeneration, T5 | {"decoder_start_token_id": 0}),
    "t5_gated": (
        hf.T5ForConditionalGeneration,
        T5 | {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        WHISPER | {"begin_suppress_tokens": [2], "suppress_tokens": [*range(3, 40)]},
    ),
}
MIXTURES = [name for name, (_, settings) in MODELS.items() if "num_experts" in settings]
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def build(name, **changes):
    """With random norm weights and biases too: ones and zeros would hide a mix-up."""
    kind, settings = MODELS[name]
    torch.manual_seed(1)
    config = kind.config_class(**copy.deepcopy(settings | changes), attn_implementation="eager")
    model = kind(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.15 * torch.randn_like(parameter))
    return model


def byte_tokenizer():
    """259 tokens, so that a random model's text has broken characters too."""
    words = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    names = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **names)


def token_lists(*lengths):
    return [torch.randint(3, 99, (length,)).tolist() for length in lengths]


def prompts_for(model, *lengths):
    return (
        list(torch.randn(len(lengths), 8, 40))
        if model.config.model_type == "whisper"
        else token_lists(*lengths)
    )


def eager_logits(model, prompt, decoder_prompt=None):
    inputs = {model.main_input_name: torch.as_tensor(prompt)[None]}
    if decoder_prompt:
        inputs["decoder_input_ids"] = torch.tensor([decoder_prompt])
    return model(**inputs).logits[0]


def logit_error(actual, expected, may_reroute=False):
    """Relative. Where rounding gives some tokens other experts, it is that of the better half of the rows."""
    errors = torch.as_tensor(actual).float() - expected
    if may_reroute:
        return (errors.norm(dim=1) / expected.norm(dim=1)).median()
    return errors.norm() / expected.norm()


def eager_tokens(model, prompt, count, **options):
    """The new tokens of transformers' general loop, for one prompt."""
    given = torch.as_tensor(prompt)[None]
    mask = {} if given.is_floating_point() else {"attention_mask": torch.ones_like(given)}
    ids = hf.GenerationMixin.generate(model, given, **mask, max_new_tokens=count, do_sample=False, **options)[
        0
    ]
    return ids[1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
