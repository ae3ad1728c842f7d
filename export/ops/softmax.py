"""Softmax, with a scale, a mask and a causal limit."""

import math

import torch
from torch import Tensor

from ortops.export.ops import autocast, widen
from ortops.export.ops.torch_op import Gradient, Named, TorchOp, outputs_like


def _keep(given: Named, outputs: Named) -> Named:
    return outputs | {name: given[name] for name in ("row_offset", "scale", "causal")}


def _gradients(kept: Named, upstream: Named, _: set[str]) -> Named:
    return {"x": SOFTMAX_GRAD.overload(*SOFTMAX_GRAD.with_defaults(**kept, dy=upstream["y"]))}


SOFTMAX = TorchOp("softmax", "Softmax", outputs_like("x"), gradient=Gradient(_keep, _gradients))
SOFTMAX_GRAD = TorchOp("softmax_grad", "SoftmaxGrad", outputs_like("y"))


def softmax(
    x: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    row_offset: int | None = None,
) -> Tensor:
    """The softmax of x * scale over the last axis. A row with nothing left gives zeros.

    `mask` broadcasts, and True keeps. Under `causal`, row i of [..., Sq, Sk] sees the keys up to
    i + `row_offset`, which is Sk - Sq unless it is given.
    """
    y: Tensor = SOFTMAX(*autocast.widened("softmax.int", (x,)), mask, row_offset, scale, causal)
    return y


def softmax_or_zeros(scores: Tensor) -> Tensor:
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)  # with a gradient of 0 too


def softmax_reference(
    x: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    causal: bool = False,
    row_offset: int | None = None,
) -> Tensor:
    scores = widen(x) * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    if causal:
        rows, cols = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        offset = x.shape[-1] - x.shape[-2] if row_offset is None else row_offset
        scores = scores.masked_fill(cols - rows[:, None] > offset, -math.inf)
    return softmax_or_zeros(scores).to(x.dtype)
