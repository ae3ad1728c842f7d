"""Moves the experts of a traced program onto 8 bits. Only their weights are rounded, without calibration."""

import torch
from torch import Tensor
from torch.fx import Node

from ortops.export.ops.matmul import LINEAR
from ortops.export.ops.quantize import LARGEST_QUANTISED, nearest_quantised
from ortops.export.traced.fusion.graph import ancestors, arguments, is_op


def rounded_experts(name: str, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes of a weight [E, rows, terms], and the scales of its rows. One expert is widened at a time."""
    codes = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    scales = torch.empty(weight.shape[:2], dtype=torch.float32, device=weight.device)
    for index, expert in enumerate(weight.detach()):
        scales[index] = expert.abs().amax(1).float().clamp(min=1e-30) / LARGEST_QUANTISED[dtype]
        codes[index] = nearest_quantised(expert.float() / scales[index, :, None], dtype)
    if not scales.isfinite().all():
        raise ValueError(f"{name} has a weight that is not finite")
    return codes, scales


def routers_of(mixture: Node) -> set[Node]:
    """The last Linears before its choice of experts, but for those that x comes from too."""
    call = arguments(mixture)
    seen, waiting, found = ancestors(call["x"]), [call.get("router_logits") or call["chosen"]], set()
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if is_op(node, LINEAR.overload):
            found.add(node)
        else:
            waiting += node.all_input_nodes
    return found
