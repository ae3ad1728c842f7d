"""Mixtral, Qwen2-MoE and Qwen3-MoE: a Llama with a mixture of experts for some or all of its MLPs."""

from dataclasses import replace
from typing import Any

from ortops.export.built.description import Decoder, Experts, Layer, MoE, Rotary, SharedExpert
from ortops.export.built.families import llama
from ortops.export.built.families.modules import activation_name, gate_activation, linear, router
from ortops.export.built.families.registry import family

SETTINGS = f"{llama.SETTINGS} num_local_experts num_experts num_experts_per_tok"
HARMLESS = "output_router_logits router_aux_loss_coef"
_QWEN_SETTINGS = f"{SETTINGS} moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers"


def _moe(mlp: Any) -> MoE:
    experts, gate = mlp.experts, mlp.gate
    up, down = Experts([*experts.gate_up_proj.detach().chunk(2, 1)]), Experts([experts.down_proj.detach()])
    normalize, activation = getattr(gate, "norm_topk_prob", True), activation_name(experts.act_fn)
    moe = MoE(router(gate), experts, up, down, gate.top_k, normalize, gate_activation(activation))
    if not hasattr(mlp, "shared_expert"):
        return moe
    shared = SharedExpert(llama.gated_mlp(mlp.shared_expert), linear(mlp.shared_expert_gate))
    return replace(moe, shared=shared)


def _layer(block: Any, window: int | None, rope: Rotary) -> Layer:
    return llama.layer(block, window, rope, _moe(block.mlp) if hasattr(block.mlp, "experts") else None)


@family("MixtralForCausalLM", follows=SETTINGS, harmless=f"{HARMLESS} router_jitter_noise")
@family(
    "Qwen2MoeForCausalLM",
    follows=f"{_QWEN_SETTINGS} shared_expert_intermediate_size qkv_bias",
    harmless=HARMLESS,
)
@family("Qwen3MoeForCausalLM", follows=_QWEN_SETTINGS, harmless=HARMLESS)
def describe(model: Any) -> Decoder:
    return llama.decoder(model, _layer)
