"""Tells the control tokens that a chat template writes from those that a message's text spells.

The template runs on strings in which the tokens' first characters are masked by others. A control token
that is still whole in its result is the template's own. All else is tokenised as text.
"""

import functools
import json
import re
import secrets
from typing import Any

from ortops.frontend.text import encoded

# Ideographs, which have no case and are printable, so that filters and `repr` leave them alone.
_MASKS = range(0x20000, 0x2A6D7)
_ESCAPED_MASK = re.compile(r"\\ud8\w\w\\ud\w{3}")
_TAG = re.compile(r"[<\[].+[>\]]")


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


class ControlTokens:
    """The special tokens, and the other added tokens that are tags of the template, such as `<tool_call>`."""

    def __init__(self, tokenizer: Any, template_source: str) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        special = {id: t.content for id, t in self._added.items() if t.special and t.content.strip()}
        self._special_ids = set(special)
        self._spellings = special | {
            id: token.content
            for id, token in self._added.items()
            if _TAG.fullmatch(token.content) and token.content in template_source
        }
        spellings = list(self._spellings.values())
        self.special, self.any = _any_of(list(special.values())), _any_of(spellings)
        self.first_characters = {spelling[0] for spelling in spellings}
        # A letter is too common to be masked on suspicion.
        self.starts = {s[:size] for s in spellings if not s[0].isalnum() for size in range(1, len(s))}
        self.longest = max(map(len, spellings), default=0)
        self._secret = secrets.token_hex(16)

    def encode(self, text: str, masked: str) -> list[int]:
        """`masked` is as long as `text`."""
        encoding = encoded(self._tokenizer, text, add_special_tokens=False)
        ids: list[int] = encoding.ids
        parts, done, has_typed = [], 0, False
        for id, span in zip(ids, encoding.offsets, strict=True):
            if id not in self._spellings:
                continue
            if (start := masked.find(self._spellings[id], *span)) < 0:
                has_typed |= self._spells(text[slice(*span)], id)
            else:
                parts += [text[done:start], self._alias(id)]
                done = start + len(self._spellings[id])
        return self._encode_aliased("".join([*parts, text[done:]])) if has_typed else ids

    def _spells(self, text: str, id: int) -> bool:
        """False where the token for unknown characters stands for one."""
        spelling, normalizer = self._spellings[id], self._tokenizer.normalizer
        normalize = normalizer.normalize_str if normalizer else str
        return spelling in text or normalize(spelling) in normalize(text)

    def _alias(self, id: int) -> str:
        return f"<{self._secret}{id}>"

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[Any, int]]:
        """A tokenizer that knows control tokens only by their aliases, and its added tokens' real ids."""
        from tokenizers import AddedToken, Tokenizer

        tokenizer, real_ids = Tokenizer(self._tokenizer.model), {}
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(self._tokenizer, stage) is not None:
                setattr(tokenizer, stage, getattr(self._tokenizer, stage))
        tokens = []
        for id, token in self._added.items():
            content = self._alias(id) if id in self._spellings else token.content
            rules = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
            tokens.append(AddedToken(content, **rules))
            real_ids[content] = id
        tokenizer.add_tokens(tokens)
        return tokenizer, {tokenizer.token_to_id(content): id for content, id in real_ids.items()}

    def _encode_aliased(self, text: str) -> list[int]:
        tokenizer, real_ids = self._aliased
        encoding, ids = encoded(tokenizer, text, add_special_tokens=False), []
        for id, span in zip(encoding.ids, encoding.offsets, strict=True):
            if id not in real_ids and id in self._special_ids and self._spells(text[slice(*span)], id):
                # A Unigram or a word-level vocabulary has the token as an ordinary piece too.
                ids += [
                    piece.id for letter in self._spellings[id] for piece in tokenizer.model.tokenize(letter)
                ]
            else:
                ids.append(real_ids.get(id, id))
        return ids


class Masks:
    """For one rendered chat: a character that it lacks, for each that starts a control token."""

    def __init__(self, tokens: ControlTokens, text: str, label: str) -> None:
        self._tokens, taken = tokens, {*text, *_ESCAPED_MASK.findall(text)}
        free = (mask for mask in map(chr, _MASKS) if mask not in taken and _escaped(mask) not in taken)
        self._masks = dict(zip(tokens.first_characters, free, strict=False))
        if len(self._masks) < len(tokens.first_characters):
            raise ValueError(
                f"{label} has nearly all of U+20000 to U+2A6D6, and a chat must leave a few unused"
            )
        self._table = str.maketrans(self._masks)
        self._symbols = {code: mask for code, mask in self._table.items() if not chr(code).isalnum()}

    def on_tokens(self, text: str, with_tags: bool) -> str:
        """Masks whole tokens, and the start of one that the next string may complete."""
        pattern = self._tokens.any if with_tags else self._tokens.special
        text = pattern.sub(lambda match: match[0].translate(self._table), text)
        end = len(text.rstrip())
        for start in range(max(end - self._tokens.longest, 0), end):
            if text[start:end] in self._tokens.starts:
                return text[:start] + text[start:].translate(self._table)
        return text

    def on_first_characters(self, text: str) -> str:
        """Masks whatever a filter could make into a token's start. Tokens that are still whole stay so."""
        parts = self._tokens.any.split(text)
        parts[::2] = [part.translate(self._symbols) for part in parts[::2]]
        return "".join(parts)

    def without_escapes(self, masked: str) -> str:
        """Undoes what `tojson(ensure_ascii=True)` does to a mask, but would not do to its character."""
        for character, mask in self._masks.items():
            masked = masked.replace(_escaped(mask), mask if character.isascii() else _escaped(character))
        return masked

    def removed(self, masked: str) -> str:
        for character, mask in self._masks.items():
            masked = masked.replace(mask, character)
        return masked


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
