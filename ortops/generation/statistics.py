"""A call's speed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ortops.generation.decoder import Workspace
from ortops.generation.folder import Settings


@dataclass
class Statistics:
    """Decoding is all after each prompt's first new token. Its time includes that of a stream's reader."""

    prompt_tokens: int = 0
    prefill_seconds: float = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0
    decode_bytes: int = 0  # the weights and cache entries that this rank's steps had to read

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decoded_tokens else 0

    @property
    def bytes_per_second(self) -> float:
        return self.decode_bytes / self.decode_seconds if self.decoded_tokens else 0


class Traffic:
    """The least that a step reads."""

    def __init__(self, settings: Settings, space: Workspace) -> None:
        self._weights, self._windows = settings.weight_bytes, Counter(settings.windows)
        self._slot_bytes = space.slot_bytes
        self._cross_slots = len(settings.windows) * space.sizes["source"]

    def of_step(self, lengths: Sequence[int]) -> int:
        slots = sum(
            layers * min(length, window or length)
            for window, layers in self._windows.items()
            for length in lengths
        )
        return self._weights + (slots + len(lengths) * self._cross_slots) * self._slot_bytes
