"""An export's tokenizer."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ortops.formats.generation import TEMPLATE_FILE, TOOL_TEMPLATE_FILE, damaged, lacks_text_extra
from ortops.frontend.detokenizer import TokenTexts
from ortops.runtime import environment

_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")  # Whisper's are not special tokens, yet no part of a transcript
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Steps of a decoder that treat a token alike wherever it stands, but for the start of a text.
_LOCAL_STEPS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


def _bytes_of_characters() -> dict[str, int]:
    """A byte-level vocabulary keeps the printable bytes, and moves the others to U+0100 and on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def encoded(tokenizer: Any, text: str, add_special_tokens: bool = True) -> Any:
    """Unlike `encode`, a batch releases the GIL, so that a long prompt does not stall the running ones."""
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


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

    @functools.cached_property
    def _decoder_steps(self) -> list[dict[str, Any]]:
        decoder = self.tokenizer.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {"type": None}
        return list(described.get("decoders", [described]))

    @functools.cached_property
    def token_texts(self) -> TokenTexts | None:
        """What all Detokenizers of `decode` share, unless a token's text depends on those around it."""
        steps = self._decoder_steps
        kinds = [step["type"] for step in steps]
        joined = next((i for i, kind in enumerate(kinds) if kind in ("ByteLevel", "Fuse")), len(kinds))
        is_local = _LOCAL_STEPS.issuperset(kinds) and all(
            step["type"] == "Strip" and step["start"] <= 1 and not step["stop"]
            for step in steps[joined + 1 :]
        )
        return {} if is_local and not self._has_timestamps else None

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        return {token.content: id for id, token in self.tokenizer.get_added_tokens_decoder().items()}

    def token_bytes(self, count: int) -> list[bytes]:
        """What each of so many ids spells. That may be a part of a character, or nothing."""
        is_byte_level = any(step["type"] == "ByteLevel" for step in self._decoder_steps)
        alphabet = _bytes_of_characters()

        def spelled(token: str) -> bytes:
            if token in self.added_tokens:
                return token.encode()
            if is_byte_level and all(character in alphabet for character in token):
                return bytes(map(alphabet.__getitem__, token))
            byte = _BYTE_TOKEN.fullmatch(token)
            return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

        return [spelled(self.tokenizer.id_to_token(id) or "") for id in range(count)]

    def template_path(self, has_tools: bool) -> Path:
        for_tools = self._folder / TOOL_TEMPLATE_FILE
        return for_tools if has_tools and for_tools.exists() else self._folder / TEMPLATE_FILE

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        tokens = self._special_tokens.items() if texts else ()
        return {id: spelling for id, spelling in tokens if any(spelling in text for text in texts)}

    def encode(self, text: str) -> list[int]:
        """A text that starts with its own BOS, as one from a chat template does, gets no further tokens."""
        encoding = encoded(self.tokenizer, text)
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
