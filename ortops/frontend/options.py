"""The options of `generate` and `stream`."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ortops.arguments import require_integer, require_number

MOST_LOGPROBS = 32
_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_LARGEST_INT = 2**31 - 1

Check = Callable[[str, Any], Any]


def _count(name: str, value: Any) -> int:
    return min(require_integer(name, value, 0), _LARGEST_INT)


def _number(least: float, most: float, expected: str) -> Check:
    return lambda name, value: require_number(name, value, least, most, expected)


def _positive(most: float, expected: str) -> Check:
    return lambda name, value: max(require_number(name, value, math.ulp(0), most, expected), _SMALLEST)


_finite = _number(-_LARGEST, _LARGEST, "a finite number")

# Each of these is one value, or one for each prompt. None stands for the default.
_NUMERIC: dict[str, Check] = {
    "max_new_tokens": lambda name, value: require_integer(name, value, 0),
    "min_new_tokens": _count,
    "temperature": _number(0, _LARGEST, "0 or a positive number"),
    "top_k": _count,
    "top_p": _positive(1, "a number above 0, up to 1"),
    "min_p": _number(0, 1, "a number from 0 to 1"),
    "seed": lambda name, value: require_integer(name, value, 0),
    "repetition_penalty": _positive(_LARGEST, "a positive number, and 1 for no penalty"),
    "presence_penalty": _finite,
    "frequency_penalty": _finite,
    "no_repeat_ngram_size": _count,
    "logprobs": lambda name, value: require_integer(name, value, 0, MOST_LOGPROBS),
}


def is_for_each_prompt(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _strings(name: str, given: Any) -> list[str]:
    is_one = isinstance(given, str) or not hasattr(given, "__iter__")
    strings = [] if given is None else [given] if is_one else list(given)
    if not all(isinstance(text, str) and text for text in strings):
        raise ValueError(f"{name} is {given!r}, expected strings that are not empty")
    return strings


@dataclasses.dataclass(frozen=True)
class Options:
    max_new_tokens: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    no_repeat_ngram_size: Any = None
    min_new_tokens: Any = None
    logprobs: Any = None
    logit_bias: Any = None
    bad_words_ids: Any = None
    stop: str | Sequence[str] | None = None
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None
    keep_tokens: str | Sequence[str] | None = None
    eos_token_ids: Sequence[int] | None = None
    chat: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    decoder_prompts: Any = None
    language: str | None = None
    task: str | None = None
    max_audio_seconds: float | None = None
    return_timestamps: bool | None = None
    condition_on_prev_tokens: bool | None = None
    no_speech_threshold: float | None = None
    logprob_threshold: float | None = None
    compression_ratio_threshold: float | None = None
    fallback_temperatures: Sequence[float] | None = None
    tree: Any = None

    @classmethod
    def of(cls, method: str, **given: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise TypeError(
                f"{method}() has no option {', '.join(map(repr, unknown))}; "
                f"its options are {', '.join(names)}"
            )
        if is_for_each_prompt(given.get("chat")):
            raise ValueError("chat has several values, and holds for the whole call: pass lists of messages")
        return cls(**given)

    def _for_each(self, name: str, count: int, check: Check) -> list[Any]:
        given = getattr(self, name)
        if not is_for_each_prompt(given):
            return [None if given is None else check(name, _listed(given))] * count
        if len(given) != count:
            raise ValueError(
                f"{name} has {len(given)} values, expected one, or one for each of {count} prompts"
            )
        return [
            None if value is None else check(f"{name} of prompt {number}", _listed(value))
            for number, value in enumerate(given, 1)
        ]

    def numbers(self, count: int) -> list[dict[str, Any]]:
        """For each prompt, the numeric options that it was given."""
        columns = {name: self._for_each(name, count, check) for name, check in _NUMERIC.items()}
        given = {name: column for name, column in columns.items() if getattr(self, name) is not None}
        return [{name: c[row] for name, c in given.items() if c[row] is not None} for row in range(count)]

    def logit_biases(self, count: int, vocabulary: int) -> list[dict[int, float] | None]:
        def checked(name: str, given: Any) -> dict[int, float]:
            if not isinstance(given, Mapping):
                raise ValueError(f"{name} is {given!r:.60}, expected a dict from token ids to numbers")
            return {
                require_integer(f"a token in {name}", token, 0, vocabulary - 1): require_number(
                    f"{name} for the token {token}", bias, -math.inf, _LARGEST, "a number, or -inf to ban it"
                )
                for token, bias in given.items()
            }

        return self._for_each("logit_bias", count, checked)

    def bad_words(self, vocabulary: int) -> list[list[int]] | None:
        if (given := _listed(self.bad_words_ids)) is None:
            return None
        if not is_for_each_prompt(given) or not all(is_for_each_prompt(word) and len(word) for word in given):
            raise ValueError(
                f"bad_words_ids is {given!r:.60}, expected lists of token ids that are not empty"
            )
        return [
            [require_integer("a token in bad_words_ids", x, 0, vocabulary - 1) for x in _listed(word)]
            for word in given
        ]

    def stops(self) -> list[str]:
        return _strings("stop", self.stop)

    def kept_tokens(self) -> list[str]:
        return _strings("keep_tokens", self.keep_tokens)

    def most_audio_seconds(self) -> float:
        if self.max_audio_seconds is None:
            return math.inf
        return require_number("max_audio_seconds", self.max_audio_seconds, 0, math.inf, "a number from 0 on")
