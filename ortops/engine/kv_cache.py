"""The memory behind the block pools."""

import math
import os
from collections.abc import Sequence

from onnx import TensorProto

from ortops import _C
from ortops.engine.model import Model
from ortops.formats.generation import CROSS
from ortops.runtime.arrays import NUMPY_DTYPES, Buffer

BLOCK_SIZE = 128  # the Hopper kernel's tile of keys, which TMA loads in one piece
_MOST_SLOTS = 2**28  # that PagedAttention addresses
_HEADROOM = 2**29  # of a GPU's memory, which growth leaves for a step's activations


def usual_cache_bytes(gpu: int | None) -> int:
    if gpu is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = _C.free_memory(gpu)
    return free - max(free // 10, min(free // 2, 2**31))


class Storage:
    """One graph's caches of one group and one shape: [caches, blocks, block size, heads, head size].

    For the GPU's kernels all addresses are reserved at once, since CUDA graphs hold them, and memory is
    committed as blocks are needed. Otherwise a larger array replaces this one.
    """

    def __init__(self, model: Model, group: str, names: Sequence[str], block_size: int) -> None:
        self._model, self.group, self.names = model, group, names
        axes, self._type = model.inputs[self.names[0]]
        self._block = (block_size, *map(int, axes[2:]))
        self.block_bytes = math.prod(self._block) * NUMPY_DTYPES[self._type].itemsize  # of one cache
        self.all: Buffer | None = None
        self._blocks = self._headroom = 0

    def grow(self, blocks: int, capacity: int) -> bool:
        device, caches = self._model.device, range(len(self.names))
        if blocks <= self._blocks:
            return True
        if device.gpu is not None and not self._blocks:  # a GPU that was tight from the start can spare less
            self._headroom = min(_HEADROOM, _C.free_memory(device.gpu) // 4)
        elif device.gpu is not None:
            added = (blocks - self._blocks * self._model.is_fused_on_gpu) * len(caches) * self.block_bytes
            if added + self._headroom > _C.free_memory(device.gpu):
                return False
        if device.gpu is not None and self._model.is_fused_on_gpu:
            stride, shape = capacity * self.block_bytes, (len(caches), capacity, *self._block)
            if self.all is None:
                memory = _C.SparseMemory(device.gpu, len(caches) * stride)
                self.all = Buffer(memory, memory.address, len(caches) * stride, self._type, shape, device.gpu)
            if not all(self.all.owner.commit(index * stride, blocks * self.block_bytes) for index in caches):
                return False
        else:
            larger, used = (
                device.empty([len(caches), blocks, *self._block], self._type),
                self._blocks * self.block_bytes,
            )
            if smaller := self.all:
                stride = blocks * self.block_bytes
                device.start_copies(
                    [(larger.address + i * stride, smaller.address + i * used, used) for i in caches]
                )
                device.wait()
            self.all = larger
        self._blocks = blocks
        return True

    def buffers(self) -> dict[str, Buffer]:
        assert self.all
        shape = self.all.shape[1:]
        return {
            name: self.all.part(index * math.prod(shape), shape)._replace(
                onnx_type=self._model.inputs[name].onnx_type
            )
            for index, name in enumerate(self.names)
        }

    def as_floats(self) -> Buffer:
        """For an op that only moves slots. Four codes of 8 bits make a float."""
        assert self.all
        if NUMPY_DTYPES[self._type].itemsize > 1:
            return self.all
        *others, size = self.all.shape
        return self.all._replace(onnx_type=TensorProto.FLOAT, shape=(*others, size // 4))


def _storages_of(model: Model, block_size: int) -> list[Storage]:
    """An 8-bit cache has one for its codes, and one for their scales."""
    alike: dict[tuple[str, int | str], list[str]] = {}
    for group, names in model.caches.items():
        for name in names:
            alike.setdefault((group, model.inputs[name].axes[-1]), []).append(name)
    return [Storage(model, group, names, block_size) for (group, _), names in alike.items()]


class KVCache:
    """A model's and its draft head's. Layers with the same window share block numbers, and a block table."""

    def __init__(self, models: Sequence[Model], block_size: int) -> None:
        self.block_size = block_size
        self.storages = {model: _storages_of(model, block_size) for model in models}
        self.groups = list(
            dict.fromkeys(group for model in models for group in model.caches if group != CROSS)
        )
        self._all = [storage for storages in self.storages.values() for storage in storages]
        self.block_bytes = sum(
            len(storage.names) * storage.block_bytes for storage in self._all
        )  # one of each group
        self.capacity = 0  # the most blocks of each group
        self.moves = 0  # counts the changes of address

    def limit_to(self, blocks: int) -> None:
        self.capacity = min(blocks, _MOST_SLOTS // self.block_size)

    def grow(self, group: str, blocks: int) -> bool:
        for storage in (storage for storage in self._all if storage.group == group):
            before = storage.all
            has_grown = storage.grow(blocks, self.capacity)
            self.moves += storage.all is not before
            if not has_grown:
                return False
        return True

    def buffers(self, model: Model) -> dict[str, Buffer]:
        return {name: x for storage in self.storages[model] for name, x in storage.buffers().items()}
