"""Gemma scales its embedding. Gemma 2 adds norms after each block, and softcaps. Gemma 3 has two RoPEs."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder, Layer, Rotary
from ortops.export.built.families import llama
from ortops.export.built.families.modules import norm
from ortops.export.built.families.registry import family
from ortops.export.built.families.rotary import rotary

_LATER_SETTINGS = f"{llama.SETTINGS} hidden_activation query_pre_attn_scalar final_logit_softcapping"


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    return replace(
        llama.layer(block, window, rope),
        mlp_norm=norm(block.pre_feedforward_layernorm),
        output_norms=(norm(block.post_attention_layernorm), norm(block.post_feedforward_layernorm)),
    )


def _capped_layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    layer = _layer(block, window, rope)
    return replace(layer, attention=replace(layer.attention, softcap=block.self_attn.attn_logit_softcapping))


def _scaled(plain: Decoder, softcap: float | None = None) -> Decoder:
    return replace(plain, embedding_scale=plain.embedding.shape[1] ** 0.5, logit_softcap=softcap)


@family("GemmaForCausalLM", follows=llama.SETTINGS)
def describe(model: Any) -> Decoder:
    return _scaled(llama.decoder(model))


@family("Gemma2ForCausalLM", follows=f"{_LATER_SETTINGS} attn_logit_softcapping")
def describe_2(model: Any) -> Decoder:
    return _scaled(llama.decoder(model, _capped_layer), model.config.final_logit_softcapping)


# attn_logit_softcapping is refused: the config has it, and transformers' attention leaves it out.
@family("Gemma3ForCausalLM", follows=_LATER_SETTINGS)
def describe_3(model: Any) -> Decoder:
    kinds = model.config.layer_types
    ropes = {kind: rotary(model.model.rotary_emb, kind) for kind in set(kinds)}
    plain = llama.decoder(model, _layer, [ropes[kind] for kind in kinds])
    return _scaled(plain, model.config.final_logit_softcapping)
