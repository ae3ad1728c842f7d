"""Rounds one linear layer, or one layer's experts, to 4 bits, given the rows that it was fed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.deferred import values_of
from ortops.export.quantization.gptq import Rounded, hessian_of, round_in_groups, round_to_int8
from ortops.runtime import environment

_LEAST_EXPERT_ROWS = 512
_CPU_BATCH, _GPU_BATCH = 2**22, 2**27  # elements of the experts' weights and Hessians that share one loop


class FloatExperts(NamedTuple):
    up: Tensor  # [E, 2I, H]
    up_bias: Tensor | None
    gate: Callable[[Tensor], Tensor]  # from [tokens, 2I] to [tokens, I]
    down: Tensor  # [E, H, I]


def working_device(home: torch.device) -> torch.device:
    """A GPU if there is one, for weights that are on `home`."""
    has_gpu = not environment.cuda_problems() and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu and home.type == "cpu" else home


def dequantised(rounded: Rounded, group_size: int) -> Tensor:
    """In fp32, on the codes' device."""
    codes, scales, zero_points = rounded
    groups = torch.unflatten(F.pad(codes, (0, -codes.shape[-1] % group_size)), -1, (-1, group_size)).float()
    return groups.sub_(zero_points[..., None]).mul_(scales[..., None]).flatten(-2)[..., : codes.shape[-1]]


def round_linear(name: str, weight: Tensor, rows: Tensor, group_size: int, dtype: torch.dtype) -> Rounded:
    """`weight` is [N, K], and `rows` [tokens, K] in fp32. The work and the result are on their device."""
    weights = values_of(weight.detach()).to(rows.device).float()[None]
    rounded = round_in_groups(name, weights, hessian_of(name, rows)[None], group_size, dtype)
    return Rounded(*(x[0] for x in rounded))


def round_head(name: str, weight: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes and each row's scale, on the CPU. In 4 bits, a head can lose more than all the rest."""
    return round_to_int8(name, values_of(weight.detach()), hessian_of(name, rows))


def multi_hot(chosen: Tensor, count: int) -> Tensor:
    """From each token's experts [tokens, top k], to bool [tokens, count]."""
    return (chosen[..., None] == torch.arange(count, device=chosen.device)).any(-2)


def _rows_for(is_chosen: Tensor) -> Tensor:
    """An expert's own tokens. If those are few, an even sample of the others makes up the number."""
    own, others = is_chosen.nonzero()[:, 0], (~is_chosen).nonzero()[:, 0]
    count = min(max(_LEAST_EXPERT_ROWS - len(own), 0), len(others))
    return torch.cat([own, others[torch.arange(count, device=own.device) * len(others) // max(count, 1)]])


def round_experts(
    name: str, experts: FloatExperts, rows: Tensor, is_chosen: Tensor, group_size: int, dtype: torch.dtype
) -> tuple[Rounded, Rounded]:
    """Both projections, on the CPU. `is_chosen` is [tokens, E], and the rest as in `round_linear`."""
    up, down, device = values_of(experts.up), values_of(experts.down), rows.device
    size = up[0].numel() + max(down.shape[1:]) ** 2
    step = max((_CPU_BATCH if rows.is_cpu else _GPU_BATCH) // size, 1)

    def rounded(weights: Tensor, inputs: Iterator[Tensor]) -> Rounded:
        hessians = torch.stack([hessian_of(name, x) for x in inputs])
        return round_in_groups(name, weights.to(device).float(), hessians, group_size, dtype)

    ups, downs = [], []
    for first in range(0, len(up), step):
        batch = slice(first, first + step)
        tokens = [_rows_for(column) for column in is_chosen[:, batch].T]
        first_layer = rounded(up[batch], (rows[own] for own in tokens))
        biases = [None] * len(tokens) if experts.up_bias is None else experts.up_bias[batch].to(rows)
        layers = zip(tokens, dequantised(first_layer, group_size), biases, strict=True)
        hidden = (experts.gate(F.linear(rows[own], weight, bias)) for own, weight, bias in layers)
        ups.append([x.cpu() for x in first_layer])
        downs.append([x.cpu() for x in rounded(down[batch], hidden)])
    return Rounded(*map(torch.cat, zip(*ups, strict=True))), Rounded(
        *map(torch.cat, zip(*downs, strict=True))
    )
