"""Quantised weights as WeightOnlyLinear and MoE read them. Their values stay the same."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from ortops.export.built.builder import Builder
from ortops.export.quantization.weight import (
    CODE_DTYPES,
    Kind,
    QuantisedRows,
    QuantisedWeight,
    is_quantised,
    rows_of,
)
from ortops.formats import four_bit
from ortops.runtime import arrays

_WHOLE_ROW = 0
_GROUP_SIZES = {4: sorted(four_bit.GROUP_SIZES, reverse=True), 8: [_WHOLE_ROW, 128]}  # the fastest first
_CHUNK = 2**24  # codes that are packed at a time


class Storage(NamedTuple):
    kind: Kind
    group_size: int
    has_zero_points: bool

    @property
    def bits(self) -> int:
        return _bits(self.kind)


class Stored(NamedTuple):
    """A node's inputs."""

    weight: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None
    nbytes: int


def _bits(kind: Kind) -> int:
    return 4 if kind in ("int4", "fp4") else 8


def _groups(weight: QuantisedWeight, rows: QuantisedRows, order: Tensor | None) -> Tensor:
    """The weight's own group of each stored column."""
    groups = weight.groups()[rows.columns]
    return groups if order is None else groups[order]


def column_order(part: Tensor) -> Tensor | None:
    """Under act-order, the order of the columns that puts each group's side by side."""
    if not is_quantised(part):
        return None
    rows = rows_of(part)
    groups = _groups(rows.used()[0], rows, None)
    return groups.argsort(stable=True) if (groups.diff() < 0).any() else None


def are_alike(parts: Sequence[Tensor]) -> bool:
    """Whether one node can hold them all."""

    def traits(part: Tensor) -> object:
        order = column_order(part)
        return is_quantised(part) and (rows_of(part).used()[0].kind, order is None or order.tolist())

    return all(traits(part) == traits(parts[0]) for part in parts[1:])


def storage_for(tensors: Sequence[QuantisedRows], order: Tensor | None = None) -> Storage:
    """One for all of them, with the largest groups that each lie within a group of the weights."""
    used = [(weight, rows) for rows in tensors for weight in rows.used()]
    first = used[0][0]
    sizes = [32] if first.kind == "fp4" else _GROUP_SIZES[_bits(first.kind)]
    for weight, rows in used:
        if weight.kind != first.kind:
            raise ValueError(
                f"{first.name} is in {first.kind} and {weight.name} in {weight.kind}, and a layer's experts "
                "must be of one kind: quantise them alike"
            )
        starts = _groups(weight, rows, order).diff().nonzero() + 1
        fitting = [size for size in sizes if not (starts % size if size else starts).any()]
        if not fitting:
            raise ValueError(_why_no_groups(weight, rows, min(filter(None, sizes))))
        sizes = fitting
    return Storage(first.kind, sizes[0], any(weight.zero_points is not None for weight, _ in used))


def _why_no_groups(weight: QuantisedWeight, rows: QuantisedRows, least: int) -> str:
    name, width = weight.name, rows.shape[-1]
    if width < weight.codes.shape[1] and weight.group_index is not None:
        return f"{name} has act-order, which spreads each of its groups over all ranks: export it with tp=1"
    if width < weight.codes.shape[1]:
        return (
            f"a rank has {width} columns of {name}, which cuts its groups of {weight.group_size} into pieces "
            f"that are no multiple of {least}: export it with a smaller tp"
        )
    if weight.group_index is not None:
        return (
            f"{name} has act-order (g_idx), which experts cannot have, and a linear layer only with "
            "whole groups: quantise the model without it"
        )
    return f"{name} has {weight.kind} groups of {weight.group_size}, expected a multiple of {least}"


def _packed(codes: Tensor) -> Tensor:
    chunks = codes.split(max(_CHUNK // codes.shape[1], 1))
    return torch.cat([torch.from_numpy(four_bit.pack(chunk.numpy())) for chunk in chunks])


def _rounded_scales(name: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale far below the others may lose more than a rounding, as a weight of that size would."""
    rounded, sizes = scales.to(dtype), scales.abs()
    if not scales.isfinite().all():
        raise ValueError(f"{name} has a scale that is not finite: quantise the model again")
    lost = (rounded.float() - scales).abs() > torch.finfo(dtype).eps * sizes.clamp(min=sizes.median())
    if lost.any():
        raise ValueError(
            f"{name} has a scale of {scales[lost][0]:.3g}, which is outside the range of "
            f"{arrays.dtype_name(dtype)}: export it in bf16 or fp32"
        )
    return rounded


def store(
    op: Builder,
    name: str,
    rows: QuantisedRows,
    storage: Storage,
    floats: torch.dtype,
    order: Tensor | None = None,
    factor: float = 1.0,
    group_axis: bool = True,
) -> Stored:
    """`order` is that of the columns. Scales are [..., groups, rows], or without that `group_axis`."""
    *lead, columns = rows.shape
    step, is_packed = storage.group_size or columns, storage.bits == 4
    count, scale_dtype = -(-columns // step), floats if is_packed else torch.float32

    def codes(weight: QuantisedWeight) -> Tensor:
        own = weight.read_codes().view(torch.uint8)[:, rows.columns]
        own = own if order is None else own.index_select(1, order)
        return _packed(own) if is_packed else own.view(weight.codes.dtype)

    def scales(weight: QuantisedWeight) -> Tensor:
        own = weight.read_scales()[:, _groups(weight, rows, order)[::step]] * factor
        return _rounded_scales(weight.name, own, scale_dtype)

    def zero_points(weight: QuantisedWeight) -> Tensor:
        return weight.read_zero_points()[:, _groups(weight, rows, order)[::step]]

    for weight in rows.used():  # a refusal should not wait until the layers before this one are written
        scales(weight)

    def for_groups(suffix: str, read: Callable[[QuantisedWeight], Tensor], dtype: torch.dtype) -> ir.Value:
        shape = [*lead[:-1], count, lead[-1]] if group_axis else lead
        return op.computed(
            f"{name}.{suffix}", lambda: rows.gathered(read, count, dtype).mT.contiguous(), shape, dtype
        )

    width, kind = (
        (four_bit.words_for(columns), torch.int32) if is_packed else (columns, CODE_DTYPES[storage.kind])
    )
    row_bytes = width * kind.itemsize + count * (scale_dtype.itemsize + storage.has_zero_points)
    return Stored(
        op.computed(f"{name}.weight", lambda: rows.gathered(codes, width, kind), [*lead, width], kind),
        for_groups("weight_scale", scales, scale_dtype),
        for_groups("zero_point", zero_points, torch.int8) if storage.has_zero_points else None,
        rows.indices.numel() * row_bytes,
    )


def linear_rows(parts: Sequence[Tensor], row_order: Tensor | None) -> QuantisedRows:
    """[outputs, inputs]."""
    rows = QuantisedRows.joined(
        [rows_of(part) for part in parts], lambda indices: torch.cat([x.flatten() for x in indices])
    )
    return rows if row_order is None else replace(rows, indices=rows.indices[row_order])


def expert_rows(parts: Sequence[Tensor]) -> QuantisedRows:
    """[experts, outputs, inputs]."""
    return QuantisedRows.joined([rows_of(part) for part in parts], lambda indices: torch.cat(indices, 1))
