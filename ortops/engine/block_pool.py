"""The blocks of one group of layers: who holds them, and which can be found again by their tokens."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """A block is held, cached (nobody holds it, and it has a digest) or free.

    `grow(blocks)` gives memory to so many, or says that it cannot. Beyond the most blocks ever held at once,
    the pool grows by `retained` to keep cached ones. After that, the least recently used one makes room.
    """

    def __init__(self, window: int | None, capacity: int, grow: Callable[[int], bool], retained: int) -> None:
        self.window, self.capacity, self._grow, self._retained = window, capacity, grow, retained
        self.references: list[int] = []  # for each block that has memory
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._most_held = 0

    @property
    def held(self) -> int:
        return len(self.references) - len(self._free) - len(self._cached)

    def allocate(self) -> int | None:
        self._most_held = max(self._most_held, self.held + 1)
        if not self._free and len(self.references) < min(self._most_held + self._retained, self.capacity):
            self._add_blocks()
        if self._free:
            block = self._free.pop()
        elif self._cached:
            block, _ = self._cached.popitem(last=False)
            del self._by_digest[self._digests.pop(block)]
        else:
            return None
        self.references[block] = 1
        return block

    def _add_blocks(self) -> None:
        size = len(self.references)
        for wanted in (min(size + size // 4 + 1, self.capacity), size + 1):
            if self._grow(wanted):
                self.references += [0] * (wanted - size)
                self._free += reversed(range(size, wanted))
                return

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def hold(self, block: int) -> None:
        self.references[block] += 1
        self._cached.pop(block, None)

    def publish(self, block: int, digest: bytes) -> None:
        """For a block that nothing writes again. Of two with the same tokens, the first is found."""
        if digest not in self._by_digest and block not in self._digests:
            self._by_digest[digest], self._digests[block] = block, digest

    def release(self, blocks: Iterable[int]) -> None:
        """The first of them is the first to make room. -1 is no block."""
        for block in blocks:
            if block < 0:
                continue
            self.references[block] -= 1
            if self.references[block]:
                continue
            if block in self._digests:
                self._cached[block] = None
            else:
                self._free.append(block)

    def forget(self) -> None:
        """No block can be found any more."""
        self._free += self._cached
        for record in (self._cached, self._by_digest, self._digests):
            record.clear()
