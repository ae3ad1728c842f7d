"""An export's tokenizer."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortops.formats.generation import damaged, lacks_text_extra
from ortops.runtime import environment

_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")  # Whisper's are not special tokens, yet no part of a transcript
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class Text:
    """Opens its files on first use, so that token ids need no further package."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.has_tokenizer = (folder / "tokenizer.json").exists()

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        path = self._folder / "tokenizer_config.json"
        try:
            return {**json.loads(path.read_bytes())} if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise damaged(path, error) from error

    @functools.cached_property
    def tokenizer(self) -> Any:
        path = self._folder / "tokenizer.json"
        if not self.has_tokenizer:
            raise FileNotFoundError(f"text needs {path}, which does not exist: use token ids")
        if not (environment.package_version("tokenizers") or "").startswith("0."):
            raise lacks_text_extra("text needs tokenizers, below version 1")
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises the bare class
            raise damaged(path, error) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        return tokenizer

    @functools.cached_property
    def cleans_spaces(self) -> bool:
        """Whether transformers would drop the spaces before punctuation."""
        applies = type(self.tokenizer.model).__name__ != "BPE" or self.config.get(_CLEANS_BPE)
        return bool(self.config.get("clean_up_tokenization_spaces") and applies)

    @functools.cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder()
        return {id: token.content for id, token in added.items() if token.special}

    @functools.cached_property
    def _has_timestamps(self) -> bool:
        return str(self.config.get("tokenizer_class")).startswith("Whisper")

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        tokens = self._special_tokens.items() if texts else ()
        return {id: spelling for id, spelling in tokens if any(spelling in text for text in texts)}

    def encode(self, text: str) -> list[int]:
        """A text that starts with its own BOS, as one from a chat template does, gets no further tokens."""
        encoding = self.tokenizer.encode(text)
        ids: list[int] = encoding.ids
        added = encoding.special_tokens_mask
        own = [id for id, is_added in zip(ids, added, strict=True) if not is_added]
        return own if own and added[0] and own[0] == ids[0] else ids

    def decode_below(self, limit: int, ids: Sequence[int]) -> str:
        return self.decode([id for id in ids if id < limit])

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens, and before any cleaning of spaces."""
        text: str = self.tokenizer.decode(ids, skip_special_tokens=True)
        return _TIMESTAMP.sub("", text) if self._has_timestamps else text
