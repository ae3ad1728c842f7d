"""T5's decoder."""

from typing import Any

import torch

from ortops.export.built.description import CrossAttention, Decoder, DenseMLP, Layer, SelfAttention
from ortops.export.built.families.modules import activation_name, linear, norm
from ortops.export.built.families.registry import family

_SETTINGS = """
    d_model d_kv d_ff num_layers num_decoder_layers num_heads feed_forward_proj layer_norm_epsilon
    relative_attention_num_buckets relative_attention_max_distance decoder_start_token_id
"""
_HARMLESS = "initializer_factor dropout_rate classifier_dropout"


def _distance_bias(attention: Any) -> torch.Tensor:
    """[heads, distances]. All further distances fall into the last bucket."""
    reach, buckets = attention.relative_attention_max_distance, attention.relative_attention_num_buckets
    if reach <= buckets // 2:
        raise ValueError(
            f"the model's relative_attention_max_distance is {reach}, which leaves long distances without a "
            f"bucket: it must be above half of relative_attention_num_buckets, {buckets}"
        )
    reach = max(reach, buckets)
    with torch.no_grad():
        bias: torch.Tensor = attention.compute_bias(1, reach + 1, past_seen_tokens=reach)
    return bias[0, :, 0].flip(1)


@family("T5ForConditionalGeneration", follows=_SETTINGS, harmless=_HARMLESS)
def describe(model: Any) -> Decoder:
    body, config = model.decoder, model.config
    heads, layers = config.num_heads, []
    for first, second, third in (block.layer for block in body.block):
        own, other, mlp = first.SelfAttention, second.EncDecAttention, third.DenseReluDense
        attention = SelfAttention(linear(own.q, own.k, own.v), linear(own.o), heads, heads, config.d_kv, 1.0)
        cross = CrossAttention(
            norm(second.layer_norm), linear(other.q), linear(other.k, other.v), linear(other.o)
        )
        parts = (mlp.wi,) if hasattr(mlp, "wi") else (mlp.wi_0, mlp.wi_1)
        dense = DenseMLP(linear(*parts, activation=activation_name(mlp.act)), linear(mlp.wo))
        layers.append(Layer(norm(first.layer_norm), attention, norm(third.layer_norm), dense, cross))

    bias = _distance_bias(body.block[0].layer[0].SelfAttention)
    final = norm(body.final_layer_norm, config.d_model**-0.5 if config.scale_decoder_outputs else 1.0)
    head = linear(model.lm_head)
    return Decoder(body.embed_tokens.weight, layers, final, head, None, distance_bias=bias)
