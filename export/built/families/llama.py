"""Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

import torch

from ortops.export.built.description import Decoder, Layer, SelfAttention
from ortops.export.built.families.configs import windows_of
from ortops.export.built.families.modules import activation_name, linear, norm
from ortops.export.built.families.rotary import rotary_tables


def llama_layer(block: Any, window: int | None) -> Layer:
    own, mlp = block.self_attn, block.mlp
    attention = SelfAttention(
        linear(own.q_proj, own.k_proj, own.v_proj),
        linear(own.o_proj),
        own.q_proj.weight.shape[0] // own.head_dim,
        own.k_proj.weight.shape[0] // own.head_dim,
        own.head_dim,
        own.scaling,
        window=window,
        softcap=getattr(own, "attn_logit_softcapping", None),
        qk_norms=(norm(own.q_norm), norm(own.k_norm)) if hasattr(own, "q_norm") else None,
    )
    up = linear(mlp.gate_proj, mlp.up_proj, activation=activation_name(mlp.act_fn))
    first = None if isinstance(block.input_layernorm, torch.nn.Identity) else norm(block.input_layernorm)
    return Layer(first, attention, norm(block.post_attention_layernorm), up, linear(mlp.down_proj))


def describe(model: Any) -> Decoder:
    body, config = model.model, model.config
    layers = list(map(llama_layer, body.layers, windows_of(config, len(body.layers))))
    rotary = rotary_tables(body.rotary_emb, config)
    head = linear(model.lm_head)
    return Decoder(body.embed_tokens.weight, layers, norm(body.norm), head, len(rotary[0]), rotary=rotary)
