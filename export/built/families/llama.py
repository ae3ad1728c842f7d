"""Llama, and the models whose modules have the same names and the same work."""

from collections.abc import Callable
from typing import Any

import torch

from ortops.export.built.description import Decoder, DenseMLP, Layer, MoE, Rotary, SelfAttention
from ortops.export.built.families.configs import windows_of
from ortops.export.built.families.modules import activation_name, linear, norm
from ortops.export.built.families.registry import family
from ortops.export.built.families.rotary import rotary, rotary_length

SETTINGS = """
    hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers head_dim
    hidden_act rms_norm_eps attention_bias mlp_bias max_position_embeddings rope_parameters sliding_window
    use_sliding_window max_window_layers layer_types
"""


def attention(own: Any, window: int | None, rope: Rotary | None) -> SelfAttention:
    return SelfAttention(
        linear(own.q_proj, own.k_proj, own.v_proj),
        linear(own.o_proj),
        own.q_proj.weight.shape[0] // own.head_dim,
        own.k_proj.weight.shape[0] // own.head_dim,
        own.head_dim,
        own.scaling,
        window=window,
        rotary=rope,
        qk_norms=(norm(own.q_norm), norm(own.k_norm)) if hasattr(own, "q_norm") else None,
    )


def gated_mlp(mlp: Any) -> DenseMLP:
    up = linear(mlp.gate_proj, mlp.up_proj, activation=activation_name(mlp.act_fn))
    return DenseMLP(up, linear(mlp.down_proj))


def layer(block: Any, window: int | None, rope: Rotary | None, mlp: DenseMLP | MoE | None = None) -> Layer:
    first = None if isinstance(block.input_layernorm, torch.nn.Identity) else norm(block.input_layernorm)
    own = attention(block.self_attn, window, rope)
    return Layer(first, own, norm(block.post_attention_layernorm), mlp or gated_mlp(block.mlp))


def decoder(
    model: Any,
    layer_of: Callable[[Any, int | None, Rotary], Layer] = layer,
    rotaries: list[Rotary] | None = None,
    partial_rotary: bool = False,
) -> Decoder:
    """`layer_of` gets each block, its window and its RoPE."""
    body, config, count = model.model, model.config, len(model.model.layers)
    rotaries = rotaries or [rotary(body.rotary_emb)] * count
    layers = list(map(layer_of, body.layers, windows_of(config, count), rotaries))
    if not partial_rotary and any(own.attention.head_order() is not None for own in layers):
        raise ValueError(f"{type(model).__name__} rotates a part of each head, expected all of it")
    head = linear(model.lm_head)
    return Decoder(body.embed_tokens.weight, layers, norm(body.norm), head, rotary_length(config))


@family(
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MinistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    follows=SETTINGS,
    harmless="pretraining_tp",
)
def describe(model: Any) -> Decoder:
    return decoder(model)
