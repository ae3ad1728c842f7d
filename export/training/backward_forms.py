"""Other forms for the torch ops of a backward pass that torch.onnx would export wrongly or slowly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ortops.export.ops.embedding import EMBEDDING_GRAD

aten = torch.ops.aten

# Their backward passes read outputs that torch.onnx fills with placeholders, as inference never needs them.
_WITH_SAVED_OUTPUTS = [aten.nll_loss_forward, aten.nll_loss2d_forward, aten.native_group_norm]


def _surrounded(x: Tensor, axis: int, before: Any, after: Any, value: Any = 0) -> Tensor:
    def filling(count: Any) -> list[Tensor]:
        shape = list(x.shape)
        shape[axis] = count
        return [] if statically_known_true(count == 0) else [x.new_full(shape, value)]

    return torch.cat([*filling(before), x, *filling(after)], axis)


def _pad(x: Tensor, widths: Sequence[Any], value: Any = 0) -> Any:
    """ORT's CUDA provider has no Pad for bf16, or for integers such as a language model's labels."""
    if x.dtype in (torch.float32, torch.float16) or not all(isinstance(width, int) for width in widths):
        return NotImplemented
    for axis, before, after in zip(range(-1, -x.ndim - 1, -1), widths[::2], widths[1::2], strict=False):
        if min(before, after) < 0:  # as in a padding's gradient
            x = aten.slice(x, axis, max(-before, 0), after if after < 0 else None)
        x = _surrounded(x, axis, max(before, 0), max(after, 0), value)
    return x


# These three would become ScatterND, which needs transposes around it, and which ORT 1.30 cannot capture.
def _slice_backward(
    upstream: Tensor, sizes: Sequence[Any], axis: int, start: Any, end: Any, step: int
) -> Any:
    if step != 1 or not isinstance(start, int):
        return NotImplemented
    size = sizes[axis]
    before = torch.sym_min(start, size) if start >= 0 else torch.sym_max(size + start, 0)
    return _surrounded(upstream, axis, before, size - before - upstream.shape[axis])


def _select_backward(upstream: Tensor, sizes: Sequence[Any], axis: int, index: Any) -> Any:
    return _slice_backward(upstream.unsqueeze(axis), sizes, axis, index, None, 1)


def _embedding_backward(upstream: Tensor, ids: Tensor, count: Any, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    rows = upstream.float() if upstream.dtype == torch.float64 else upstream
    return EMBEDDING_GRAD.kernel(rows, ids.long(), count, None, padding).to(upstream.dtype)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions(_WITH_SAVED_OUTPUTS),
        aten.constant_pad_nd.default: _pad,
        aten.slice_backward.default: _slice_backward,
        aten.select_backward.default: _select_backward,
        aten.embedding_dense_backward.default: _embedding_backward,
    }
