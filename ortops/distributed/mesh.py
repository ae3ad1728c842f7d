"""A mesh of dp x tp ranks: who holds which part of a tensor, and who sums with whom."""

import atexit
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from ortops.runtime.environment import CPU, CUDA

if TYPE_CHECKING:
    from ortops.distributed.connection import Connection

Array = TypeVar("Array")
Value = TypeVar("Value")

GROUPS = ("dp", "tp", "all")


class Place(NamedTuple):
    """A rank's place in a group: the attributes of an AllReduce node."""

    group: str
    size: int
    rank: int


class Mesh:
    """One rank's view of dp x tp ranks. Those of a tensor-parallel group are adjacent.

    The rank is the one that torchrun gave this process. With `rank`, one process can export any rank's graph.
    """

    connected: "Mesh | None" = None  # a process has one at a time

    def __init__(self, dp: int = 1, tp: int = 1, *, rank: int | None = None) -> None:
        for name, size in (("dp", dp), ("tp", tp)):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"Mesh: {name} is {size!r}, expected a positive integer")
        self.dp, self.tp, self.size = dp, tp, dp * tp
        if rank is None:
            rank = self._launched_rank()
        if not isinstance(rank, int) or not 0 <= rank < self.size:
            raise ValueError(f"Mesh: rank is {rank!r}, expected 0 to {self.size - 1}")
        self.rank = rank
        self.dp_rank, self.tp_rank = divmod(rank, tp)
        self._connection: Connection | None = None

    def __repr__(self) -> str:
        return f"Mesh(dp={self.dp}, tp={self.tp}, rank={self.rank})"

    def __deepcopy__(self, _: Any) -> Self:
        """Copies of a module share its mesh."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def _launched_rank(self) -> int:
        distributed = getattr(sys.modules.get("torch"), "distributed", None)
        if distributed and distributed.is_available() and distributed.is_initialized():
            rank, world = distributed.get_rank(), distributed.get_world_size()
        else:
            rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if world != self.size:
            raise ValueError(
                f"Mesh: dp={self.dp} x tp={self.tp} needs {self.size} ranks, and the world size is {world}: "
                f"start it with `torchrun --nproc-per-node {self.size}`"
            )
        return int(rank)

    def groups(self, group: str) -> list[list[int]]:
        """The ranks of each group of this kind."""
        if group not in GROUPS:
            raise ValueError(f"Mesh: group is {group!r}, expected one of {', '.join(GROUPS)}")
        ranks = list(range(self.size))
        if group == "dp":
            return [ranks[first :: self.tp] for first in range(self.tp)]
        size = self.tp if group == "tp" else self.size
        return [ranks[first : first + size] for first in range(0, self.size, size)]

    def place(self, group: str) -> Place:
        (mine,) = (ranks for ranks in self.groups(group) if self.rank in ranks)
        return Place(group, len(mine), mine.index(self.rank))

    def share_of(self, count: int, group: str, what: str) -> int:
        """How many of `count` things, such as heads, each rank of the group takes."""
        size = self.place(group).size
        if count % size:
            raise ValueError(f"{group}={size} does not divide the {count} {what}")
        return count // size

    def shard(self, array: Array, *, dp: int | None = None, tp: int | None = None) -> Array:
        """This rank's part of a tensor or a numpy array, as a view. `dp` and `tp` name the axes to split."""
        part: Any = array
        for group, axis in (("dp", dp), ("tp", tp)):
            if axis is None:
                continue
            if not -part.ndim <= axis < part.ndim:
                raise ValueError(f"Mesh: {group} names axis {axis}, and the shape is {list(part.shape)}")
            size = self.share_of(part.shape[axis], group, f"entries on axis {axis} of {list(part.shape)}")
            first = self.place(group).rank * size
            part = part[(*[slice(None)] * (axis % part.ndim), slice(first, first + size))]
        return part  # type: ignore[no-any-return]

    def index_offset(self, batch: int, heads: int) -> tuple[int, int]:
        """Attention's `index_offset`, for a rank's own batch size and number of heads."""
        return self.dp_rank * batch, self.tp_rank * heads

    def connect(self, device: Any = None, *, timeout: float = 300.0) -> Self:
        """Joins the other ranks through torch.distributed, and registers the groups with the library.

        `device` is "cpu", "cuda" (the GPU of LOCAL_RANK) or "cuda:N"; by default CUDA where that works.
        Joining, and each later sum, fails after `timeout` seconds without another rank.
        """
        if Mesh.connected:
            raise RuntimeError(f"{Mesh.connected} is connected already: close it first")
        if not timeout > 0:
            raise ValueError(f"Mesh: timeout is {timeout!r}, expected a positive number of seconds")
        if (launched := self._launched_rank()) != self.rank:
            raise ValueError(f"{self} cannot connect in the process of rank {launched}")
        from ortops.distributed.connection import Connection, Layout  # only now, as it needs torch

        groups = {group: self.groups(group) for group in GROUPS}
        layout = Layout(repr(self), f"dp={self.dp} x tp={self.tp}", self.rank, groups)
        self._connection = Connection(layout, device, timeout)
        Mesh.connected = self
        atexit.register(self._close, together=False)
        return self

    def from_first(self, value: Value) -> Value:
        """The value that the first rank of this tensor-parallel group passes. All of them must call."""
        if not self._connection:
            raise RuntimeError(f"{self} is not connected: call connect()")
        return self._connection.from_first(value) if self.tp > 1 else value

    def agrees_on(self, value: object) -> bool:
        """Whether all ranks of this tensor-parallel group pass equal values. All of them must call."""
        if not self._connection:
            raise RuntimeError(f"{self} is not connected: call connect()")
        return self.tp == 1 or self._connection.agrees_on(value)

    def close(self) -> None:
        """Waits for the other ranks, and releases the groups."""
        self._close(together=True)

    def _close(self, together: bool) -> None:
        if connection := self._connection:
            self._connection = Mesh.connected = None
            atexit.unregister(self._close)
            connection.close(together)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._close(together=error is None)

    @property
    def _gpu(self) -> int | None:
        if not self._connection:
            raise RuntimeError(f"{self} has no device until it is connected: call connect()")
        return self._connection.gpu

    @property
    def device(self) -> str:
        """For torch: "cpu" or "cuda:N"."""
        return "cpu" if self._gpu is None else f"cuda:{self._gpu}"

    @property
    def providers(self) -> list[tuple[str, dict[str, Any]]]:
        """For a session on that device."""
        return [(CPU, {}) if self._gpu is None else (CUDA, {"device_id": self._gpu})]
