"""SampleTokens: the best token of each row of logits, or a draw."""

import math
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(logits: Tensor, **_: Any) -> list[Output]:
    return [(torch.int32, logits.shape[:1])]


SAMPLE_TOKENS = TorchOp("sample_tokens", "SampleTokens", _outputs)


def sample_tokens(
    logits: Tensor,
    uniform: Tensor | None = None,
    *,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
) -> Tensor:
    """An int32 token for each row of logits: the best, or a draw by `uniform`, fp32 [rows] in [0, 1).

    The settings are numbers, or tensors with one value or one for each row.
    """
    given = (temperature, torch.float32), (top_k, torch.int32), (top_p, torch.float32), (min_p, torch.float32)
    settings = [
        torch.full((), value, dtype=dtype, device=logits.device) if isinstance(value, int | float) else value
        for value, dtype in given
    ]
    tokens: Tensor = SAMPLE_TOKENS.overload(logits, uniform, *settings)
    return tokens


def sampling_probabilities(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float = 0
) -> Tensor:
    """Of one row, in float64. The limits keep all the tokens that tie with their last."""
    logits = logits.double()
    if temperature == 0:
        return (torch.arange(len(logits), device=logits.device) == logits.argmax()).double()
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    if top_p < 1:
        ranked = logits.sort(descending=True).values
        short = int(((ranked / temperature).softmax(0).cumsum(0) < top_p).sum())
        logits = logits.masked_fill(logits < ranked[min(short, len(ranked) - 1)], -math.inf)
    probabilities = (logits / temperature).softmax(0)
    probabilities = probabilities.masked_fill(probabilities < min_p * probabilities.max(), 0)
    return probabilities / probabilities.sum()


def sample_tokens_reference(
    logits: Tensor,
    uniform: Tensor | None = None,
    *,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
) -> Tensor:
    settings = ((uniform, 0), (temperature, int(uniform is not None)), (top_k, 0), (top_p, 1), (min_p, 0))
    columns = (
        torch.as_tensor(default if given is None else given).expand(len(logits)).tolist()
        for given, default in settings
    )
    tokens = []
    for row, share, *limits in zip(logits, *columns, strict=True):
        if row.max().isfinite():
            sums = sampling_probabilities(row, *limits).cumsum(0)
            tokens.append(int((sums <= share * sums[-1]).sum()))
        else:
            tokens.append(-1)
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)
