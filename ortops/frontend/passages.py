"""An encoder's texts, or pairs of texts, as token ids."""

import copy
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from ortops.formats.encoding import Settings
from ortops.frontend.text import Text
from ortops.runtime.batching import Row

Passage = str | tuple[str, str]

# A chunk is tokenised in one call. The first is small, so that the GPU starts early.
_FIRST_CHUNK_CHARACTERS, _CHUNK_CHARACTERS = 1 << 16, 1 << 19
_OVERHEAD_CHARACTERS = 64  # an empty text takes memory and time too


def listed(given: Any, name: str, pairs: bool) -> list[Passage]:
    """With `pairs`, all may be pairs in place of texts."""
    expected = "a list of texts" + ", or of pairs of texts" * pairs
    # A mapping would give its keys, a data frame its columns, and a set any order.
    if (
        isinstance(given, bytes | Mapping | Set)
        or hasattr(given, "columns")
        or not isinstance(given, Iterable)
    ):
        raise TypeError(f"{name} is a {type(given).__name__}, expected {expected}")
    items = list(given)
    if not pairs or not items or isinstance(items[0], str):
        for index, item in enumerate(items):
            if not isinstance(item, str):
                raise TypeError(f"{name}[{index}] is {item!r:.60}, expected a str")
        return items
    for index, item in enumerate(items):
        pair = tuple(item) if isinstance(item, tuple | list | np.ndarray) else ()
        if len(pair) != 2 or not (isinstance(pair[0], str) and isinstance(pair[1], str)):
            raise TypeError(f"{name}[{index}] is {item!r:.60}, expected a pair of two str")
        items[index] = pair
    return items


def characters(passage: Passage) -> int:
    return len(passage) if isinstance(passage, str) else len(passage[0]) + len(passage[1])


def chunks(passages: Sequence[Passage], prompt: str) -> Iterator[range]:
    start, size, limit, extra = 0, 0, _FIRST_CHUNK_CHARACTERS, len(prompt) + _OVERHEAD_CHARACTERS
    for end, count in enumerate(map(characters, passages), 1):
        size += count + extra
        if size >= limit or end == len(passages):
            yield range(start, end)
            start, size, limit = end, 0, min(2 * limit, _CHUNK_CHARACTERS)


class PassageReader:
    """Threads may share it, as nothing changes the tokenizer once it is set up."""

    def __init__(self, folder: Path, settings: Settings, takes_types: bool) -> None:
        text, self._settings = Text(folder), settings
        if not text.has_tokenizer:
            raise FileNotFoundError(
                f"{folder} has no tokenizer.json: export the model again, with a fast tokenizer as tokenizer="
            )
        self._tokenizer = tokenizer = text.tokenizer
        if settings.do_lower_case:
            from tokenizers import normalizers

            # As a normaliser, so that special tokens in a text keep their case.
            own = tokenizer.normalizer
            is_sequence = isinstance(own, normalizers.Sequence)
            steps = [] if own is None else list(own) if is_sequence else [own]
            if not any(isinstance(step, normalizers.Lowercase) for step in steps):
                tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        if settings.max_seq_length:
            tokenizer.enable_truncation(settings.max_seq_length, direction=settings.truncation_side)
        self._pairs_have_types = takes_types and settings.token_types
        self._texts_have_types = self._pairs_have_types and any(tokenizer.encode("a").type_ids)

    def prompt(self, prompt: str | None, name: str | None) -> str:
        """`prompt` goes before `name`, and that before the checkpoint's default."""
        saved = self._settings.prompts
        if prompt is not None and name is not None:
            logging.getLogger("ortops").warning("ortops: prompt is given, so prompt_name is not used")
        if prompt is None:
            name = self._settings.default_prompt_name if name is None else name
            if name is not None and name not in list(saved):
                raise ValueError(f"prompt_name is {name!r}, and the checkpoint's prompts are {list(saved)}")
            prompt = "" if name is None else saved[name]
        if not isinstance(prompt, str):
            raise TypeError(f"prompt is a {type(prompt).__name__}, expected a str")
        if prompt and not self._settings.pools_prompt:
            raise ValueError(
                f"the checkpoint's Pooling has include_prompt=false, and the graph would pool the prompt "
                f"{prompt!r} too: pass prompt='' for none, or pool last_hidden_state yourself"
            )
        return prompt

    @functools.cached_property
    def _uncut(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self._tokenizer.encode_special_tokens
        return tokenizer

    def lengths(self, passages: Sequence[Passage], prompt: str) -> list[int]:
        parts = (_encodings(self._uncut, passages, chunk, prompt) for chunk in chunks(passages, prompt))
        return [len(encoding) for encodings in parts for encoding in encodings]

    def rows(self, passages: Sequence[Passage], chunk: range, prompt: str) -> list[Row]:
        encodings = _encodings(self._tokenizer, passages, chunk, prompt)
        with_types = self._texts_have_types if isinstance(passages[0], str) else self._pairs_have_types
        rows = []
        for index, encoding in zip(chunk, encodings, strict=True):
            if not (count := len(encoding)):
                raise ValueError(f"text {index} has no tokens, as this tokenizer adds none: leave it out")
            types = np.fromiter(encoding.type_ids, np.int64, count) if with_types else None
            rows.append(Row(index, np.fromiter(encoding.ids, np.int64, count), types))
        # On a GPU, a lookup past the embeddings does not fail.
        if np.concatenate([row.ids for row in rows]).max() >= (known := self._settings.vocab_size):
            row = next(row for row in rows if row.ids.max() >= known)
            token = self._tokenizer.id_to_token(int(row.ids.max()))
            raise ValueError(
                f"text {row.place} has the token {token!r}, which is beyond the model's {known} embeddings: "
                "export the model with its own tokenizer"
            )
        return rows


def _encodings(tokenizer: Any, passages: Sequence[Passage], chunk: range, prompt: str) -> Any:
    part = passages[chunk.start : chunk.stop]
    if prompt:
        part = [prompt + x if isinstance(x, str) else (prompt + x[0], x[1]) for x in part]
    try:
        return tokenizer.encode_batch_fast(part)
    except (TypeError, UnicodeError):
        for index, passage in zip(chunk, part, strict=True):
            _require_unicode("".join(passage), index)
        raise


def _require_unicode(text: str, index: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"text {index} has the lone surrogate {text[error.start]!r}: decode its source as what it is"
        ) from None
