"""The shapes of steps. On a GPU each is a CUDA graph, so sizes are rounded up to a few buckets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ortops.engine.kv_cache import KVCache
from ortops.engine.request import Entry, Plan
from ortops.engine.runs import Layout
from ortops.formats.generation import CROSS, TABLE_PREFIX

_LEAST_PREFILL = 64  # PagedAttention takes a lower max_queries for a step without prefill
_SHORT_SLOTS = 4096  # up to which a row's equal splits stay in one cluster


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def token_bucket(count: int) -> int:
    if count <= 8:
        return power_of_two(count)
    step = 8 if count <= 32 else 16 if count <= 256 else 64 if count <= 1024 else 128
    return -(-count // step) * step


def _needs_balance(entries: Sequence[Entry]) -> bool:
    """Its two launches pay where the longest row's thread blocks would end well after all the others.

    With few rows, each is split 16 / rows ways. A block alone reads about a seventh as fast as the GPU reads
    a row's heads together, and the launches take as long as 700 slots.
    """
    lengths = [entry.start for entry in entries if entry.size == 1] or [0]
    if entries[0].request.source:
        sources = [entry.request.source.length for entry in entries if entry.request.source]
        lengths = max(lengths, sources, key=max)
    rows, longest = len(lengths), max(lengths)
    return (rows <= 8 and longest > _SHORT_SLOTS) or longest * min(rows, 16) / 16 > sum(lengths) / 7 + 700


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    max_queries: int
    width: int  # of the block tables
    source_width: int
    balance: bool
    max_prefills: int | None = None  # sequences with more than one token

    @staticmethod
    def of(plan: Plan, rounds_up: bool, decode_rows: int | None = None) -> "StepShape":
        entries = plan.entries
        width = max([len(entry.request.tables[0]) for entry in entries])
        sources = (
            max(len(entry.request.source_blocks) for entry in entries) if entries[0].request.source else 0
        )
        if not rounds_up:
            return StepShape(
                plan.tokens, len(entries), max(entry.size for entry in entries), width, sources, True
            )
        tokens = rows = decode_rows or token_bucket(plan.tokens)
        max_queries = 1
        if not plan.is_decode:
            rows, max_queries = power_of_two(len(entries)), max(tokens, _LEAST_PREFILL)
        # Only a small decode step gains from a narrow table, which tells its kernel that the cache is short.
        width = max(power_of_two(width), 4 if plan.is_decode and rows <= 32 else 32)
        return StepShape(
            tokens, rows, max_queries, width, sources and power_of_two(sources), _needs_balance(entries)
        )

    def with_prefills(self, plan: Plan) -> "StepShape":
        """An 8-bit KV cache sizes its prefill by their number, which goes up in steps of four."""
        count = max(sum(entry.size > 1 for entry in plan.entries), 4)
        return self._replace(max_prefills=min(4 ** ((count - 1).bit_length() + 1 >> 1), self.sequences))

    def table_layouts(self, cache: KVCache) -> dict[str, Layout]:
        shapes = {TABLE_PREFIX + group: [self.sequences, self.width] for group in cache.groups}
        if self.source_width:
            shapes |= {
                TABLE_PREFIX + CROSS: [self.sequences, self.source_width],
                "source_lengths": [self.sequences],
            }
        return {name: (shape, TensorProto.INT32) for name, shape in shapes.items()}


def _fill_table(table: Any, rows: Sequence[Any]) -> None:
    width = 4 * table.shape[1]
    joined = b"".join([row.tobytes().ljust(width, b"\xff") if row else b"\xff" * width for row in rows])
    table[: len(rows)] = np.frombuffer(joined, np.int32).reshape(len(rows), -1)


def fill_tables(controls: Mapping[str, Any], cache: KVCache, rows: Sequence[Entry | None]) -> None:
    """The rows after these keep what they had, which no token reads."""
    for index, group in enumerate(cache.groups):
        _fill_table(controls[TABLE_PREFIX + group], [row and row.request.tables[index] for row in rows])
    if "source_lengths" in controls:
        _fill_table(controls[TABLE_PREFIX + CROSS], [row and row.request.source_blocks for row in rows])
        controls["source_lengths"][: len(rows)] = [
            row.request.source.length if row and row.request.source else 0 for row in rows
        ]
