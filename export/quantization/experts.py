"""Moves the experts of a traced program onto 8 bits. Only their weights are rounded, without calibration."""

import torch
from torch import Tensor
from torch.fx import Node

from ortops.export.ops.matmul import LINEAR
from ortops.export.ops.quantize import LARGEST_QUANTISED, nearest_quantised
from ortops.export.traced.fusion.graph import ancestors, arguments, is_op


def expert_scales(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Those of the rows of a weight [E, rows, terms]."""
    largest = torch.stack([expert.abs().amax(1) for expert in weight.detach()])
    scales = largest.float().clamp(min=1e-30) / LARGEST_QUANTISED[dtype]
    if not scales.isfinite().all():
        raise ValueError(f"{name} has a weight that is not finite")
    return scales


def expert_codes(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """One expert is widened at a time."""
    codes = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for index, expert in enumerate(weight.detach()):
        codes[index] = nearest_quantised(expert.float() / scales[index, :, None], dtype)
    return codes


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
