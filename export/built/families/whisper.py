"""Whisper's decoder."""

from typing import Any

from ortops.export.built.description import CrossAttention, Decoder, Layer, SelfAttention
from ortops.export.built.families.modules import activation_name, linear, norm


def describe(model: Any) -> Decoder:
    body, heads, layers = model.model.decoder, model.config.decoder_attention_heads, []
    for block in body.layers:
        own, other = block.self_attn, block.encoder_attn
        qkv, kv = linear(own.q_proj, own.k_proj, own.v_proj), linear(other.k_proj, other.v_proj)
        attention = SelfAttention(qkv, linear(own.out_proj), heads, heads, own.head_dim, own.scaling)
        cross = CrossAttention(
            norm(block.encoder_attn_layer_norm), linear(other.q_proj), kv, linear(other.out_proj)
        )
        up, down = linear(block.fc1, activation=activation_name(block.activation_fn)), linear(block.fc2)
        layers.append(
            Layer(norm(block.self_attn_layer_norm), attention, norm(block.final_layer_norm), up, down, cross)
        )
    head, table = linear(model.proj_out), body.embed_positions.weight
    return Decoder(
        body.embed_tokens.weight, layers, norm(body.layer_norm), head, len(table), position_table=table
    )
