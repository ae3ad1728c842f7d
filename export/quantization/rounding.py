"""From a layer's float weights and what its input looks like, to its factors and codes."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ortops.export.ops.quantize import LARGEST_QUANTISED, nearest_quantised
from ortops.export.quantization.activations import Activations, never_reached
from ortops.export.quantization.gptq import damped_moments, limited_rows
from ortops.export.quantization.settings import Quantization

_ALPHA = 0.5
_TRIED_ROWS = 256  # of the inputs, to compare two roundings
_ROWS_AT_ONCE = 8192  # of a weight, in fp32
_GROUPS = 32  # of columns, which are rounded in turn


def _with_floor(ranges: Tensor, share: float) -> Tensor:
    used = ranges[ranges > 0]
    return ranges.clamp(min=share * used.median()) if len(used) else torch.ones_like(ranges)


class Rounding:
    """The layers of one input take the codes of (x - shift) * smoothing, and weights of weight / smoothing.

    With `centre` the shift is x's mean, which a norm's bias can take off at no cost. Otherwise it is 0.
    """

    def __init__(
        self, seen: Activations, weights: Iterable[Tensor], settings: Quantization, centre: bool = False
    ) -> None:
        if not seen.count:
            raise never_reached(seen.layer)
        self._seen, self.dtype, self._largest = seen, settings.dtype, LARGEST_QUANTISED[settings.dtype]
        self.shift = seen.total / seen.count * centre
        ranges = torch.maximum(seen.high - self.shift, self.shift - seen.low)
        columns = torch.stack([weight.detach().abs().amax(0).float().cpu() for weight in weights]).amax(0)
        if not columns.isfinite().all():
            raise ValueError(f"{seen.layer} has a weight that is not finite")
        # A channel that happened to stay near 0 must not get a huge factor. Weights hold no such surprise.
        columns, floored = _with_floor(columns, 1e-5), _with_floor(ranges, 0.1)
        alpha = _ALPHA if settings.alpha is None else settings.alpha
        self.smoothing = columns ** (1 - alpha) / floored**alpha
        reach = (ranges * self.smoothing).amax().clamp(min=1e-6)
        self.static_scale = (self._largest / reach)[None] if settings.static_scales else None

    def folded_into(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A norm's parameters in fp32, such that it gives what is to be quantised."""
        shifted = None if bias is None else (bias.float().cpu() - self.shift) * self.smoothing
        return weight.float().cpu() * self.smoothing, shifted

    def shift_in_outputs(self, weight: Tensor) -> Tensor:
        """What the layer's bias must add for the shift."""
        return torch.cat(
            [rows.float() @ self.shift.to(rows.device) for rows in weight.split(_ROWS_AT_ONCE)]
        ).cpu()

    def _smoothed(self, weight: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Some rows at a time, and their scales."""
        for rows in weight.detach().split(_ROWS_AT_ONCE):
            smoothed = rows.float() / self.smoothing.to(rows.device)
            yield smoothed, smoothed.abs().amax(1, keepdim=True).clamp(min=1e-30) / self._largest

    def weight_scale(self, weight: Tensor) -> Tensor:
        return torch.cat([scales[:, 0] for _, scales in self._smoothed(weight)]).cpu()

    def _carry_matrix(self, device: torch.device) -> tuple[Tensor, Tensor, list[slice]]:
        """The columns' order, how much of each one's error each later one takes on, and their groups."""
        x = (self._seen.rows.to(device).float() - self.shift.to(device)) * self.smoothing.to(device)
        x = limited_rows(x)
        order = x.square().sum(0).argsort(descending=True, stable=True)
        # Upper, and carry @ carry.T is the moments in order.
        carry = torch.linalg.cholesky(damped_moments(x[:, order.flip(0)])).flip(0, 1)

        width = -(-len(order) // _GROUPS)
        groups = [slice(first, first + width) for first in range(0, len(order), width)]
        for group in groups[1:]:
            above = carry[: group.start, group]
            above.copy_(torch.linalg.solve_triangular(carry[group, group], above, upper=True, left=False))
        return order, carry, groups

    def codes(self, weight: Tensor) -> Tensor:
        """The columns with the largest inputs are rounded first. Later ones make up for their errors where
        the inputs are correlated, as in GPTQ."""
        order, carry, groups = self._carry_matrix(weight.device)
        parts = []
        for smoothed, scales in self._smoothed(weight):
            errors = (smoothed / scales)[:, order]  # the wanted values, until their group is rounded
            rounded = torch.empty_like(errors)
            for group in groups:
                wanted = errors[:, group] + errors[:, : group.start] @ carry[: group.start, group]
                rounded[:, group] = nearest_quantised(wanted, self.dtype).float()
                errors[:, group] -= rounded[:, group]
            parts.append(rounded[:, order.argsort()].to(self.dtype).cpu())
        return torch.cat(parts)

    def harm_to_logits(self, weight: Tensor) -> float:
        """The divergence from the float layer's softmax, with the nearest codes."""
        rows = self._seen.rows[:: -(-len(self._seen.rows) // _TRIED_ROWS)].float()
        x, shift = ((part * self.smoothing).to(weight.device) for part in (rows - self.shift, self.shift))
        largest = x.abs().amax(1, keepdim=True).clamp(min=1e-6)
        scale = self._largest / largest if self.static_scale is None else self.static_scale.to(x.device)
        rounded = nearest_quantised(x * scale, self.dtype).float() / scale
        exact, found = [], []
        for smoothed, scales in self._smoothed(weight):
            exact.append((x + shift) @ smoothed.T)
            found.append(
                rounded @ (nearest_quantised(smoothed / scales, self.dtype).float() * scales).T
                + smoothed @ shift
            )
        before, after = (torch.cat(logits, 1).log_softmax(1) for logits in (exact, found))
        return float((before.exp() * (before - after)).sum())


def rounding_for_logits(seen: Activations, weight: Tensor, settings: Quantization, centre: bool) -> Rounding:
    """In int8, as fp8's three mantissa bits are too few for logits, and the layer reads as many bytes.

    The best alpha for it differs by model: SmolLM2's is the default, and GPT-2's half of that. Unless one
    is set, both are tried.
    """
    settings = replace(settings, dtype=torch.int8)
    if settings.alpha is not None:
        return Rounding(seen, [weight], settings, centre)
    tried = (Rounding(seen, [weight], replace(settings, alpha=x), centre) for x in (_ALPHA, _ALPHA / 2))
    return min(tried, key=lambda rounding: rounding.harm_to_logits(weight))
