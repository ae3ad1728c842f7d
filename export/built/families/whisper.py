"""Whisper's decoder."""

from typing import Any

from ortops.export.built.description import CrossAttention, Decoder, DenseMLP, Layer, SelfAttention
from ortops.export.built.families.modules import activation_name, linear, norm
from ortops.export.built.families.registry import family

_SETTINGS = """
    d_model num_mel_bins encoder_layers decoder_layers encoder_attention_heads decoder_attention_heads
    encoder_ffn_dim decoder_ffn_dim activation_function max_source_positions max_target_positions
    decoder_start_token_id suppress_tokens begin_suppress_tokens
"""
# transformers never applies scale_embedding.
_HARMLESS = """
    scale_embedding init_std dropout activation_dropout encoder_layerdrop decoder_layerdrop apply_spec_augment
    mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length
    mask_feature_min_masks classifier_proj_size use_weighted_layer_sum median_filter_width
"""


@family("WhisperForConditionalGeneration", follows=_SETTINGS, harmless=_HARMLESS)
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
        first, second = norm(block.self_attn_layer_norm), norm(block.final_layer_norm)
        layers.append(Layer(first, attention, second, DenseMLP(up, down), cross))
    head, table = linear(model.proj_out), body.embed_positions.weight
    return Decoder(
        body.embed_tokens.weight, layers, norm(body.layer_norm), head, len(table), position_table=table
    )
