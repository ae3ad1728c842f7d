"""Text from tokens that come one at a time, each at a bounded cost."""

import itertools
import re
from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]
# Of tokens that are whole characters: the text that each adds to others, and the text that it has alone.
TokenTexts = dict[int, tuple[str, str]]

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CHARACTER = 4  # the most tokens that one can take
_MOST_WAITING = 16

# What loses its spaces under transformers' `clean_up_tokenization_spaces`, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BE_SPACED = re.compile(r" (?:[.?!,']|n'|n?\Z)")


class _SpaceCleaner:
    """Each replacement holds back what may be the start of its match."""

    def __init__(self) -> None:
        self._held = [""] * len(_SPACED)

    @property
    def held_characters(self) -> int:
        return sum(map(len, self._held))

    def add(self, text: str, is_last: bool) -> str:
        if not any(self._held) and not _MAY_BE_SPACED.search(text):
            return text
        for index, spaced in enumerate(_SPACED):
            *before, rest = (self._held[index] + text).split(spaced)
            cut = rest.rfind(" ")
            if is_last or cut < 0 or not spaced.startswith(rest[cut:]):
                cut = len(rest)
            self._held[index], text = rest[cut:], spaced.strip().join([*before, rest[:cut]])
        return text


class Detokenizer:
    """A token's text depends on the tokens before it, so a short window of those is decoded with it."""

    def __init__(
        self,
        decode: Decode,
        before: Sequence[int] = (),
        cleans_spaces: bool = False,
        known: TokenTexts | None = None,
    ) -> None:
        """The text continues that of the tokens `before`.

        `known` saves decoding, and grows. It needs a decoder that gives a token one text after any other.
        """
        self._known = known
        self._decode, self._cleaner = decode, _SpaceCleaner() if cleans_spaces else None
        last = list(itertools.islice(filter(self._has_text, reversed(before)), _CHARACTER))[::-1]
        whole = (last[start:] for start in range(len(last)) if _BROKEN not in decode(last[start:]))
        self._window = next(whole, last)
        self._context = len(self._window)  # the tokens after these still wait for a character's end
        self._given = self._latest = decode(self._window)  # what is out of the window's text, and all of it

    def add(self, token: int) -> str:
        """The text that has become certain."""
        known, window = self._known, self._window
        if known is None or not window or len(window) > self._context or self._latest.endswith(_BROKEN):
            text = self._advance(token)
        elif token in known:
            text, self._latest = known[token]
            self._window, self._context, self._given = [token], 1, self._latest
        elif (text := self._advance(token)) and _BROKEN not in text and self._window == [token]:
            known[token] = text, self._latest
        return self._cleaner.add(text, False) if self._cleaner else text

    @property
    def held_characters(self) -> int:
        """Those that wait, as they may still lose a space."""
        return self._cleaner.held_characters if self._cleaner else 0

    def flush(self) -> str:
        """The text that was held back."""
        text = self._take(self._latest)
        return self._cleaner.add(text, True) if self._cleaner else text

    def fresh(self) -> "Detokenizer":
        """One for a new text."""
        return Detokenizer(self._decode, (), self._cleaner is not None)

    def _has_text(self, token: int) -> bool:
        return bool(self._decode([token, token]))  # twice, as a text's first space may be dropped

    def _advance(self, token: int) -> str:
        text = self._decode([*self._window, token])
        if text == self._latest and not self._has_text(token):
            return ""
        self._window.append(token)
        self._latest = text
        if not text.endswith(_BROKEN):
            new = self._take(text)
            del self._window[: self._context]
            self._context = len(self._window)
            self._given = self._latest = self._decode(self._window)
        elif len(self._window) - self._context < _MOST_WAITING:
            certain = text.rstrip(_BROKEN)
            new = self._take(certain) if len(certain) > len(self._given) else ""
        else:  # only the last character can still become whole
            new = self._take(text[:-1])
            self._window, self._context = self._window[-_CHARACTER:], 0
            self._latest = self._decode(self._window)
            self._given = self._latest[:-1]
        return new

    def _take(self, text: str) -> str:
        """What `text`, a start of the window's, adds to the text that is out."""
        if not text.startswith(self._given):
            # SentencePiece spoils a whole run of byte tokens for one invalid byte, but the context is out.
            tail = len(self._latest) - len(text)
            del self._window[: self._context]
            self._context, self._given, self._latest = 0, "", self._decode(self._window)
            text = self._latest[: len(self._latest) - tail]
        new, self._given = text[len(self._given) :], text
        return new
