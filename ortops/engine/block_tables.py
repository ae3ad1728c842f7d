"""Gives requests their blocks in every group, reuses prefixes, and takes the blocks back."""

import hashlib
import sys
from array import array
from collections.abc import Sequence

from ortops.engine.block_pool import BlockPool
from ortops.engine.request import Request


class BlockTables:
    """Steps run in the order of their plans. So a block may be published, or given to another request, as
    soon as the last step that writes it has been planned.
    """

    def __init__(
        self, pools: Sequence[BlockPool], source_pool: BlockPool | None, block_size: int, reuses: bool = True
    ) -> None:
        self.pools, self.source_pool, self.block_size, self._reuses = pools, source_pool, block_size, reuses
        # What a lone request can have: tokens in all, and in one step.
        self.most_tokens = self.most_chunk = sys.maxsize
        for pool in pools:
            slots = pool.capacity * block_size
            if pool.window and (beside_window := slots - pool.window - 2 * block_size) > 0:
                self.most_chunk = min(self.most_chunk, beside_window)
            else:
                self.most_tokens = min(self.most_tokens, slots)
        self.most_source_tokens = source_pool.capacity * block_size if source_pool else 0

    def _blocks_for(self, slots: int) -> int:
        return -(-slots // self.block_size)

    def _first_needed(self, pool: BlockPool, computed: int) -> int:
        """With one slot more than the next token sees, as a draft head may read the last token again."""
        return max(computed - pool.window, 0) // self.block_size if pool.window else 0

    def _digests(self, request: Request, count: int) -> list[bytes]:
        """At least so many."""
        digests, size = request.digests, self.block_size
        for index in range(len(digests), count):
            before = digests[-1] if digests else request.source.digest if request.source else b""
            tokens = request.tokens[index * size : (index + 1) * size]
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests

    def _source_digests(self, request: Request) -> list[bytes]:
        source = request.source
        return [source.digest + b"%d" % i for i in range(self._blocks_for(source.length))] if source else []

    def attach(self, request: Request) -> None:
        """Starts with the longest prefix that every group still has. The last token is left, for logits."""
        most = (len(request.tokens) - 1) // self.block_size
        for pool in (pool for pool in self.pools if not pool.window):  # hashing past its first miss can wait
            most = next((i for i in range(most) if pool.find(self._digests(request, i + 1)[i]) is None), most)
        digests = self._digests(request, most)[:most]
        found = [[pool.find(digest) for digest in digests] for pool in self.pools]
        count = most
        while lacking := [
            blocks.index(None, first, count)
            for pool, blocks in zip(self.pools, found, strict=True)
            if None in blocks[(first := self._first_needed(pool, count * self.block_size)) : count]
        ]:
            count = min(lacking)
        request.computed, request.published, request.tables = count * self.block_size, count, []
        for pool, blocks in zip(self.pools, found, strict=True):
            first = self._first_needed(pool, request.computed)
            request.tables.append(array("i", [-1] * first) + self._held(pool, blocks[first:count]))
        if pool_of_sources := self.source_pool:
            blocks = [pool_of_sources.find(digest) for digest in self._source_digests(request)]
            request.source_blocks = self._held(pool_of_sources, [] if None in blocks else blocks)

    @staticmethod
    def _held(pool: BlockPool, blocks: Sequence[int | None]) -> "array[int]":
        held = array("i", (block for block in blocks if block is not None))
        for block in held:
            pool.hold(block)
        return held

    def has_room(self, request: Request, spare_blocks: int) -> bool:
        """For all the tokens that it has now, so that it is not preempted in its prefill."""
        for pool, table in zip(self.pools, request.tables, strict=True):
            missing = self._blocks_for(len(request.tokens)) - len(table)
            if pool.window:
                missing = min(missing, self._blocks_for(pool.window) + 1)
            if pool.held + missing + spare_blocks > pool.capacity:
                return False
        return True

    def extend(self, request: Request, slots: int) -> bool:
        """Whether it now has so many, and blocks for its source. It keeps what it got either way."""
        count = self._blocks_for(slots)
        if len(request.tables[-1]) >= count:
            return True
        wanted = [(pool, table, count) for pool, table in zip(self.pools, request.tables, strict=True)]
        if self.source_pool and request.source:
            wanted.insert(
                0, (self.source_pool, request.source_blocks, self._blocks_for(request.source.length))
            )
        for pool, table, length in wanted:
            while len(table) < length:
                if (block := pool.allocate()) is None:
                    return False
                table.append(block)
        return True

    def settle(self, request: Request) -> None:
        """Publishes what earlier plans wrote, and gives back the blocks behind each window."""
        full = min(request.computed, len(request.tokens)) // self.block_size
        if full > request.published:
            if self._reuses:
                digests = self._digests(request, full)
                for pool, table in zip(self.pools, request.tables, strict=True):
                    for index in (i for i in range(request.published, full) if table[i] >= 0):
                        pool.publish(table[index], digests[index])
            request.published = full
        for pool, table in zip(self.pools, request.tables, strict=True):
            if pool.window:
                first = end = min(self._first_needed(pool, request.computed), full)
                while first and table[first - 1] >= 0:
                    first -= 1
                pool.release(table[first:end])
                table[first:end] = array("i", [-1] * (end - first))

    def publish_source(self, request: Request) -> None:
        if self.source_pool and self._reuses:
            for block, digest in zip(request.source_blocks, self._source_digests(request), strict=True):
                self.source_pool.publish(block, digest)

    def detach(self, request: Request) -> None:
        """A prefix is of no use without its start, so its end makes room first."""
        self.settle(request)
        for pool, table in zip(self.pools, request.tables, strict=True):
            pool.release(reversed(table))
        if self.source_pool:
            self.source_pool.release(request.source_blocks)
        request.tables, request.source_blocks, request.computed = [], array("i"), 0

    def forget(self) -> None:
        for pool in filter(None, (*self.pools, self.source_pool)):
            pool.forget()
