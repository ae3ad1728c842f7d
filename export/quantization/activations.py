"""What calibration learns about a layer's input."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

MOST_ROWS = 4096


def never_reached(layer: str) -> ValueError:
    return ValueError(f"calibration never reached {layer}: name it in keep, or give other examples")


class Activations:
    """Each channel's range and mean over all rows, and an even sample of the rows."""

    def __init__(self, layer: str, channels: int, room: Tensor | None = None) -> None:
        """`room` holds the sample: [MOST_ROWS, channels] in bf16."""
        self.layer, self.count, self._step = layer, 0, 1
        self.low, self.high = torch.full((channels,), torch.inf), torch.full((channels,), -torch.inf)
        self._room = torch.empty(MOST_ROWS, channels, dtype=torch.bfloat16) if room is None else room
        self.total, self.rows = torch.zeros(channels), self._room[:0]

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
        first, new = len(self.rows), rows[-self.count % self._step :: self._step].to("cpu", self.rows.dtype)
        self.count += len(rows)
        if first + len(new) > MOST_ROWS:
            first, new = 0, torch.cat([self.rows, new])
        while len(new) > MOST_ROWS:
            new, self._step = new[::2], 2 * self._step
        self.rows = self._room[: first + len(new)]
        self.rows[first:] = new

    def of_channels(self, choose: Callable[[Tensor], Tensor]) -> "Activations":
        """`choose` takes a part of a tensor's last axis."""
        part = copy.copy(self)
        part.low, part.high, part.total, part.rows = map(choose, (self.low, self.high, self.total, self.rows))
        return part
