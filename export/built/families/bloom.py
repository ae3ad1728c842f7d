"""BLOOM."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder, DenseMLP, Layer, Linear, SelfAttention
from ortops.export.built.families.modules import joined_qkv, linear, norm
from ortops.export.built.families.registry import family
from ortops.export.ops.alibi import alibi_slopes

_SETTINGS = """
    hidden_size n_layer n_head layer_norm_epsilon apply_residual_connection_post_layernorm pretraining_tp
    slow_but_exact
"""


def _output(owner: Any, layer: Any) -> Linear:
    """transformers leaves the bias out where it multiplies slice by slice."""
    return (
        replace(linear(layer), biases=None)
        if owner.slow_but_exact and owner.pretraining_tp > 1
        else linear(layer)
    )


@family("BloomForCausalLM", follows=_SETTINGS, harmless="hidden_dropout")
def describe(model: Any) -> Decoder:
    body, heads = model.transformer, model.config.n_head
    layers = []
    for block in body.h:
        own, mlp = block.self_attention, block.mlp
        qkv, size = joined_qkv(own.query_key_value, heads), own.head_dim
        attention = SelfAttention(qkv, _output(own, own.dense), heads, heads, size, size**-0.5)
        up, down = linear(mlp.dense_h_to_4h, activation="gelu_new"), _output(mlp, mlp.dense_4h_to_h)
        first, second = norm(block.input_layernorm), norm(block.post_attention_layernorm)
        layers.append(Layer(first, attention, second, DenseMLP(up, down)))
    return Decoder(
        body.word_embeddings.weight,
        layers,
        norm(body.ln_f),
        linear(model.lm_head),
        max_length=None,
        embedding_norm=norm(body.word_embeddings_layernorm),
        residual_is_normalised=body.h[0].apply_residual_connection_post_layernorm,
        alibi_slopes=alibi_slopes(heads),
    )
