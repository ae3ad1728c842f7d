"""How one request's tokens are chosen, and the random numbers for it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

ALWAYS = 2**31 - 1


class WordBias(NamedTuple):
    """It is added to the word's last token, where the tokens so far end with the rest of the word."""

    word: Sequence[int]
    bias: float
    until: int = ALWAYS  # it holds while there are fewer new tokens


class WordBiases:
    """As AdjustLogits takes them. Requests that share this object share its rows."""

    def __init__(self, biases: Iterable[WordBias]) -> None:
        listed = list(biases)
        width = max((len(entry.word) for entry in listed), default=1)
        padded = [[*[-1] * (width - len(entry.word)), *entry.word] for entry in listed]
        self.tokens = np.array(padded, np.int32).reshape(-1, width)
        self.bias = np.array([entry.bias for entry in listed], np.float32)
        self.until = np.array([min(entry.until, ALWAYS) for entry in listed], np.int32)
        self.needs_history = width > 1 or bool((self.until < ALWAYS).any())
        self.last_until = int(self.until.max(initial=0))


class Penalties(NamedTuple):
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0


class Draw(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class TimestampIds(NamedTuple):
    """For Whisper's timestamp rules, as AdjustLogits takes them."""

    end_of_text: int = 0
    first: int = 0
    last_initial: int = 0


class Grammar(Protocol):
    """Says which tokens may follow a request's new ones."""

    length: int  # the new tokens that it has accepted

    def accept(self, tokens: Sequence[int]) -> None: ...

    @staticmethod
    def masks(matchers: Sequence[Any]) -> Any:
        """int32 [matchers, words], with a bit for each token of the vocabulary at least."""

    def require_no_error(self) -> None:
        """One that has an error allows no token."""


class Sampling:
    """Each request has its own stream of random numbers, so its draws do not depend on what else runs."""

    def __init__(
        self,
        draw: Draw | None = None,
        seed: Sequence[int] = (0, 0),
        penalties: Penalties | None = None,
        biases: WordBiases | None = None,
        logprobs: int | None = None,
        timestamps: TimestampIds | None = None,
        sums_logprobs: bool = False,
        grammar: Grammar | None = None,
    ) -> None:
        """`logprobs` counts the likeliest tokens to report beside each new one.

        With `sums_logprobs`, the request gets its `logprob_sum`.
        """
        self.draw, self.penalties, self.biases = draw or Draw(), penalties or Penalties(), biases
        self.logprobs, self.timestamps, self.sums_logprobs = logprobs, timestamps, sums_logprobs
        adjusts_all = self.penalties != Penalties() or timestamps is not None
        self.needs_history = adjusts_all or bool(biases and biases.needs_history)
        # The new tokens for which AdjustLogits has something to do.
        self.adjusted_tokens = ALWAYS if adjusts_all or grammar else biases.last_until if biases else 0
        self.seed, self.grammar = seed, grammar
        self._stream: np.random.Generator | None = None
        self._drawn: list[Any] = []

    def uniform(self, first: int, count: int) -> list[float]:
        """For the new tokens from `first` on. Each keeps its number, so drafts change no draw."""
        if not self.draw.temperature:
            return [0.0] * count
        if (missing := first + count - len(self._drawn)) > 0:
            self._stream = self._stream or np.random.default_rng(self.seed)
            self._drawn += self._stream.random(missing + 63, dtype=np.float32).tolist()
        return self._drawn[first : first + count]
