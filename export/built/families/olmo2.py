"""OLMo 2: a Llama with its norms after each block instead, and QK-norm over all heads at once."""

from typing import Any

from ortops.export.built.description import Decoder, Layer, Rotary
from ortops.export.built.families import llama
from ortops.export.built.families.modules import norm
from ortops.export.built.families.registry import family


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    after = norm(block.post_attention_layernorm), norm(block.post_feedforward_layernorm)
    attention = llama.attention(block.self_attn, window, rope)
    return Layer(None, attention, None, llama.gated_mlp(block.mlp), output_norms=after)


@family("Olmo2ForCausalLM", follows=llama.SETTINGS)
def describe(model: Any) -> Decoder:
    return llama.decoder(model, _layer)
