"""What the readers of all layouts share: checked settings, a layer's checked tensors, and bit fields."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ortops.export.deferred import DeferredTensor, values_of
from ortops.export.quantization.weight import QuantisedWeight
from ortops.runtime import arrays

CURE = "export the unquantised model, with quantize if you want fewer bits"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_GROUP_STEPS = {4: 32, 8: 128}  # by bits


class Settings:
    """A quantization_config, or a part of one. Its errors say where it is from."""

    def __init__(self, where: str, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{where} is {values!r}, expected an object of settings: correct it")
        self.where, self.values = where, values

    def refusal(self, key: str, reason: str) -> ValueError:
        value = repr(self.values.get(key))
        return ValueError(
            f"{self.where} has {key}={value[:100]}{'...' * (len(value) > 100)}, {reason}: {CURE}"
        )

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def part(self, key: str) -> "Settings":
        return Settings(f"{key} in {self.where}", self.get(key, {}))

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        """A text is given in lower case."""
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(value == choice and type(value) is type(choice) for choice in choices):
            raise self.refusal(key, f"expected {' or '.join(map(repr, choices))}")
        return value

    def group_size(self, key: str, bits: int, default: int | None = None) -> int | None:
        """None for whole rows."""
        size = self.get(key, default)
        if type(size) is not int or (size != -1 and (size < 1 or size % _GROUP_STEPS[bits])):
            raise self.refusal(key, f"expected -1 or a multiple of {_GROUP_STEPS[bits]} for {bits} bits")
        return None if size == -1 else size

    def block(self, key: str, bits: int) -> tuple[int, int]:
        """Its rows and its columns."""
        size, step = self.get(key), _GROUP_STEPS[bits]
        is_pair = isinstance(size, list) and len(size) == 2 and all(type(x) is int and x > 0 for x in size)
        if not is_pair or size[1] % step:
            raise self.refusal(key, f"expected [rows, columns] with a multiple of {step} columns")
        return size[0], size[1]

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise self.refusal(key, f"in which {text!r} is no regular expression ({error})") from error

    def require_only(self, known: str, lacking: Mapping[str, str] | None = None) -> None:
        """`lacking` names what some other settings turn on."""
        for key, value in self.values.items():
            if key in known.split() or value in (None, {}, []):
                continue
            if key not in (lacking or {}):
                raise self.refusal(key, "a setting that ortops does not know, and that may change the model")
            if lacking and value:
                raise self.refusal(key, f"and ortops lacks {lacking[key]}")


class Layer:
    """One module's tensors in a checkpoint. Taking one removes it from the checkpoint's."""

    def __init__(self, checkpoint: str, name: str, tensors: dict[str, Tensor]) -> None:
        self.name, self._checkpoint, self._tensors = name, checkpoint, tensors

    def refusal(self, reason: str, cure: str = CURE) -> ValueError:
        return ValueError(f"{self.name} in {self._checkpoint} {reason}: {cure}")

    def peek(self, key: str) -> Tensor | None:
        return self._tensors.get(f"{self.name}.{key}")

    def take(self, key: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]) -> Tensor:
        """Of one of the shapes, in which None is any size."""
        cure = "correct its quantisation settings, or save it again"
        if (x := self._tensors.pop(f"{self.name}.{key}", None)) is None:
            raise self.refusal(f"has no {key}", cure)
        if x.dtype not in dtypes:
            expected = " or ".join(map(arrays.dtype_name, dtypes))
            raise self.refusal(f"has its {key} in {arrays.dtype_name(x.dtype)}, expected {expected}")
        for shape in (shape for shape in shapes if len(shape) == x.ndim and x.numel()):
            if all(size in (None, own) for size, own in zip(shape, x.shape, strict=True)):
                return x
        expected = str(list(shapes[0])).replace("None", "any")
        raise self.refusal(f"has a {key} of shape {list(x.shape)}, and its settings give {expected}", cure)

    def block_scales(self, key: str, shape: Sequence[int], block: tuple[int, int]) -> Tensor:
        """[rows, groups], for a weight of this `shape` with one scale for each block."""
        return by_rows(self.take(key, FLOATS, *block_shapes(shape, block)), shape[0], block[0])

    def group_index(self, key: str, columns: int, size: int) -> Tensor | None:
        """None if the groups are in order."""
        if self.peek(key) is None:
            return None
        index = values_of(self.take(key, [torch.int32, torch.int64], [columns]))
        plain = torch.arange(columns, device="cpu") // size
        if not torch.equal(index.long().sort().values, plain):
            raise self.refusal(f"has a {key} that does not put {size} columns into each group")
        return None if torch.equal(index.long(), plain) else index


class Layout(ABC):
    """Reads one library's checkpoints."""

    name: ClassVar[str]
    transposes_conv1d: ClassVar[bool] = False  # so that it is stored as a Linear would be

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.files: list[str] = []  # that may hold the tensors, before transformers' own
        self.last_files: list[str] = []  # and after them
        self.quantises_activations = self.quantises_cache = False

    @abstractmethod
    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        """Takes the layer's quantised weights, if it has any. Gives their tensors, by their names in it."""


def as_weight(weight: QuantisedWeight) -> dict[str, Tensor]:
    return {"weight": weight.tensor(torch.float32)}


def derived(x: Tensor, read: Callable[[Tensor], Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`read(x)`, deferred."""
    return DeferredTensor.of(lambda: read(values_of(x)), shape, dtype)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def block_shapes(shape: Sequence[int], block: tuple[int, int]) -> list[list[int]]:
    """In which the libraries save one number for each block."""
    rows, columns = map(ceil_div, shape, block)
    return [[rows, columns], [rows, 1, columns, 1], *[[rows]] * (columns == 1), *[[]] * (rows * columns == 1)]


def by_rows(x: Tensor, rows: int, block_rows: int) -> Tensor:
    """[rows, groups], from one number for each block."""
    blocks = ceil_div(rows, block_rows)

    def repeated(values: Tensor) -> Tensor:
        return values.reshape(blocks, -1).repeat_interleave(block_rows, 0)[:rows]

    return derived(x, repeated, [rows, x.numel() // blocks], x.dtype)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [..., count], from words that each hold a run of the last axis, from their lowest bits up."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return (octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2))[..., :count]


def signed(octets: Tensor) -> Tensor:
    """int8, from 8-bit codes around 128."""
    return (octets ^ 128).view(torch.int8)
