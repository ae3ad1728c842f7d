"""SmolLM3: a Llama in which some layers have no RoPE."""

from typing import Any

from ortops.export.built.description import Decoder, Layer, Rotary
from ortops.export.built.families import llama
from ortops.export.built.families.registry import family


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    return llama.layer(block, window, rope if block.self_attn.use_rope else None)


@family("SmolLM3ForCausalLM", follows=f"{llama.SETTINGS} no_rope_layers no_rope_layer_interval")
def describe(model: Any) -> Decoder:
    return llama.decoder(model, _layer)
