"""A weight that is stored as codes with group scales, and the deferred tensors that stand for it.

Such a tensor reads as the dequantised values, so a model runs on it and a description takes views of it as
of any weight. `rows_of` finds the codes behind a view again.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ortops.export.deferred import DeferredTensor, values_of
from ortops.formats import four_bit

Kind = Literal["int4", "fp4", "int8", "fp8"]

CODE_DTYPES: dict[Kind, torch.dtype] = {
    "int4": torch.uint8,
    "fp4": torch.uint8,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
_CHUNK = 2**22  # codes that are widened at a time


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    """w[n, k] = (codes[n, k] - zero_points[n, g]) * scales[n, g], where g is column k's group.

    The codes, the scales and the zero points may be deferred.
    """

    name: str
    kind: Kind
    codes: Tensor  # [N, K], one in each byte
    scales: Tensor  # [N, G], of any float
    group_size: int  # any, up to K
    zero_points: Tensor | None = None  # int8 [N, G] of 0 to 31, for int4 alone, where None means 8
    group_index: Tensor | None = None  # [K]: each column's group under act-order, and else k // group_size

    def __post_init__(self) -> None:
        rows, columns = self.codes.shape
        groups = (rows, -(-columns // self.group_size))
        assert self.codes.dtype == CODE_DTYPES[self.kind] and self.scales.shape == groups
        assert self.zero_points is None or (self.kind == "int4" and self.zero_points.shape == groups)
        assert self.group_index is None or self.group_index.shape == (columns,)

    def groups(self) -> Tensor:
        """Each column's."""
        if self.group_index is None:
            return torch.arange(self.codes.shape[1], device="cpu") // self.group_size
        return self.group_index.cpu().long()

    def read_codes(self) -> Tensor:
        return values_of(self.codes).cpu()

    def read_scales(self) -> Tensor:
        return values_of(self.scales).cpu().float()

    def read_zero_points(self) -> Tensor:
        if self.zero_points is not None:
            return values_of(self.zero_points).cpu()
        middle = four_bit.MIDDLE_ZERO_POINT if self.kind == "int4" else 0
        return torch.full(self.scales.shape, middle, dtype=torch.int8, device="cpu")

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """Computed in fp32, and rounded once."""
        whole, groups = torch.empty(self.codes.shape, dtype=dtype, device="cpu"), self.groups()
        tensors = whole, self.read_codes(), self.read_scales(), self.read_zero_points()
        fp4_values = torch.tensor(four_bit.FP4_VALUES, dtype=torch.float32, device="cpu")
        step = max(_CHUNK // len(groups), 1)
        for place, codes, scales, zero_points in zip(*(x.split(step) for x in tensors), strict=True):
            values = fp4_values[codes.int()] if self.kind == "fp4" else codes.float()
            each = groups.expand(codes.shape)
            if self.kind == "int4":
                values -= zero_points.gather(1, each)
            place.copy_(values.mul_(scales.gather(1, each)))
        return whole

    def tensor(self, dtype: torch.dtype) -> Tensor:
        """[N, K], deferred."""
        return self.rows().tensor(dtype)

    def rows(self) -> "QuantisedRows":
        rows, columns = self.codes.shape
        return QuantisedRows((self,), torch.arange(rows, device="cpu"), slice(0, columns))


@dataclass(frozen=True, eq=False)
class QuantisedRows:
    """A tensor [..., columns] whose rows are those of some quantised weights."""

    weights: tuple[QuantisedWeight, ...]
    indices: Tensor  # [...], of the weights' rows end to end
    columns: slice

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.indices.shape, self.columns.stop - self.columns.start)

    @staticmethod
    def joined(parts: Sequence["QuantisedRows"], join: Callable[[list[Tensor]], Tensor]) -> "QuantisedRows":
        """`join` is given the parts' indices. A weight that several parts have is still read once."""
        assert all(part.columns == parts[0].columns for part in parts)
        sets = list(dict.fromkeys(part.weights for part in parts))
        sizes = (sum(len(weight.codes) for weight in weights) for weights in sets)
        firsts = dict(zip(sets, itertools.accumulate(sizes, initial=0), strict=False))
        indices = join([part.indices + firsts[part.weights] for part in parts])
        return QuantisedRows(tuple(itertools.chain(*sets)), indices, parts[0].columns)

    def _pieces(self) -> Iterator[tuple[QuantisedWeight, Tensor, Tensor]]:
        """Each weight that is used, with the flat places of its rows, and which rows those are."""
        indices, places = self.indices.flatten().sort()
        firsts = [*itertools.accumulate((len(weight.codes) for weight in self.weights), initial=0)]
        bounds = torch.searchsorted(indices, torch.tensor(firsts, device="cpu")).tolist()
        for weight, first, (start, end) in zip(
            self.weights, firsts, itertools.pairwise(bounds), strict=False
        ):
            if start < end:
                yield weight, places[start:end], indices[start:end] - first

    def used(self) -> list[QuantisedWeight]:
        return [weight for weight, _, _ in self._pieces()]

    def gathered(self, read: Callable[[QuantisedWeight], Tensor], width: int, dtype: torch.dtype) -> Tensor:
        """[..., width], from what `read` gives for all rows of one weight at a time."""
        whole = torch.empty(self.indices.numel(), width, dtype=dtype, device="cpu")
        for weight, places, rows in self._pieces():
            own = read(weight)
            if len(own) == len(rows) == len(whole) and torch.equal(rows, places):
                whole = own
            else:  # fp8 cannot be indexed
                plain = torch.uint8 if dtype.itemsize == 1 else dtype
                whole.view(plain).index_copy_(0, places, own.view(plain).index_select(0, rows))
        return whole.reshape(*self.indices.shape, width)

    def tensor(self, dtype: torch.dtype) -> Tensor:
        def values() -> Tensor:
            return self.gathered(lambda x: x.dequantised(dtype)[:, self.columns], self.shape[-1], dtype)

        return DeferredTensor.of(values, self.shape, dtype, origin=self)


def is_quantised(x: Tensor) -> bool:
    return isinstance(x, DeferredTensor) and isinstance(x.origin, QuantisedRows)


def _whole(x: Tensor) -> QuantisedRows:
    assert isinstance(x, DeferredTensor) and isinstance(x.origin, QuantisedRows)
    return x.origin


def weights_of(x: Tensor) -> tuple[QuantisedWeight, ...]:
    """Of the whole quantised tensor that x is a view of."""
    return _whole(x).weights


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same view of the same codes, whose values are rounded to `dtype` instead."""
    return _whole(x).tensor(dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def rows_of(x: Tensor) -> QuantisedRows:
    """Of a view of a quantised tensor, whose last axis is still that of the inputs."""
    whole = _whole(x)
    width = whole.shape[-1]
    first_row, first_column = divmod(int(x.storage_offset()), width)
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape[:-1], x.stride(), strict=False)]
    if x.stride(-1) != 1 or first_column + x.shape[-1] > width or any(stride % width for stride in strides):
        raise ValueError(
            f"{whole.weights[0].name} is quantised along its outputs, expected along its inputs: "
            "export the unquantised model"
        )
    flat = whole.indices.flatten().contiguous()
    rows = flat.as_strided(
        x.shape[:-1], [stride // width for stride in strides], flat.storage_offset() + first_row
    )
    first_column += whole.columns.start
    return QuantisedRows(whole.weights, rows, slice(first_column, first_column + x.shape[-1]))
