"""From hidden states to a sentence's embedding, in fp32.

Padding is masked by `where` before anything reads it, so that the graph shows that it goes unread. Positions
are picked by weights of 0 and 1, as a gather by index would not run inside a CUDA graph.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ortops.formats.encoding import EMBEDDING_OUTPUT

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def _pooled(mode: str, hidden: Tensor, real: Tensor) -> Tensor:
    """[B,S,C] and a bool [B,S] give [B,C]."""
    if mode == "max":
        return torch.where(real[..., None], hidden, -torch.inf).amax(1)
    weights = real.float()
    if mode == "cls":  # the first token, after any padding
        weights = torch.relu(2 - weights.cumsum(1))
    elif mode == "lasttoken":
        weights = torch.relu(weights.cumsum(1) - weights.sum(1, keepdim=True) + 1)
    elif mode == "weightedmean":  # by the position, from 1 at the first token; holes count
        weights = weights.cumsum(1).clamp(max=1.0).cumsum(1)
    weights = torch.where(real, weights, 0.0)
    total = torch.matmul(weights[:, None, :], hidden).squeeze(1)
    if mode in ("cls", "lasttoken"):
        return total
    count = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / (x * x).sum(1, keepdim=True).sqrt().clamp(min=1e-12)


class Dense(nn.Module):
    """Its parameters have the names that sentence-transformers saves."""

    def __init__(self, width: int, out: int, bias: bool, activation: nn.Module, residual: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(width, out, bias), activation
        self.residual: nn.Module | None = None
        if residual:
            self.residual = nn.Identity() if width == out else nn.Linear(width, out, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Head(nn.Module):
    def __init__(self, modes: Sequence[str], steps: Sequence[nn.Module]) -> None:
        super().__init__()
        self.modes, self.steps = tuple(modes), nn.Sequential(*steps)

    def forward(self, hidden: Tensor, attention_mask: Tensor) -> Any:
        hidden, real = hidden.float(), attention_mask.bool()
        parts = [_pooled(mode, hidden, real) for mode in self.modes]
        return self.steps(torch.cat(parts, 1) if len(parts) > 1 else parts[0])

    def after(self, model: nn.Module) -> nn.Module:
        return SentenceEncoder(model, self.to(next(model.parameters()).device))


class SentenceEncoder(nn.Module):
    """Gives the model's own outputs, and then the embedding."""

    def __init__(self, model: nn.Module, head: Head) -> None:
        super().__init__()
        self.model, self.head = model, head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> dict[str, Any]:
        given = zip(INPUTS, (input_ids, attention_mask, token_type_ids, position_ids), strict=True)
        result = self.model(**{name: x for name, x in given if x is not None})
        outputs = dict(result) if isinstance(result, Mapping) else {"output": result}
        return outputs | {EMBEDDING_OUTPUT: self.head(result[0], attention_mask)}
