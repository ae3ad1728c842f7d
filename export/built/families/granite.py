"""Granite: a Llama with multipliers on its embedding, its scores, each block's result and its logits."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder, DenseMLP, Layer, Rotary
from ortops.export.built.families import llama
from ortops.export.built.families.configs import refusal
from ortops.export.built.families.modules import activation_name, linear, split_linear
from ortops.export.built.families.registry import family

_SETTINGS = f"{llama.SETTINGS} embedding_multiplier attention_multiplier residual_multiplier logits_scaling"
# Of Granite 4's experts and Mamba layers, which an exported model does not have.
_UNUSED = """
    num_experts_per_tok output_router_logits router_aux_loss_coef mamba_n_heads mamba_n_groups mamba_d_state
    mamba_d_head mamba_d_conv mamba_expand mamba_chunk_size mamba_conv_bias mamba_proj_bias time_step_limit
"""


def _layer(block: Any, window: int | None, rope: Rotary | None) -> Layer:
    if joined := getattr(block, "shared_mlp", None):
        up = split_linear(joined.input_linear, 1, 1, activation=activation_name(joined.activation))
        mlp = DenseMLP(up, linear(joined.output_linear))
    else:
        mlp = llama.gated_mlp(block.mlp)
    factor = block.residual_multiplier
    layer = llama.layer(block, window, rope, replace(mlp, down=replace(mlp.down, factor=factor)))
    return replace(layer, attention=replace(layer.attention, out=replace(layer.attention.out, factor=factor)))


@family("GraniteForCausalLM", follows=_SETTINGS)
def describe(model: Any) -> Decoder:
    plain = llama.decoder(model, _layer)
    head = replace(plain.head, factor=1 / model.config.logits_scaling)
    return replace(plain, embedding_scale=model.model.embedding_multiplier, head=head)


@family(
    "GraniteMoeHybridForCausalLM",
    follows=f"{_SETTINGS} shared_intermediate_size position_embedding_type num_local_experts",
    harmless=_UNUSED,
)
def describe_4(model: Any) -> Decoder:
    """The dense models of Granite 4 share their class with its hybrids."""
    config, blocks = model.config, model.model.layers
    if any(block.self_attn is None for block in blocks):
        raise ValueError(
            f"this {type(model).__name__} cannot be exported for generation, as it is a hybrid with linear "
            "attention (Mamba) in its layer_types. cache=False (--no-cache) exports a plain forward pass"
        )
    if any(block.has_experts for block in blocks):
        raise refusal(
            "num_local_experts", config.num_local_experts, "and Granite is exported without experts"
        )
    if model.model.rotary_emb is None:
        raise refusal("position_embedding_type", config.position_embedding_type, "expected 'rope'")
    return describe(model)
