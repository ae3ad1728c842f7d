"""Puts the experts of transformers' mixtures onto the MoE op. Their routers and blocks stay their own.

transformers describes such a module by a few attributes, from which its grouped GEMMs compute the result.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ortops.export.traced.fusion.routing import ROUTED_EXPERTS
from ortops.export.traced.models import class_of, is_customised

Gate = tuple[str, float, float, float]  # MoE's activation, alpha, beta and limit

_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts"
_GATES = {
    "torch.nn.modules.activation.SiLU": "swiglu",
    "transformers.activations.SiLUActivation": "swiglu",
    "transformers.activations.GELUActivation": "geglu",
    "transformers.activations.GELUTanh": "geglu_tanh",
    "transformers.activations.NewGELUActivation": "geglu_tanh",
}


def _is_own(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def _is_replaced(experts: Any) -> bool:
    """By a user's code, which may compute anything, and so is traced as it is."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    implementation = ALL_EXPERTS_FUNCTIONS.get(experts.config._experts_implementation, experts.forward)
    return not (_is_own(experts.forward) and _is_own(implementation))


def _obstacle(experts: Any) -> str | None:
    from transformers.integrations.moe import _default_apply_gate

    if not getattr(experts, "has_gate", True):
        return "have no gate"
    if getattr(experts, "has_post_expert_norm", False):
        return "end with a norm"
    if getattr(experts, "_is_expert_parallel", False):
        return "are split over ranks"
    gate = getattr(experts._apply_gate, "__func__", None)
    if class_of(experts) == _GPT_OSS and _is_own(gate):
        return None
    if gate is not _default_apply_gate:
        return "have a gate of their own"
    function = experts.act_fn
    if class_of(function) not in _GATES:
        return f"have the activation {type(function).__name__}"
    return "have an activation with a hook" if is_customised(function) else None


def _rearrange(experts: Any) -> None:
    """To [E, rows, terms], with the gate's rows first."""
    for name, tensor in list(experts.named_parameters(recurse=False)) if experts.is_transposed else ():
        ordered = tensor.detach().mT if tensor.ndim == 3 else tensor.detach()
        if class_of(experts) == _GPT_OSS and name.startswith("gate_up"):
            ordered = torch.cat([ordered[:, ::2], ordered[:, 1::2]], 1)
        setattr(experts, name, nn.Parameter(ordered.contiguous()))


def _gate_of(experts: Any) -> Gate:
    if class_of(experts) == _GPT_OSS:
        return "swiglu", float(experts.alpha), 1.0, float(experts.limit)
    return _GATES[class_of(experts.act_fn)], 1.0, 0.0, 0.0


def _forward(
    experts: Any, gate: Gate, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    weights = experts.gate_up_proj, experts.down_proj
    biases = (experts.gate_up_proj_bias, experts.down_proj_bias) if experts.has_bias else (None, None)
    y: Tensor = ROUTED_EXPERTS(
        hidden_states, top_k_index, top_k_weights, *weights, *biases, None, None, *gate
    )
    return y


def adapt_experts(model: nn.Module) -> None:
    """Changes `model` in place, so give it a copy. The hooks of its experts still run."""
    experts: Any
    for name, experts in model.named_modules():
        if not (hasattr(type(experts), "_apply_gate") and hasattr(experts, "is_transposed")):
            continue
        if _is_replaced(experts):
            continue
        if not (obstacle := _obstacle(experts)):
            _rearrange(experts)
            experts.forward = functools.partial(_forward, experts, _gate_of(experts))
        elif experts.config._experts_implementation != "batched_mm":
            raise ValueError(
                f"MoE: the {type(experts).__name__} in {name or 'the top module'} {obstacle}, which the op "
                "does not take. With experts_implementation='batched_mm' they export as standard ONNX, "
                "which copies an expert's weights for each token"
            )
