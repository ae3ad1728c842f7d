"""Other forms for the torch ops of a backward pass that torch.onnx would export wrongly or slowly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

# Their backward passes read outputs that torch.onnx fills with placeholders, as inference never needs them.
_WITH_SAVED_OUTPUTS = [aten.nll_loss_forward, aten.nll_loss2d_forward, aten.native_group_norm]


# These three would become ScatterND, which needs transposes around it, and which ORT 1.30 cannot capture.
def _slice_backward(
    upstream: Tensor, sizes: Sequence[Any], axis: int, start: Any, end: Any, step: int
) -> Any:
    if step != 1 or not isinstance(start, int):
        return NotImplemented
    size = sizes[axis]
    before = torch.sym_min(start, size) if start >= 0 else torch.sym_max(size + start, 0)

    def zeros(count: Any) -> list[Tensor]:
        shape = list(upstream.shape)
        shape[axis] = count
        return [] if statically_known_true(count == 0) else [upstream.new_zeros(shape)]

    # Not Pad, which ORT's CUDA provider lacks in bf16.
    return torch.cat([*zeros(before), upstream, *zeros(size - before - upstream.shape[axis])], axis)


def _select_backward(upstream: Tensor, sizes: Sequence[Any], axis: int, index: Any) -> Any:
    return _slice_backward(upstream.unsqueeze(axis), sizes, axis, index, None, 1)


def _embedding_backward(upstream: Tensor, ids: Tensor, count: Any, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    rows, ids = upstream.reshape(-1, upstream.shape[-1]).float(), ids.reshape(-1, 1).long()
    rows = rows if padding < 0 else rows.masked_fill(ids == padding, 0)
    return rows.new_zeros(count, rows.shape[1]).scatter_add(0, ids.expand_as(rows), rows).to(upstream.dtype)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **get_decompositions(_WITH_SAVED_OUTPUTS),
        aten.slice_backward.default: _slice_backward,
        aten.select_backward.default: _select_backward,
        aten.embedding_dense_backward.default: _embedding_backward,
    }
