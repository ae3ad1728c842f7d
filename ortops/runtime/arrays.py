"""numpy arrays and torch tensors as raw memory, which is how ORT takes every dtype from any device."""

import ctypes
import functools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortops import _C

_PER_THREAD_STREAM = 2  # cudaStreamPerThread


def _numpy_dtypes() -> dict[int, np.dtype[Any]]:
    """Of ONNX's types, those with one element in a whole number of bytes."""
    names = ["BOOL", "FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2"]
    names += [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
    numbers = [onnx.TensorProto.DataType.Value(name) for name in names]
    return {number: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number)) for number in numbers}


NUMPY_DTYPES = _numpy_dtypes()
# numpy (with ml_dtypes) and torch use the same names.
_ONNX_TYPES = {dtype.name: number for number, dtype in NUMPY_DTYPES.items()}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def onnx_type(dtype: object) -> int | None:
    """The ONNX number of a numpy or torch dtype."""
    return _ONNX_TYPES.get(dtype_name(dtype))


def declared_onnx_type(ort_type: str) -> int | None:
    """The ONNX number of a type in a session, like "tensor(float)". None for strings and sequences."""
    name = ort_type.removeprefix("tensor(").removesuffix(")").upper()
    number = getattr(onnx.TensorProto, name, None)
    return number if number in NUMPY_DTYPES else None


def converted(array: Any, number: int | None) -> Any:
    """Floats take a model's float type, as .npy has no bf16; integers take its type if they fit."""
    if number is None or array.dtype.kind not in "biuf":
        return array
    result = array.astype(NUMPY_DTYPES[number])
    both_floats = array.dtype.kind == "f" and "float" in result.dtype.name
    return result if both_floats or np.array_equal(result, array) else array


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


class Buffer(NamedTuple):
    """Dense memory, and the object that keeps it alive."""

    owner: Any
    address: int
    nbytes: int
    onnx_type: int
    shape: tuple[int, ...]
    gpu: int | None

    @staticmethod
    def of(array: Any) -> "Buffer":
        number = onnx_type(array.dtype)
        if number is None:
            raise TypeError(f"{dtype_name(array.dtype)} cannot be bound as raw memory")
        if not is_torch(array):
            array = np.require(array, requirements=["C", "A"])
            return Buffer(array, array.ctypes.data, array.nbytes, number, array.shape, None)
        gpu = array.get_device() if array.is_cuda else None
        if gpu is None and not array.is_cpu:
            raise ValueError(f"a tensor is on {array.device}, expected the CPU or a CUDA device")
        if array.is_neg() or not array.is_contiguous():
            array = array.detach().resolve_neg().contiguous()
        return Buffer(array, array.data_ptr(), array.nbytes, number, tuple(array.shape), gpu)

    def part(self, start: int, shape: Sequence[int]) -> "Buffer":
        """The elements from `start` on, in another shape."""
        size = NUMPY_DTYPES[self.onnx_type].itemsize
        return self._replace(
            address=self.address + start * size, nbytes=math.prod(shape) * size, shape=tuple(shape)
        )

    @staticmethod
    def of_ort_value(value: Any, gpu: int | None) -> "Buffer":
        nbytes = value.tensor_size_in_bytes()
        return Buffer(
            value, value.data_ptr() if nbytes else 0, nbytes, value.element_type(), tuple(value.shape()), gpu
        )


def transfers(targets: Sequence[Buffer], sources: Sequence[Buffer]) -> list[tuple[int, int, int]]:
    return [(to.address, source.address, source.nbytes) for to, source in zip(targets, sources, strict=True)]


class Caller:
    """The kind of array that a run's caller gave, and so gets back."""

    def __init__(self, inputs: Iterable[Buffer]) -> None:
        tensors = [buffer for buffer in inputs if is_torch(buffer.owner)]
        self._torch = sys.modules["torch"] if tensors else None
        self.gpu = next((buffer.gpu for buffer in tensors if buffer.gpu is not None), None)
        self.stream: int = _PER_THREAD_STREAM
        if self._torch is not None and self.gpu is not None:
            # As torch.compile's code does. torch.cuda.current_stream costs several microseconds more.
            self.stream = self._torch._C._cuda_getCurrentRawStream(self.gpu)

    def wait(self) -> None:
        """Waits for the work that torch has queued, as ORT runs on a stream of its own."""
        if self.gpu is not None:
            _C.copy([], self.gpu, self.stream)

    def copies_of(self, sources: Sequence[Buffer]) -> list[Any]:
        """New arrays. A view would not do: ORT reuses its memory with no regard for torch's streams."""
        targets = [Buffer.of(self._empty(like.shape, NUMPY_DTYPES[like.onnx_type])) for like in sources]
        gpu = next((buffer.gpu for buffer in sources if buffer.gpu is not None), None)
        if gpu is None:
            for to, source, nbytes in transfers(targets, sources):
                ctypes.memmove(to, source, nbytes)
        else:
            _C.copy(transfers(targets, sources), gpu, self.stream)
        return [target.owner for target in targets]

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        if self._torch is None:
            return np.empty(shape, dtype)
        device = "cpu" if self.gpu is None else f"cuda:{self.gpu}"
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype.name), device=device)
