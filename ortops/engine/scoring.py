"""Reads whole prompts for the results of their tokens, in a KV cache of their own, beside any engine."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortops.engine.kv_cache import BLOCK_SIZE, KVCache
from ortops.engine.model import Model
from ortops.formats.generation import CROSS, TABLE_PREFIX
from ortops.runtime.arrays import Buffer


def _table_of(lengths: Sequence[int]) -> Any:
    """The sequences' blocks take turns, so that none has adjacent ones."""
    return np.arange(-(-max(lengths) // BLOCK_SIZE) * len(lengths)).reshape(-1, len(lengths)).T


class Scorer:
    """The caller fills `caches` at `source_table`, if the model has an encoder."""

    def __init__(
        self, model: Model, prompts: Sequence[Sequence[int]], source_lengths: Sequence[int] = ()
    ) -> None:
        self._model, self._prompts, lengths = model, prompts, list(map(len, prompts))
        tables = {group: _table_of(source_lengths if group == CROSS else lengths) for group in model.caches}
        cache = KVCache([model], BLOCK_SIZE)
        cache.limit_to(max(table.size for table in tables.values()))
        if not all(cache.grow(group, table.size) for group, table in tables.items()):
            raise MemoryError(f"the GPU has no memory left for a KV cache of {sum(lengths)} tokens")
        self.caches, self.source_table = cache.buffers(model), tables.get(CROSS, np.empty(0))
        self._inputs = {TABLE_PREFIX + group: table for group, table in tables.items()}
        if source_lengths:
            self._inputs["source_lengths"] = source_lengths

    def step(
        self, first: int, end: int, wanted: Sequence[Sequence[int]], outputs: Sequence[str], **more: Any
    ) -> list[Any]:
        """Reads each prompt's tokens from `first` to `end`. `wanted` has the positions that get logits.

        Gives the outputs in fp32. `more` has further inputs.
        """
        parts = [prompt[first:end] for prompt in self._prompts]
        starts = [0, *itertools.accumulate(map(len, parts))]
        rows = [start + at - first for start, places in zip(starts, wanted, strict=False) for at in places]
        values = {
            "input_ids": list(itertools.chain(*parts)),
            "positions": [first + index for part in parts for index in range(len(part))],
            "query_starts": starts,
            "cache_lengths": [first] * len(parts),
            "logit_rows": rows or [-1],
        }
        model, device = self._model, self._model.device
        sizes = {"tokens": starts[-1], "rows": len(values["logit_rows"])}
        results = {name: device.empty(*model.outputs[name].layout(sizes)) for name in outputs}
        inputs = self._uploaded({**self._inputs, **values, **more}) | self.caches
        run = model.bound(inputs, results, max(map(len, parts)), balance=True)
        run.queue()
        found = [device.read(result).astype(np.float32) for result in results.values()]
        model.session.check_groups()
        return found

    def _uploaded(self, values: Mapping[str, Any]) -> dict[str, Buffer]:
        device = self._model.device
        buffers = {
            name: device.empty(np.shape(x), self._model.inputs[name].onnx_type) for name, x in values.items()
        }
        for name, buffer in buffers.items():
            device.write(buffer, values[name])
        return buffers

    def logits(self, chunk_tokens: int) -> Iterator[Any]:
        """[tokens, vocabulary] of a lone prompt, in parts."""
        (prompt,) = self._prompts
        for first in range(0, len(prompt), chunk_tokens):
            end = min(first + chunk_tokens, len(prompt))
            yield self.step(first, end, [range(first, end)], ["logits"])[0]
