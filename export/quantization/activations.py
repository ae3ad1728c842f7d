"""What calibration learns about a layer's input."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_ROWS = 4096


class Activations:
    """Each channel's range and mean over all rows, and an even sample of the rows."""

    def __init__(self, layer: str, channels: int) -> None:
        self.layer, self.count, self._step = layer, 0, 1
        self.low, self.high = torch.full((channels,), torch.inf), torch.full((channels,), -torch.inf)
        self.total, self.rows = torch.zeros(channels), torch.empty(0, channels, dtype=torch.bfloat16)

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        rows = x.detach().reshape(-1, x.shape[-1]).float()
        if not rows.isfinite().all():
            raise ValueError(
                f"the input of {self.layer} is not finite in calibration: {x.dtype} may be too narrow"
            )
        self.low, self.high = self.low.minimum(rows.amin(0).cpu()), self.high.maximum(rows.amax(0).cpu())
        self.total += rows.sum(0).cpu()
        self.rows = torch.cat(
            [self.rows, rows[-self.count % self._step :: self._step].to("cpu", self.rows.dtype)]
        )
        self.count += len(rows)
        while len(self.rows) > _MOST_ROWS:
            self.rows, self._step = self.rows[::2].clone(), 2 * self._step

    def of_channels(self, choose: Callable[[Tensor], Tensor]) -> "Activations":
        """`choose` takes a part of a tensor's last axis."""
        part = copy.copy(self)
        part.low, part.high, part.total, part.rows = map(choose, (self.low, self.high, self.total, self.rows))
        return part
