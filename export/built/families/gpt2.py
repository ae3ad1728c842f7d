"""GPT-2."""

from typing import Any

from ortops.export.built.description import Decoder, Layer, SelfAttention
from ortops.export.built.families.modules import activation_name, joined_qkv, linear, norm


def describe(model: Any) -> Decoder:
    body, layers = model.transformer, []
    for block in body.h:
        own, mlp = block.attn, block.mlp
        qkv, out = joined_qkv(own.c_attn, 1), linear(own.c_proj)
        up, down = linear(mlp.c_fc, activation=activation_name(mlp.act)), linear(mlp.c_proj)
        attention = SelfAttention(qkv, out, own.num_heads, own.num_heads, own.head_dim, own.scaling)
        layers.append(Layer(norm(block.ln_1), attention, norm(block.ln_2), up, down))
    head, table = linear(model.lm_head), body.wpe.weight
    return Decoder(body.wte.weight, layers, norm(body.ln_f), head, len(table), position_table=table)
