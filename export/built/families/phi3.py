"""Phi-3 and Phi-4: a Llama with joined projections, whose RoPE may rotate a part of each head."""

from typing import Any

from ortops.export.built.description import Decoder, DenseMLP, Layer, Rotary, SelfAttention
from ortops.export.built.families import llama
from ortops.export.built.families.modules import activation_name, linear, norm, split_linear
from ortops.export.built.families.registry import family


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    own, mlp = block.self_attn, block.mlp
    heads, kv_heads, size = own.config.num_attention_heads, own.num_key_value_heads, own.head_dim
    qkv, out = split_linear(own.qkv_proj, heads, kv_heads, kv_heads), linear(own.o_proj)
    attention = SelfAttention(qkv, out, heads, kv_heads, size, own.scaling, window, rope)
    up = split_linear(mlp.gate_up_proj, 1, 1, activation=activation_name(mlp.activation_fn))
    dense = DenseMLP(up, linear(mlp.down_proj))
    return Layer(norm(block.input_layernorm), attention, norm(block.post_attention_layernorm), dense)


@family(
    "Phi3ForCausalLM",
    follows=f"{llama.SETTINGS} original_max_position_embeddings",
    harmless="resid_pdrop embd_pdrop",
)
def describe(model: Any) -> Decoder:
    return llama.decoder(model, _layer, partial_rotary=True)
