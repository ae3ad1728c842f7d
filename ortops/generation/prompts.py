"""From what a caller passes to the token ids and the encoder inputs of a batch."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortops import arrays
from ortops.generation import speech
from ortops.generation.folder import Settings
from ortops.generation.text import Text

_SOURCE_STEP = 32  # an encoder's texts are padded to a multiple of this, so that similar calls share a graph


class Batch(NamedTuple):
    prompts: list[list[int]]  # the decoder's
    wants_text: bool
    encoder_inputs: dict[str, Any]
    source_lengths: list[int]  # of the encoder's results
    source: int  # and their padded length


def _on_host(value: Any) -> Any:
    if not arrays.is_torch(value):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(message, Mapping) for message in prompt[:1])


class PromptReader:
    def __init__(
        self, folder: Path, settings: Settings, text: Text, features: tuple[int, int] | None
    ) -> None:
        """`features` is the shape of a speech encoder's input."""
        self._folder, self._settings, self._text, self._features = folder, settings, text, features

    def read(
        self,
        prompts: Any,
        chat: bool = False,
        decoder_prompts: Any = None,
        language: str | None = None,
        task: str | None = None,
    ) -> Batch:
        if isinstance(prompts, Mapping | bytes) or not hasattr(prompts, "__iter__"):
            raise TypeError(f"prompts is a {type(prompts).__name__}, expected a list of prompts")
        given = [prompts] if isinstance(prompts, str | Path) else list(map(_on_host, prompts))
        labelled = [(prompt, f"prompt {number}") for number, prompt in enumerate(given, 1)]
        tasks = speech.task_tokens(self._settings, language, task)
        if self._features:
            features = [speech.features_of(*entry, self._folder, self._features) for entry in labelled]
            length, starts = self._features[1] // 2, self._starts(len(given), decoder_prompts, tasks)
            inputs = {"input_features": np.array(features)}
            return Batch(starts, self._text.has_tokenizer, inputs, [length] * len(given), length)

        ids = [self._ids_of(*entry, chat) for entry in labelled]
        kinds = {isinstance(prompt, str) or _is_conversation(prompt) for prompt in given}
        if len(kinds) > 1:
            raise TypeError("prompts has both texts and token ids, expected one kind")
        if self._settings.decoder_start_token_id is None:
            if decoder_prompts is not None:
                raise ValueError("decoder_prompts came for a model without an encoder")
            return Batch(ids, True in kinds, {}, [], 0)

        lengths = [len(row) for row in ids]
        source = -(-max(lengths, default=0) // _SOURCE_STEP) * _SOURCE_STEP
        inputs = {
            "input_ids": np.array([row + [0] * (source - len(row)) for row in ids]),
            "attention_mask": np.arange(source) < np.array(lengths)[:, None],
        }
        return Batch(self._starts(len(ids), decoder_prompts, tasks), True in kinds, inputs, lengths, source)

    def _starts(self, count: int, given: Any, tasks: list[int]) -> list[list[int]]:
        if given is None:
            return [[self._settings.decoder_start_token_id or 0, *tasks] for _ in range(count)]
        if len(given) != count:
            raise ValueError(f"there are {len(given)} decoder_prompts, expected {count}, one for each prompt")
        return [self._checked(_on_host(ids), f"decoder prompt {n}") for n, ids in enumerate(given, 1)]

    def _ids_of(self, prompt: Any, label: str, chat: bool) -> list[int]:
        if isinstance(prompt, str):
            if not prompt:
                raise ValueError(f"{label} is empty")
            if re.search("[\ud800-\udfff]", prompt):  # as a command line in another encoding has
                raise ValueError(f"{label} has bytes that are not UTF-8")
            prompt = [{"role": "user", "content": prompt}] if chat else self._text.encode(prompt)
        elif chat and not _is_conversation(prompt):
            raise TypeError(f"{label} is neither a text nor a list of messages, and chat=True needs one")
        if _is_conversation(prompt):
            if not all(
                isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt
            ):
                raise ValueError(f"{label} has a message without a role and a content")
            prompt = self._text.encode_chat(prompt)
        return self._checked(prompt, label)

    def _checked(self, prompt: Any, label: str) -> list[int]:
        try:
            ids = np.asarray(prompt)
        except ValueError:  # ragged
            ids = np.asarray(None)
        if ids.size == 0:
            raise ValueError(f"{label} is empty")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise TypeError(
                f"{label} is {prompt!r:.40}, expected a text, a list of messages or a list of token ids"
            )
        if len(outside := ids[(ids < 0) | (ids >= self._settings.vocab_size)]):
            raise ValueError(
                f"{label} has the token {outside[0]}, expected 0 to {self._settings.vocab_size - 1}"
            )
        return list(ids.tolist())
