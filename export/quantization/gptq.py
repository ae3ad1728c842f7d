"""Rounds weights as GPTQ does: later columns make up for the errors of earlier ones.

The columns with the largest inputs go first (act-order). Every group's scale is fixed before that (static
groups), so the stored columns keep their order. Each tensor has a leading axis of independent weights, which
share the one loop over the columns.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ortops.export.quantization.activations import never_reached

_LARGEST_CODE, _LARGEST_INT8 = 15, 127
_INT8_ROWS = 2**14  # that are rounded at a time
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)  # the shares of a group's range that are tried
_BLOCK = 64  # columns that take all earlier errors in one GEMM
_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**26  # weights whose clipping is searched at a time


class Rounded(NamedTuple):
    codes: Tensor  # uint8 [..., N, K]
    scales: Tensor  # [..., N, G]
    zero_points: Tensor  # int8 [..., N, G]


class _Grid(NamedTuple):
    scales: Tensor  # fp32 [B, N, G]
    zero_points: Tensor  # the same
    group_size: int
    largest_code: int


class _Carry(NamedTuple):
    order: Tensor  # [B, K], in which the columns are rounded
    shares: Tensor  # [B, K, K] in that order: how much of each earlier column's error a column takes on
    costs: Tensor  # [B, K] in the weight's order: of a column's squared error, once it is made up for


def limited_rows(rows: Tensor) -> Tensor:
    """A few tokens are thousands of times larger than the rest, and must not decide alone."""
    sizes = rows.norm(dim=1, keepdim=True)
    return rows / torch.maximum(sizes, 4 * sizes.median()).clamp(min=1e-30)


def damped_moments(x: Tensor) -> Tensor:
    """[K, K], positive definite, from [tokens, K]."""
    moments = x.T @ x
    # Few rows would show correlations that are not there, so the diagonal gains the more.
    diagonal = moments.diagonal()
    diagonal += (0.1 + 0.5 * x.shape[1] / len(x)) * diagonal + 1e-3 * diagonal.mean() + 1e-12
    return moments


def hessian_of(layer: str, rows: Tensor) -> Tensor:
    """From a layer's inputs [tokens, K]."""
    if not len(rows):
        raise never_reached(layer)
    if not rows.isfinite().all():
        raise ValueError(f"the input of {layer} is not finite in calibration: check its weights and examples")
    return damped_moments(limited_rows(rows))


def _carry(hessians: Tensor) -> _Carry:
    backwards = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)
    order, columns = backwards.flip(1), backwards[:, None].expand_as(hessians)
    factor = torch.linalg.cholesky(hessians.gather(1, columns.mT).gather(2, columns))
    factor = factor.mT.flip(1, 2)  # lower, and factor.T @ factor is the Hessian in order
    pivots = factor.diagonal(dim1=1, dim2=2).clone()
    return _Carry(order, factor.div_(pivots[:, :, None]), pivots.square().gather(1, order.argsort(1)))


def _best_grids(groups: Tensor, costs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of each group, along the last axis, whose nearest codes cost least."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    shares = groups.new_tensor(_CLIPPINGS).view(-1, *[1] * groups.ndim)
    least = max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, 1e-30)
    scales = ((high - low) * shares / _LARGEST_CODE).clamp(min=least).to(dtype).float()
    zeros = (-low * shares / scales).round().clamp(max=_LARGEST_CODE)

    def cost(scale: Tensor, zero: Tensor) -> Tensor:
        nearest: Tensor = (groups / scale).round_().clamp_(-zero, _LARGEST_CODE - zero).mul_(scale)
        return nearest.sub_(groups).square_().mul_(costs).sum(-1, keepdim=True)

    best = torch.stack(list(map(cost, scales, zeros))).argmin(0, keepdim=True)
    return scales.gather(0, best)[0, ..., 0], zeros.gather(0, best)[0, ..., 0]


def _grids(weights: Tensor, costs: Tensor, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[B, N, G] each."""

    def grouped(x: Tensor) -> Tensor:
        return torch.unflatten(F.pad(x, (0, -x.shape[-1] % group_size)), -1, (-1, group_size))

    step = max((_CPU_CHUNK if weights.is_cpu else _GPU_CHUNK) // costs.numel(), 1)
    found = [_best_grids(grouped(rows), grouped(costs)[:, None], dtype) for rows in weights.split(step, 1)]
    return torch.cat([scales for scales, _ in found], 1), torch.cat([zeros for _, zeros in found], 1)


def _require_finite(layer: str, scales: Tensor, dtype: torch.dtype) -> None:
    if not scales.isfinite().all():
        raise ValueError(f"{layer} has a weight that is not finite, or is too large for {dtype}")


def _codes(weights: Tensor, carry: _Carry, grid: _Grid) -> Tensor:
    """uint8 [B, N, K]. In between a column is a row, [B, K, N], in the order of rounding."""
    batches = torch.arange(len(weights), device=weights.device)[:, None]
    errors = weights.mT[batches, carry.order].contiguous()  # the weights, until their column is rounded
    codes = torch.empty_like(errors, dtype=torch.uint8)
    for first in range(0, errors.shape[1], _BLOCK):
        block = slice(first, first + _BLOCK)
        own, within = errors[:, block], carry.shares[:, block, block].tril(-1)
        scale, zero = (x.mT[batches, carry.order[:, block] // grid.group_size] for x in grid[:2])
        wanted = torch.baddbmm(own, carry.shares[:, block, :first], errors[:, :first])
        columns = (x.split(1, 1) for x in (own, wanted, within, scale, -zero, grid.largest_code - zero))
        for error, steps, shares, size, lowest, highest in zip(*columns, strict=True):
            steps.baddbmm_(shares, own).div_(size).round_().clamp_(lowest, highest)
            error.addcmul_(steps, size, value=-1)
        codes[:, block] = wanted + zero
    return codes[batches, carry.order.argsort(1)].mT.contiguous()


def round_in_groups(
    layer: str, weights: Tensor, hessians: Tensor, group_size: int, dtype: torch.dtype
) -> Rounded:
    """To 4 bits, from weights [B, N, K] and Hessians [B, K, K] in fp32. `dtype` holds the scales exactly."""
    carry = _carry(hessians)
    scales, zeros = _grids(weights, carry.costs, group_size, dtype)
    _require_finite(layer, scales, dtype)
    codes = _codes(weights, carry, _Grid(scales, zeros, group_size, _LARGEST_CODE))
    return Rounded(codes, scales.to(dtype), zeros.to(torch.int8))


def round_to_int8(layer: str, weight: Tensor, hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of one weight [N, K], on any device, and each row's scale. Both are on the CPU."""
    carry, codes, scales = _carry(hessian[None]), [], []
    for part in weight.split(_INT8_ROWS):
        rows = part.to(hessian)[None]
        scale = rows.abs().amax(2, keepdim=True).clamp(min=1e-30) / _LARGEST_INT8
        _require_finite(layer, scale, torch.float32)
        grid = _Grid(scale, torch.full_like(scale, _LARGEST_INT8), weight.shape[1], 2 * _LARGEST_INT8)
        codes.append((_codes(rows, carry, grid)[0].short() - _LARGEST_INT8).to("cpu", torch.int8))
        scales.append(scale.flatten().cpu())
    return torch.cat(codes), torch.cat(scales)
