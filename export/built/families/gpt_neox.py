"""GPT-NeoX and Pythia: LayerNorm, RoPE on a part of each head, and an MLP beside attention."""

from typing import Any

from ortops.export.built.description import Decoder, DenseMLP, Layer, SelfAttention
from ortops.export.built.families.modules import activation_name, joined_qkv, linear, norm
from ortops.export.built.families.registry import family
from ortops.export.built.families.rotary import rotary, rotary_length

_SETTINGS = """
    hidden_size intermediate_size num_attention_heads num_hidden_layers hidden_act layer_norm_eps
    attention_bias max_position_embeddings rope_parameters use_parallel_residual
"""


@family("GPTNeoXForCausalLM", follows=_SETTINGS, harmless="hidden_dropout classifier_dropout")
def describe(model: Any) -> Decoder:
    body, heads, layers = model.gpt_neox, model.config.num_attention_heads, []
    rope = rotary(body.rotary_emb)
    for block in body.layers:
        own, mlp = block.attention, block.mlp
        qkv, out = joined_qkv(own.query_key_value, heads), linear(own.dense)
        attention = SelfAttention(qkv, out, heads, heads, own.head_size, own.scaling, rotary=rope)
        up, down = linear(mlp.dense_h_to_4h, activation=activation_name(mlp.act)), linear(mlp.dense_4h_to_h)
        first, second = norm(block.input_layernorm), norm(block.post_attention_layernorm)
        layers.append(
            Layer(first, attention, second, DenseMLP(up, down), is_parallel=block.use_parallel_residual)
        )
    head, length = linear(model.get_output_embeddings()), rotary_length(model.config)
    return Decoder(body.embed_in.weight, layers, norm(body.final_layer_norm), head, length)
