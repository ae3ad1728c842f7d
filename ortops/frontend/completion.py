"""One prompt's new tokens: their text as it grows, and when they end."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ortops.frontend.detokenizer import Decode, Detokenizer, TokenTexts

End = Literal["eos", "stop", "length", "cache"]

# A special token has no text. While stops are matched, a surrogate stands for it, as no text has those.
_FIRST_MARK, _MARKS = 0xD800, re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    """One new token."""

    prompt: int  # its prompt's place in the batch
    token: int
    text: str  # what is certain by now: not a part of a character, nor what may start a stop string
    end: End | None  # why this is the prompt's last


class ScoredPiece(NamedTuple):
    """A `Piece` with the model's own log-probabilities, before any temperature, penalty or bias."""

    prompt: int
    token: int
    text: str
    end: End | None
    logprob: float
    top_logprobs: dict[int, float]  # of the likeliest tokens, best first
    offset: int  # the answer's characters before this token's


class NonFiniteLogits(FloatingPointError):
    prompt: int  # its place in the call


def require_finite(token: int, prompt: int) -> None:
    if token < 0:
        error = NonFiniteLogits(
            f"the logits of prompt {prompt + 1} are not finite: if the export is in fp16, use bf16; "
            "if the call has bans, they may leave no token"
        )
        error.prompt = prompt
        raise error


class Completion:
    def __init__(
        self,
        prompt: int,
        prompt_length: int,
        limits: dict[End, int],
        eos_token_ids: Collection[int],
        stops: Sequence[str],
        decode: Decode | None,
        *,
        before: Sequence[int] = (),
        cleans_spaces: bool = False,
        stop_tokens: Mapping[int, str] | None = None,
        kept_tokens: Mapping[int, str] | None = None,
        known: TokenTexts | None = None,
    ) -> None:
        """The text continues that of `before`.

        Of the special tokens, `stop_tokens` are those that `stops` spell, and `kept_tokens` stay in the text.
        """
        self.prompt, self.length = prompt, prompt_length  # the latter with the new tokens
        self._eos, self._stops = eos_token_ids, list(stops)
        self._detokenizer = Detokenizer(decode, before, cleans_spaces, known) if decode else None
        self._marks = dict(kept_tokens or {})
        for token, spelling in sorted((stop_tokens or {}).items(), key=lambda item: -len(item[1])):
            mark = self._marks.setdefault(token, chr(_FIRST_MARK + len(self._marks)))
            stops = [stop.replace(spelling, mark) for stop in stops]
        self._stops += [stop for stop in stops if stop not in self._stops]
        self._limit_name = min(limits, key=limits.__getitem__)
        self._limit = limits[self._limit_name]
        self.ids: list[int] = []
        self.end: End | None = None
        self.offset = 0  # the characters before those of the latest piece's token
        self._held, self._given, self._characters = "", 0, 0

    def add(self, *tokens: int) -> None:
        """Up to an end, or to a -1."""
        require_finite(tokens[0], self.prompt)
        for token in tokens:
            if self.end or token < 0:
                return
            self.ids.append(token)
            self.length += 1
            is_last = len(self.ids) == self._limit
            self.end = "eos" if token in self._eos else self._limit_name if is_last else None

    def finish(self, token: int, end: End) -> None:
        self.ids.append(token)
        self.end = end

    @property
    def held_characters(self) -> int:
        """Those that wait, as they may be the start of a stop string."""
        return len(_MARKS.sub("", self._held)) if self._held else 0

    def pieces(self, ends_text: bool = False) -> Iterator[Piece]:
        """With `ends_text`, later tokens are decoded apart from these."""
        while self._given < len(self.ids):
            token = self.ids[self._given]
            self._given += 1
            end = self.end if self._given == len(self.ids) else None
            text = ""
            if self._detokenizer:
                self.offset = self._characters + self.held_characters + self._detokenizer.held_characters
                text = self._detokenizer.add(token)
                if end or token in self._marks:
                    text += self._detokenizer.flush() + self._marks.get(token, "")
                elif ends_text and self._given == len(self.ids):
                    text += self._detokenizer.flush()
                    self._detokenizer = self._detokenizer.fresh()
            if self._stops:
                text, end = self._before_stops(self._held + text, end)
            self._characters += len(text)
            yield Piece(self.prompt, token, text, end)

    def _before_stops(self, text: str, end: End | None) -> tuple[str, End | None]:
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.end = end = "stop"
            del self.ids[self._given :]
        open_places = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        certain = min(found) if found else len(text) if end else next(open_places, len(text))
        text, self._held = text[:certain], text[certain:]
        return _MARKS.sub("", text) if self._marks else text, end
