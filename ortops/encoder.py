"""`Encoder`: embeddings and scores for texts, from an export folder."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ortops import formats
from ortops.formats.encoding import EMBEDDING_OUTPUT, read_settings
from ortops.frontend import passages
from ortops.progress import counting, step
from ortops.runtime.batch_runner import BatchRunner
from ortops.runtime.prefetch import prefetched
from ortops.runtime.session import InferenceSession, Provider

Progress = bool | Callable[[int], object] | None


class Encoder:
    """Runs an exported embedding model, reranker or classifier on texts. Threads may share it.

    `providers` are those of `InferenceSession`. `cuda_graph=None` uses CUDA graphs on a GPU, if the model can
    be captured. `batch_tokens` is the most tokens in a batch, with its padding.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        providers: Sequence[Provider] | None = None,
        cuda_graph: bool | None = None,
        *,
        batch_tokens: int | None = None,
    ) -> None:
        self._folder = formats.whole_export(Path(folder))
        self.settings = read_settings(self._folder)
        self._runner = BatchRunner(self._folder, self.settings, providers, cuda_graph, batch_tokens)
        takes_types = "token_type_ids" in self._runner.inputs
        self._reader = passages.PassageReader(self._folder, self.settings, takes_types)
        self._width, self.labels = map(self._runner.width_of, (EMBEDDING_OUTPUT, "logits"))
        self.has_embeddings = self._width is not None

    @property
    def session(self) -> InferenceSession:
        return self._runner.session

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: Progress = None,
    ) -> NDArray[np.float32]:
        """[texts, width], or [width] for one str. A text that is too long is truncated.

        `prompt` goes before each text. Without it, the checkpoint's prompt of `prompt_name` does, or else its
        default one. `progress=None` shows a bar on a terminal for a long input. A function gets the number of
        texts in each finished batch.
        """
        if self._width is None:
            cure = (
                "use score() for its logits"
                if self.labels
                else "export a sentence-transformers checkpoint, whose modules.json declares one, or pool "
                "last_hidden_state from ortops.InferenceSession yourself"
            )
            raise ValueError(f"{self._folder} has no pooling, so it gives no {EMBEDDING_OUTPUT}: {cure}")
        is_one = isinstance(texts, str)
        items = passages.listed([texts] if is_one else texts, "texts", pairs=False)
        width = min(self._width, self.settings.truncate_dim or self._width)
        result = self._run(items, self._reader.prompt(prompt, prompt_name), EMBEDDING_OUTPUT, width, progress)
        return result[0] if is_one else result

    def score(
        self,
        pairs: str | Iterable[str] | Iterable[Sequence[str]],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: Progress = None,
    ) -> NDArray[np.float32]:
        """The logits for pairs of texts, or for single texts: [pairs] with one label, else [pairs, labels].

        One str, or one tuple of two, gives its result without the first axis. A prompt goes before a pair's
        first text. The options are those of `embed`.
        """
        if self.labels is None:
            cure = "use embed()" if self._width else "export a reranker or a sequence classifier"
            raise ValueError(f"{self._folder} gives no logits for a whole text: {cure}")
        is_pair = isinstance(pairs, tuple) and len(pairs) == 2 and isinstance(pairs[0], str)
        is_one = is_pair or isinstance(pairs, str)
        items = passages.listed([pairs] if is_one else pairs, "pairs", pairs=True)
        result = self._run(items, self._reader.prompt(prompt, prompt_name), "logits", self.labels, progress)
        result = result[:, 0] if self.labels == 1 else result
        return result[0] if is_one else result

    def count_tokens(
        self, texts: Iterable[str] | Iterable[Sequence[str]], *, prompt_name: str | None = None
    ) -> list[int]:
        """Of each text or pair, with its prompt and its special tokens, before any truncation."""
        items = passages.listed(texts, "texts", pairs=True)
        return self._reader.lengths(items, self._reader.prompt(None, prompt_name))

    def _run(
        self, items: Sequence[passages.Passage], prompt: str, output: str, width: int, progress: Progress
    ) -> NDArray[np.float32]:
        results, chunks = np.empty((len(items), width), np.float32), list(passages.chunks(items, prompt))
        if progress is None:
            progress = len(chunks) > 1 and sys.stderr is not None and sys.stderr.isatty()
        rows = prefetched(lambda chunk: self._reader.rows(items, chunk, prompt), chunks)
        with step(f"encoding {len(items)} texts", progress is True), closing(rows):
            advance = counting(len(items), "text") if progress is True else progress
            for places, values in self._runner.run(rows, output):
                results[places] = values[:, :width]
                if advance:
                    advance(len(places))
        return results
