"""One prompt's new tokens: their text as it grows, and when they end."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

End = Literal["eos", "stop", "length", "cache"]


class Piece(NamedTuple):
    """One new token."""

    prompt: int  # its prompt's place in the batch
    token: int
    text: str  # what is certain by now: not a part of a character, nor what may start a stop string
    end: End | None  # why this is the prompt's last


class Completion:
    def __init__(
        self,
        prompt: int,
        prompt_length: int,
        limits: dict[End, int],
        eos_token_ids: Collection[int],
        stops: Sequence[str],
        decode: Callable[[Sequence[int]], str] | None,
    ) -> None:
        self.prompt, self.length = prompt, prompt_length  # the latter with the new tokens
        self._eos, self._stops, self._decode = eos_token_ids, stops, decode
        self._limit_name = min(limits, key=limits.__getitem__)
        self._limit = limits[self._limit_name]
        self.ids: list[int] = []
        self.end: End | None = None
        self._context = self._decoded = 0  # the tokens between these gave the latest text
        self._held, self._given = "", 0

    def add(self, *tokens: int) -> None:
        """Only what the next step must know. `pieces` follows, while that step runs."""
        if tokens[0] < 0:
            raise FloatingPointError(
                f"the logits of prompt {self.prompt + 1} are not finite: if the export is in fp16, use bf16"
            )
        for token in tokens:
            if self.end or token < 0:  # the next step meets the latter again, once these are out
                return
            self.ids.append(token)
            self.length += 1
            is_last = len(self.ids) == self._limit
            self.end = "eos" if token in self._eos else self._limit_name if is_last else None

    def pieces(self) -> Iterator[Piece]:
        while self._given < len(self.ids):
            self._given += 1
            end = self.end if self._given == len(self.ids) else None
            text = self._held + self._new_text(bool(end))
            if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
                self.end = end = "stop"
                del self.ids[self._given :]
            open_places = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
            certain = min(found) if found else len(text) if end else next(open_places, len(text))
            self._held = text[certain:]
            yield Piece(self.prompt, self.ids[self._given - 1], text[:certain], end)

    def _new_text(self, is_last: bool) -> str:
        """A token's text depends on the tokens before it, so those are decoded with it."""
        if self._decode is None:
            return ""
        known = self._decode(self.ids[self._context : self._decoded])
        text = self._decode(self.ids[self._context : self._given])
        if len(text) <= len(known) or (text.endswith("\N{REPLACEMENT CHARACTER}") and not is_last):
            return ""
        self._context, self._decoded = self._decoded, self._given
        return text[len(known) :]
