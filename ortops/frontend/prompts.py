"""From what a caller passes to the token ids and the encoder inputs of a batch."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortops.formats.generation import Settings
from ortops.frontend import limits, speech
from ortops.frontend.chat import ChatTemplate
from ortops.frontend.messages import is_conversation, messages_of, template_variables
from ortops.frontend.options import Options
from ortops.frontend.recordings import Recording, RecordingReader, Spool
from ortops.frontend.text import Text
from ortops.runtime import arrays


class Batch(NamedTuple):
    prompts: list[list[int]]  # the decoder's
    continues: list[bool]  # whether each result's text goes on from its prompt's, as a chat's answer does not
    is_lone: bool  # one prompt stood in place of the list
    wants_text: bool
    encoder_inputs: list[dict[str, Any]]  # for each prompt, with an encoder
    source_lengths: list[int]  # of the encoder's results
    recordings: Sequence[Recording] = ()  # for a speech model, whose inputs above are their first windows
    spool: Spool | None = None  # which holds the long ones


def _on_host(value: Any) -> Any:
    if not arrays.is_torch(value):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


class PromptReader:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        text: Text,
        features: tuple[int, int] | None,
        max_length: int | None,
    ) -> None:
        """`features` is the shape of a speech encoder's input."""
        self._settings, self._text, self._features = settings, text, features
        self._max_length = max_length
        self._recordings = RecordingReader(folder, features) if features else None
        self._has_encoder = settings.decoder_start_token_id is not None
        self._most_tokens = (
            limits.MOST_SOURCE_TOKENS if self._has_encoder else max_length or limits.MOST_TOKENS
        )
        self._templates: dict[Path, ChatTemplate] = {}

    def read(self, prompts: Any, options: Options) -> Batch:
        given, is_lone = self._listed(prompts)
        labelled = [(prompt, f"prompt {number}") for number, prompt in enumerate(given, 1)]
        tasks = speech.task_tokens(self._settings, options.language, options.task)
        is_chat = [not self._features and (options.chat or is_conversation(prompt)) for prompt in given]
        if (options.tools or options.chat_template_kwargs) and not all(is_chat):
            raise ValueError("tools and chat_template_kwargs need lists of messages, or texts with chat=True")

        recordings, spool = [], None
        if self._features and self._recordings:
            spool, most_seconds = Spool(), options.most_audio_seconds()
            recordings = [self._recordings.read(*entry, spool, most_seconds) for entry in labelled]
            lengths, wants_text = [self._features[1] // 2] * len(given), self._text.has_tokenizer
            inputs = [{"input_features": recording.window(0)} for recording in recordings]
        else:
            read: dict[int, list[int]] = {}  # one object is often given many times, for as many samples
            for prompt, label in labelled:
                if id(prompt) not in read:
                    read[id(prompt)] = self._ids_of(prompt, label, options)
            ids = [read[id(prompt)] for prompt in given]
            kinds = {isinstance(prompt, str) or is_conversation(prompt) for prompt in given}
            if len(kinds) > 1:
                raise TypeError("prompts has both texts and token ids, expected one kind")
            wants_text = True in kinds
            if not self._has_encoder:
                if options.decoder_prompts is not None:
                    raise ValueError("decoder_prompts needs an encoder-decoder model: leave it out")
                continues = [not chat for chat in is_chat]
                return Batch(self._fitting(ids), continues, is_lone, wants_text, [], [])
            lengths = self._source_lengths(ids)
            inputs = [{"input_ids": np.array(row), "attention_mask": np.ones(len(row), bool)} for row in ids]
        starts = self._fitting(self._starts(len(given), options.decoder_prompts, tasks))
        continues = [options.decoder_prompts is not None] * len(given)
        return Batch(starts, continues, is_lone, wants_text, inputs, lengths, recordings, spool)

    def _listed(self, prompts: Any) -> tuple[list[Any], bool]:
        """The prompts, and whether one stood alone."""
        if isinstance(prompts, str | Path | io.BufferedIOBase):
            return [prompts], True
        if isinstance(prompts, Mapping | bytes) or not hasattr(prompts, "__iter__"):
            raise TypeError(f"prompts is a {type(prompts).__name__}, expected a list of prompts")
        given = _on_host(prompts)
        if not isinstance(given, np.ndarray):
            given = list(map(_on_host, given))
        is_lone = speech.is_one_recording(given, self._features) if self._features else is_conversation(given)
        return [given] if is_lone else list(given), is_lone

    def _fitting(self, prompts: list[list[int]]) -> list[list[int]]:
        most = self._max_length or limits.MOST_TOKENS
        for number, prompt in enumerate(prompts, 1):
            if len(prompt) > most:
                raise ValueError(
                    f"prompt {number} is too long: it has {len(prompt)} tokens, and "
                    + (
                        f"the KV cache holds {most} (max_length)"
                        if self._max_length
                        else f"the limit is {most}: shorten it, or set max_length"
                    )
                )
        return prompts

    def _source_lengths(self, sources: list[list[int]]) -> list[int]:
        for number, source in enumerate(sources, 1):
            if len(source) > limits.MOST_SOURCE_TOKENS:
                raise ValueError(
                    f"prompt {number} is too long: it has {len(source)} tokens, and the encoder's limit is "
                    f"{limits.MOST_SOURCE_TOKENS}: cut it into parts"
                )
        return list(map(len, sources))

    def _starts(self, count: int, given: Any, tasks: list[int]) -> list[list[int]]:
        if given is None:
            return [[self._settings.decoder_start_token_id or 0, *tasks] for _ in range(count)]
        if len(given) != count:
            raise ValueError(f"there are {len(given)} decoder_prompts, expected {count}, one for each prompt")
        return [self._checked(_on_host(ids), f"decoder prompt {n}") for n, ids in enumerate(given, 1)]

    def _ids_of(self, prompt: Any, label: str, options: Options) -> list[int]:
        if isinstance(prompt, str):
            if not prompt:
                raise ValueError(f"{label} is empty")
            limits.require_text_fits(prompt, label, self._most_tokens)
            prompt = [{"role": "user", "content": prompt}] if options.chat else self._text.encode(prompt)
        elif options.chat and not is_conversation(prompt):
            raise TypeError(f"{label} is neither a text nor a list of messages, and chat=True needs one")
        if is_conversation(prompt):
            messages = messages_of(prompt, label)
            variables = template_variables(options.tools, options.chat_template_kwargs)
            prompt = self._template(options.tools is not None).encode(
                messages, variables, label, self._most_tokens
            )
        return self._checked(prompt, label)

    def _template(self, has_tools: bool) -> ChatTemplate:
        if (path := self._text.template_path(has_tools)) not in self._templates:
            self._templates[path] = ChatTemplate(path, self._text)
        return self._templates[path]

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
