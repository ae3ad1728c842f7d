"""Tells one recording from a batch of them, and gives the tokens that start a transcript."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortops.formats.generation import Settings
from ortops.frontend.recordings import HOP

UNKNOWN_LANGUAGE = -1  # in a decoder prompt, until it is detected


def is_one_recording(prompts: Sequence[Any], shape: tuple[int, int]) -> bool:
    """Whether its entries are samples, their channels or mel bins, and not the prompts of a batch."""
    first = prompts[0] if len(prompts) else None
    if isinstance(first, numbers.Real):
        return True
    if not isinstance(first, list | tuple | np.ndarray) or np.ndim(first) != 1:
        return False
    is_channels = len(first) < min(HOP, len(prompts))
    is_features = len(prompts) == shape[0] and len(first) <= shape[1]
    return (is_channels or is_features) and np.shape(prompts[-1]) == np.shape(first)


def language_code(settings: Settings, language: Any) -> str:
    """From "de", "german" or "<|de|>", in any case."""
    name = str(language).lower().removeprefix("<|").removesuffix("|>")
    return name if name in (settings.language_ids or {}) else (settings.language_codes or {}).get(name, name)


def task_tokens(settings: Settings, language: str | None, task: str | None) -> list[int]:
    """What follows the decoder's first token. A model of one language has only the last of them."""
    language = settings.language if language is None else language
    task = settings.task if task is None else task
    tokens = []
    for name, given, key, known in (
        ("language", language, language_code(settings, language), settings.language_ids),
        ("task", task, str(task), settings.task_ids),
    ):
        if given is not None and key not in (known or {}):
            raise ValueError(
                f"{name} is {given!r}, and the model has {', '.join(known or ['no such choice'])}"
            )
        if known:
            tokens.append(known.get("transcribe", UNKNOWN_LANGUAGE) if given is None else known[key])
    if language is None and task is None and settings.forced_tokens is not None:
        tokens = list(settings.forced_tokens)
    last = settings.no_timestamps_token_id
    return tokens if last is None or tokens[-1:] == [last] else [*tokens, last]
