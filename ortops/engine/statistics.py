"""A call's speed."""

from collections import Counter
from dataclasses import dataclass

from ortops.engine.model import Model
from ortops.formats.generation import CROSS, Settings
from ortops.runtime.arrays import NUMPY_DTYPES


@dataclass
class Statistics:
    """Prefill lasts until every prompt has its first new token, and decoding from the first of those on."""

    prompt_tokens: int = 0
    prefill_seconds: float = 0
    decoded_tokens: int = 0  # all but each prompt's first
    decode_seconds: float = 0
    decode_bytes: int = 0  # its share of the weights, and its KV cache entries, that this rank had to read
    rounds: int = 0  # the model's steps, counted for each prompt that took part
    cached_tokens: int = 0  # of prompt_tokens, those that were not computed again

    @property
    def tokens_per_round(self) -> float:
        """The accepted drafts, and the model's own token. It is 1 without a draft head."""
        return self.decoded_tokens / self.rounds if self.rounds else 0

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0

    @property
    def bytes_per_second(self) -> float:
        return self.decode_bytes / self.decode_seconds if self.decode_seconds else 0


class Traffic:
    """The least of the KV cache that a decode step reads for a request."""

    def __init__(self, settings: Settings, model: Model) -> None:
        name = next(names[0] for group, names in model.caches.items() if group != CROSS)
        (_, _, heads, size), kind = model.inputs[name]
        self._slot_bytes = 2 * int(heads) * int(size) * NUMPY_DTYPES[kind].itemsize  # of one layer
        self._windows, self._layers = list(Counter(settings.windows).items()), len(settings.windows)

    def of(self, length: int, source_length: int = 0) -> int:
        slots = self._layers * source_length
        for window, layers in self._windows:
            slots += layers * (window if window and window < length else length)
        return slots * self._slot_bytes
