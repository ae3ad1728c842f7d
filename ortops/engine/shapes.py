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
_LEAST_WIDTH = 4
_SHORT_SLOTS = 4096  # up to which a row's equal splits stay in one cluster


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def token_bucket(count: int) -> int:
    if count <= 8:
        return power_of_two(count)
    step = 8 if count <= 32 else 16 if count <= 256 else 64 if count <= 1024 else 128
    return -(-count // step) * step


def _needs_balance(entries: Sequence[Entry]) -> bool:
    """Its two launches pay for a long row, or for one far above the mean of a batch with few rows."""
    lengths = [entry.start for entry in entries if entry.size == 1] or [0]
    longest = max(lengths)
    if entries[0].request.source and any(
        e.request.source and e.request.source.length > _SHORT_SLOTS for e in entries
    ):
        return True
    is_uneven = longest >= 1024 and len(lengths) <= 128 and 2 * longest * len(lengths) > 3 * sum(lengths)
    return is_uneven or longest > _SHORT_SLOTS


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    max_queries: int
    width: int  # of the block tables
    source_width: int
    balance: bool

    @staticmethod
    def of(plan: Plan, rounds_up: bool) -> "StepShape":
        entries = plan.entries
        width = max([len(entry.request.tables[0]) for entry in entries])
        sources = (
            max(len(entry.request.source_blocks) for entry in entries) if entries[0].request.source else 0
        )
        if not rounds_up:
            return StepShape(
                plan.tokens, len(entries), max(entry.size for entry in entries), width, sources, True
            )
        tokens, widths = (
            token_bucket(plan.tokens),
            (max(power_of_two(width), _LEAST_WIDTH), sources and power_of_two(sources)),
        )
        if plan.is_decode:
            return StepShape(tokens, tokens, 1, *widths, _needs_balance(entries))
        return StepShape(
            tokens, power_of_two(len(entries)), max(tokens, _LEAST_PREFILL), *widths, _needs_balance(entries)
        )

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
