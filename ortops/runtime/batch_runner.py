"""Runs an encoder's session on sequences of token ids, as CUDA graphs where it can."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ortops.formats.encoding import Settings
from ortops.runtime.batching import Batch, Batcher, Row
from ortops.runtime.environment import CUDA
from ortops.runtime.session import InferenceSession, Provider, choose_providers, quiet_options

# Enough to fill a large GPU, and on a CPU few enough to stay in its caches.
_GPU_TOKENS, _CPU_TOKENS = 16384, 2048
_NEEDED, _OPTIONAL = {"input_ids", "attention_mask"}, {"token_type_ids"}


class BatchRunner:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        providers: Sequence[Provider] | None,
        cuda_graph: bool | None,
        batch_tokens: int | None,
    ) -> None:
        if batch_tokens is not None and not (isinstance(batch_tokens, int) and batch_tokens > 0):
            raise ValueError(f"batch_tokens is {batch_tokens!r}, expected a positive integer")
        self._folder, self._settings = folder, settings
        self._providers = list(choose_providers(providers, bool(cuda_graph)).items())
        self._on_gpu = self._providers[0][0] == CUDA
        self._budget = batch_tokens or (_GPU_TOKENS if self._on_gpu else _CPU_TOKENS)
        if cuda_graph is not None or not self._on_gpu:
            self._open(bool(cuda_graph))
            return
        try:
            self._open(cuda_graph=True)
            return
        except ValueError as error:
            if "cuda_graph=True" not in str(error):
                raise
            reason = str(error)
        logging.getLogger("ortops").warning("ortops: the encoder runs without CUDA graphs: %s", reason)
        self._open(cuda_graph=False)

    def _open(self, cuda_graph: bool) -> None:
        self._batcher = Batcher(self._budget, self._settings.max_seq_length, fixed=cuda_graph)
        options = quiet_options()
        options.enable_mem_pattern = cuda_graph  # which keeps a plan for each shape
        self.session = InferenceSession(
            self._folder,
            self._providers,
            cuda_graph,
            sess_options=options,
            max_graphs=self._batcher.shape_count,
        )
        self.inputs = [entry.name for entry in self.session.get_inputs()]
        if not _NEEDED <= set(self.inputs) <= _NEEDED | _OPTIONAL:
            raise ValueError(
                f"{self._folder} takes {self.inputs}, and a text gives input_ids, attention_mask and "
                "token_type_ids: use ortops.InferenceSession"
            )
        if cuda_graph:  # only a capture shows whether the model can be captured
            (batch,) = self._batcher.batches([[Row(0, np.array([self._settings.pad_token_id]), None)]])
            self.session.run(None, self._feed(batch))

    def _feed(self, batch: Batch) -> dict[str, NDArray[np.int64]]:
        inputs = batch.inputs(self._settings.pad_token_id)
        return {name: inputs[name] for name in self.inputs}

    def width_of(self, output: str) -> int | None:
        """None unless there is such an output of [batch, width]."""
        shape = {entry.name: entry.shape for entry in self.session.get_outputs()}.get(output, [])
        return shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None

    def run(
        self, chunks: Iterable[Iterable[Row]], output: str
    ) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """For each batch, its rows' places and their results."""
        for batch in self._batcher.batches(chunks):
            (result,) = self.session.run([output], self._feed(batch))
            places, result = (
                [row.place for row in batch.rows],
                np.asarray(result[: len(batch.rows)], np.float32),
            )
            if not (finite := np.isfinite(result)).all():
                raise FloatingPointError(
                    f"{output} has NaN or infinity for text {places[finite.all(1).argmin()]}: "
                    "if the model overflows in fp16, export it in bf16 or fp32"
                )
            yield places, result
