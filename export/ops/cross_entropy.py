"""CrossEntropy, the loss of a language model or a classifier."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.ops import widen
from ortops.export.ops.torch_op import Gradient, Named, Output, TorchOp, outputs_like

REDUCTIONS = ("none", "mean", "sum")  # in torch's order


def _outputs(labels: Tensor, **_: Any) -> list[Output]:
    return [(torch.float32, labels.shape), (torch.float32, (*labels.shape, 2))]


def _keep(given: Named, outputs: Named) -> Named:
    return given | {"normalisers": outputs["normalisers"]}


def _gradients(kept: Named, upstream: Named, _: set[str]) -> Named:
    arguments = CROSS_ENTROPY_GRAD.with_defaults(**kept, dlosses=upstream["losses"])
    return {"logits": CROSS_ENTROPY_GRAD.overload(*arguments)}


CROSS_ENTROPY = TorchOp("cross_entropy", "CrossEntropy", _outputs, gradient=Gradient(_keep, _gradients))
CROSS_ENTROPY_GRAD = TorchOp("cross_entropy_grad", "CrossEntropyGrad", outputs_like("logits"))


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """torch's cross_entropy of logits.float(), without that copy. The classes are the last axis.

    `labels` is int64, with the other axes. The result is fp32.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(f"CrossEntropy: reduction is {reduction!r}, expected one of {REDUCTIONS}")
    losses: Tensor = CROSS_ENTROPY.overload(logits, labels, ignore_index, float(label_smoothing))[0]
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).float().sum()


def cross_entropy_reference(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    rows = widen(logits).reshape(-1, logits.shape[-1])
    loss = F.cross_entropy(
        rows,
        labels.flatten(),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return loss.view(labels.shape) if reduction == "none" else loss
