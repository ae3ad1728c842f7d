"""ALiBi's slopes, and the bias that they make."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp


def _outputs(slopes: Tensor, key_length: int) -> list[Output]:
    return [(torch.float32, (1, slopes.shape[0], 1, key_length))]


def _gradients(_kept: Named, upstream: Named, _wanted: set[str]) -> Named:
    dbias = upstream["bias"]
    return {"slopes": (dbias * torch.arange(dbias.shape[3], device=dbias.device)).sum((0, 2, 3))}


ALIBI_BIAS = TorchOp("alibi_bias", "AlibiBias", _outputs, gradient=Gradient(lambda *_: {}, _gradients))


def alibi_slopes(
    num_heads: int,
    *,
    scale: float = 1.0,
    bias_max: float = 8,
    tp_size: int = 1,
    tp_rank: int = 0,
    device: Any = None,
) -> Tensor:
    """The fp32 slopes of a rank's consecutive heads, times `scale`. In an export they are a constant."""
    if num_heads < 1:
        raise ValueError(f"alibi_slopes: num_heads is {num_heads}, expected a positive number")
    if tp_size < 1 or num_heads % tp_size:
        raise ValueError(f"alibi_slopes: tp_size is {tp_size}, expected a divisor of num_heads, {num_heads}")
    if not 0 <= tp_rank < tp_size:
        raise ValueError(f"alibi_slopes: tp_rank is {tp_rank}, expected 0 to {tp_size - 1}")
    # Heads past the largest power of two take slopes halfway between the first ones.
    power, mine = 1 << num_heads.bit_length() - 1, num_heads // tp_size
    steps = (h + 1 if h < power else h - power + 0.5 for h in range(tp_rank * mine, (tp_rank + 1) * mine))
    slopes = [scale * 2 ** (-bias_max * step / power) for step in steps]
    return torch.tensor(slopes, dtype=torch.float32, device=device)


def alibi_bias(slopes: Tensor, key_length: int) -> Tensor:
    """slope * j for each key j, as fp32 [1, H, 1, key_length]. `key_length` may be a dynamic dimension."""
    bias: Tensor = ALIBI_BIAS(slopes, key_length)
    return bias


def alibi_bias_reference(slopes: Tensor, key_length: int) -> Tensor:
    return slopes[None, :, None, None] * torch.arange(key_length, device=slopes.device)
