"""Holds a decoder's codes on disk between rounding and writing, as together they may not fit in memory."""

import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ortops.export.deferred import DeferredTensor, values_of
from ortops.export.ops.four_bit import pack_4bit, unpack_4bit
from ortops.export.quantization.gptq import Rounded
from ortops.export.quantization.int4 import dequantised
from ortops.export.quantization.weight import QuantisedWeight


class StoredWeight(NamedTuple):
    weight: QuantisedWeight
    values: Callable[[torch.device], Tensor]  # in fp32, dequantised on that device

    def tensor(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """As `QuantisedWeight.tensor`, on any device."""
        shape, rows = self.weight.codes.shape, self.weight.rows()
        return DeferredTensor.of(lambda: self.values(device).to(dtype), shape, dtype, device, origin=rows)


class CodeFile:
    """It has no name, and goes with the last of its weights."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (see the next line)
        weakref.finalize(self, self._file.close)

    def _add(self, x: Tensor) -> Tensor:
        """Gives it back deferred."""
        start, shape, dtype = self._file.seek(0, 2), x.shape, x.dtype
        try:
            self._file.write(x.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise OSError(f"calibration needs room for the codes in {self._folder}: {error}") from error

        def read() -> Tensor:
            values = torch.empty(shape, dtype=dtype, device="cpu")
            self._file.seek(start)
            self._file.readinto(values.view(-1).view(torch.uint8).numpy().data)
            return values

        return DeferredTensor.of(read, shape, dtype)

    def add_int4(self, name: str, rounded: Rounded, group_size: int) -> StoredWeight:
        shape = rounded.codes.shape
        words, scales, zero_points = parts = [self._add(x) for x in (pack_4bit(rounded.codes), *rounded[1:])]
        codes = DeferredTensor.of(lambda: unpack_4bit(values_of(words), shape[1]), shape, torch.uint8)

        def values(device: torch.device) -> Tensor:
            packed, *rest = (values_of(x).to(device) for x in parts)
            return dequantised(Rounded(unpack_4bit(packed, shape[1]), *rest), group_size)

        return StoredWeight(QuantisedWeight(name, "int4", codes, scales, group_size, zero_points), values)

    def add_int8(self, name: str, codes: Tensor, scales: Tensor) -> StoredWeight:
        """With a scale for each row."""
        codes, scales = self._add(codes), scales[:, None]
        weight = QuantisedWeight(name, "int8", codes, scales, codes.shape[1])
        return StoredWeight(weight, lambda device: values_of(codes).to(device) * scales.to(device))
