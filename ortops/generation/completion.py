"""One prompt's new tokens: their text as it grows, and when they end."""

from collections.abc import Callable, Collection, Sequence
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
        self._held = ""

    def add(self, token: int) -> None:
        """Only what the next step must know. `piece` follows, while that step runs."""
        if token < 0:
            raise FloatingPointError(
                f"the logits of prompt {self.prompt + 1} are not finite: if the export is in fp16, use bf16"
            )
        self.ids.append(token)
        self.length += 1
        self.end = "eos" if token in self._eos else self._limit_name if len(self.ids) == self._limit else None

    def piece(self) -> Piece:
        text = self._held + self._new_text()
        found = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        if found:
            self.end = "stop"
        open_places = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        certain = min(found) if found else len(text) if self.end else next(open_places, len(text))
        self._held = text[certain:]
        return Piece(self.prompt, self.ids[-1], text[:certain], self.end)

    def _new_text(self) -> str:
        """A token's text depends on the tokens before it, so those are decoded with it."""
        if self._decode is None:
            return ""
        known = self._decode(self.ids[self._context : self._decoded])
        text = self._decode(self.ids[self._context :])
        if len(text) <= len(known) or (text.endswith("\N{REPLACEMENT CHARACTER}") and not self.end):
            return ""
        self._context, self._decoded = self._decoded, len(self.ids)
        return text[len(known) :]
