"""Granite: a Llama with multipliers on its embedding, its scores, each block's result and its logits."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder, Layer, Rotary
from ortops.export.built.families import llama
from ortops.export.built.families.registry import family

_MULTIPLIERS = "embedding_multiplier attention_multiplier residual_multiplier logits_scaling"


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    mlp, factor = llama.gated_mlp(block.mlp), block.residual_multiplier
    layer = llama.layer(block, window, rope, replace(mlp, down=replace(mlp.down, factor=factor)))
    return replace(layer, attention=replace(layer.attention, out=replace(layer.attention.out, factor=factor)))


@family("GraniteForCausalLM", follows=f"{llama.SETTINGS} {_MULTIPLIERS}")
def describe(model: Any) -> Decoder:
    plain = llama.decoder(model, _layer)
    head = replace(plain.head, factor=1 / model.config.logits_scaling)
    return replace(plain, embedding_scale=model.model.embedding_multiplier, head=head)
