"""A call's speed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ortops.formats.generation import Settings
from ortops.generation.batch_state import BatchState


@dataclass
class Statistics:
    """Decoding is all after each prompt's first new token. Its time includes that of a stream's reader."""

    prompt_tokens: int = 0
    prefill_seconds: float = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0
    decode_bytes: int = 0  # the weights and KV cache entries that this rank's steps had to read
    rounds: int = 0  # the model's steps, counted for each prompt that took part

    @property
    def tokens_per_round(self) -> float:
        """The accepted drafts, and the model's own token. It is 1 without a draft head."""
        return self.decoded_tokens / self.rounds if self.rounds else 0

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decoded_tokens else 0

    @property
    def bytes_per_second(self) -> float:
        return self.decode_bytes / self.decode_seconds if self.decoded_tokens else 0


class Traffic:
    """The least that a step reads."""

    def __init__(self, settings: Settings, state: BatchState, draft_depth: int = 0) -> None:
        self._weights = settings.weight_bytes + draft_depth * (settings.draft_weight_bytes or 0)
        self._windows = Counter(settings.windows)
        self._slot_bytes = state.slot_bytes
        self._cross_slots = len(settings.windows) * state.sizes["source"]

    def of_step(self, lengths: Sequence[int]) -> int:
        slots = sum(
            layers * min(length, window or length)
            for window, layers in self._windows.items()
            for length in lengths
        )
        return self._weights + (slots + len(lengths) * self._cross_slots) * self._slot_bytes
