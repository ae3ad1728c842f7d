"""Groups sequences of any lengths into padded batches, within a budget of tokens."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Powers of two and the sizes half way between them, so that at most a third of a long row is padding.
_LENGTHS = (16, *(factor << power for power in range(4, 30) for factor in (2, 3)))
_BUDGET_DIVISORS = (64, 8, 1)


class Row(NamedTuple):
    place: int  # among the caller's inputs
    ids: NDArray[np.int64]
    types: NDArray[np.int64] | None  # None for zeros


class Batch(NamedTuple):
    rows: Sequence[Row]
    shape: tuple[int, int]  # may have more rows

    def inputs(self, pad_id: int) -> dict[str, NDArray[np.int64]]:
        """Padded on the right. A spare row has one token, as a row without any has no specified result."""
        count, lengths = len(self.rows), np.ones(self.shape[0], np.int64)
        lengths[:count] = [len(row.ids) for row in self.rows]
        real = np.arange(self.shape[1]) < lengths[:, None]
        ids, types = np.full(self.shape, pad_id, np.int64), np.zeros(self.shape, np.int64)
        ids[:count][real[:count]] = np.concatenate([row.ids for row in self.rows])
        if given := [row.types for row in self.rows if row.types is not None]:
            types[:count][real[:count]] = np.concatenate(given)
        return {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": types}


class Batcher:
    """With `fixed`, all batches have one of `shape_count` shapes. Otherwise each just fits its rows."""

    def __init__(self, budget: int, max_length: int | None, fixed: bool) -> None:
        self._budget, self._fixed = budget, fixed
        self._lengths = [x for x in _LENGTHS if x < max_length] + [max_length] if max_length else [*_LENGTHS]
        self.shape_count = len(self._lengths) * len(_BUDGET_DIVISORS)

    def batches(self, chunks: Iterable[Iterable[Row]]) -> Iterator[Batch]:
        """A row waits until the batch for its length is full, so less than one such batch is ever held."""
        lengths, waiting = self._lengths, defaultdict[int, list[Row]](list)
        for chunk in chunks:
            for row in chunk:
                length = lengths[bisect.bisect_left(lengths, len(row.ids))]
                rows = waiting[length]
                rows.append(row)
                if (len(rows) + 1) * length > self._budget:
                    yield self._batch(waiting.pop(length), length)
        for length in sorted(waiting, reverse=True):
            if rows := waiting.pop(length):
                # Shorter rows fill the spare ones, which saves runs.
                spare = self._batch(rows, length).shape[0] - len(rows)
                for shorter in sorted(waiting, reverse=True):
                    taken, waiting[shorter] = waiting[shorter][:spare], waiting[shorter][spare:]
                    rows, spare = rows + taken, spare - len(taken)
                yield self._batch(rows, length)

    def _batch(self, rows: list[Row], length: int) -> Batch:
        if not self._fixed:
            return Batch(rows, (len(rows), max(len(row.ids) for row in rows)))
        counts = (max(self._budget // divisor // length, 1) for divisor in _BUDGET_DIVISORS)
        return Batch(rows, (next(count for count in counts if count >= len(rows)), length))
