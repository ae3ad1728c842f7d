"""Small random mixtures of experts of transformers, for traced exports."""

import torch
import transformers as hf

from tests.support.architectures import GQA, LOCAL_AND_GLOBAL

_LOCAL = {"num_local_experts": 5}
_QWEN = {"num_experts": 5, "moe_intermediate_size": 24}

# The settings of two layers, and how many of them are sparse. 3 of 5 experts are chosen.
MIXTURES = {
    "MixtralForCausalLM": (_LOCAL, 2),
    "Qwen2MoeModel": (_QWEN | {"shared_expert_intermediate_size": 40}, 2),
    "Qwen3MoeModel": (_QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]}, 1),
    "GptOssModel": (_LOCAL | LOCAL_AND_GLOBAL | {"swiglu_limit": 1.0}, 2),
    "OlmoeModel": ({"num_experts": 5, "hidden_act": "gelu"}, 2),
    "GraniteMoeModel": (_LOCAL, 2),
    "Glm4MoeModel": ({"n_routed_experts": 5, "moe_intermediate_size": 24, "routed_scaling_factor": 1.5}, 1),
}


def build(name, **changes):
    """With weights that are large enough for the routing, the clamps and the sinks to matter."""
    kind = getattr(hf, name)
    settings = GQA | {"num_hidden_layers": 2, "num_experts_per_tok": 3} | MIXTURES[name][0] | changes
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    for label, parameter in model.named_parameters():
        parameter.add_((2 if label.endswith("sinks") else 0.1) * torch.randn_like(parameter))
    return model
