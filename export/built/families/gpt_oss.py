"""gpt-oss: a mixture of experts with biases and a clamped gate, and attention with sinks."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder, Experts, Layer, MoE, Rotary
from ortops.export.built.families import llama, mixtral
from ortops.export.built.families.configs import refusal
from ortops.export.built.families.modules import router
from ortops.export.built.families.registry import family


def _moe(mlp: Any) -> MoE:
    """The weights are [experts, inputs, outputs], and the gate's outputs take turns with the others."""
    experts = mlp.experts
    if not experts.limit > 0:  # the op takes 0 for none
        raise refusal("swiglu_limit", experts.limit, "expected a positive number")
    weight, bias = experts.gate_up_proj.detach().mT, experts.gate_up_proj_bias.detach()
    up = Experts([weight[:, 0::2], weight[:, 1::2]], [bias[:, 0::2], bias[:, 1::2]])
    down = Experts([experts.down_proj.detach().mT], [experts.down_proj_bias.detach()])
    moe = MoE(router(mlp.router), experts, up, down, mlp.router.top_k)
    return replace(moe, alpha=experts.alpha, beta=1.0, limit=experts.limit)


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    layer = llama.layer(block, window, rope, _moe(block.mlp))
    return replace(layer, attention=replace(layer.attention, sinks=block.self_attn.sinks.detach()))


@family(
    "GptOssForCausalLM", follows=f"{mixtral.SETTINGS} swiglu_alpha swiglu_limit", harmless=mixtral.HARMLESS
)
def describe(model: Any) -> Decoder:
    if model.config.hidden_act != "silu":
        raise refusal("hidden_act", model.config.hidden_act, "and this class always has a swiglu gate")
    return llama.decoder(model, _layer)
