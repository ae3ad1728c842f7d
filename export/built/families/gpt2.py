"""GPT-2."""

from typing import Any

from ortops.export.built.description import Decoder, DenseMLP, Layer, SelfAttention
from ortops.export.built.families.modules import activation_name, joined_qkv, linear, norm
from ortops.export.built.families.registry import family

_SETTINGS = """
    n_positions n_embd n_layer n_head n_inner activation_function layer_norm_epsilon scale_attn_weights
    scale_attn_by_inverse_layer_idx
"""
# Cross attention is skipped without an encoder.
_HARMLESS = """
    reorder_and_upcast_attn add_cross_attention resid_pdrop embd_pdrop attn_pdrop summary_type
    summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
"""


@family("GPT2LMHeadModel", follows=_SETTINGS, harmless=_HARMLESS)
def describe(model: Any) -> Decoder:
    body, layers = model.transformer, []
    for block in body.h:
        own, mlp = block.attn, block.mlp
        qkv, out = joined_qkv(own.c_attn, 1), linear(own.c_proj)
        up, down = linear(mlp.c_fc, activation=activation_name(mlp.act)), linear(mlp.c_proj)
        attention = SelfAttention(qkv, out, own.num_heads, own.num_heads, own.head_dim, own.scaling)
        layers.append(Layer(norm(block.ln_1), attention, norm(block.ln_2), DenseMLP(up, down)))
    head, table = linear(model.lm_head), body.wpe.weight
    return Decoder(body.wte.weight, layers, norm(body.ln_f), head, len(table), position_table=table)
