"""Gemma 2: a Llama with norms after attention and the MLP, and softcaps."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder
from ortops.export.built.families import llama
from ortops.export.built.families.modules import norm


def describe(model: Any) -> Decoder:
    config = model.config
    plain = llama.describe(model)
    layers = [
        replace(
            layer,
            mlp_norm=norm(block.pre_feedforward_layernorm),
            output_norms=(norm(block.post_attention_layernorm), norm(block.post_feedforward_layernorm)),
        )
        for layer, block in zip(plain.layers, model.model.layers, strict=True)
    ]
    scale, softcap = config.hidden_size**0.5, config.final_logit_softcapping
    return replace(plain, layers=layers, embedding_scale=scale, logit_softcap=softcap)
