"""Splits a chat's answer into reasoning, content and tool calls, as its text comes."""

import json
import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple

from ortops.server.chat_formats import CALL_ID, MISTRAL_TAGGED, CallFormat, ThoughtFormat

Delta = tuple[Literal["reasoning", "content", "call", "arguments"], str]  # a call's text is the tool's name
_Reading = Generator[None, None, None]  # which yields to wait for more text
_Finding = Generator[None, None, bool]

_OBJECT_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_TAGGED_HEAD = re.compile(rf"([^\s\[]+)\s*(?:{re.escape(CALL_ID)}\s*\w*)?\[ARGS\]\s*(?=\{{)")
_BEFORE_CALL, _AFTER_CALL = re.compile(r"\s*\[?\s*"), re.compile(r"[\s,;\]]*")


class Calls(NamedTuple):
    format: CallFormat
    names: Collection[str]
    follow_text: bool  # or else they start the answer, and stand in place of JSON


class _Nesting:
    """Follows JSON's brackets and strings. A tag outside a string ends JSON that lacks its last brackets."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def end_in(self, text: str) -> int | None:
        """`text` continues the earlier texts, of which the first starts with a bracket."""
        for place, character in enumerate(text):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            elif character == "<":
                return place
            else:
                self._in_string = character == '"'
                self._depth += (character in "{[") - (character in "}]")
                if not self._depth:
                    return place + 1
        return None


def _whole_call(text: str) -> tuple[str, str] | None:
    """The name and the arguments of one whose keys come in another order, or that has no arguments."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call.get("name"), str) or set(call) - {"name", "arguments", "parameters", "id", "type"}:
        return None
    arguments = call.get("arguments") or call.get("parameters") or {}
    return call["name"], arguments if isinstance(arguments, str) else json.dumps(
        arguments, ensure_ascii=False
    )


class AnswerParser:
    """How the text is cut into pieces makes no difference. What looks like a call and is none is content."""

    def __init__(self, thought: ThoughtFormat | None, is_in_thought: bool, calls: Calls | None) -> None:
        self._text, self._is_whole = "", False  # what has come, and is in no delta yet
        self._deltas: list[Delta] = []
        self._reading = self._read(thought, is_in_thought, calls)

    def add(self, text: str, is_last: bool) -> list[Delta]:
        self._text, self._is_whole, self._deltas = self._text + text, is_last, []
        next(self._reading, None)
        return self._deltas

    def _take(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _give(self, kind: Literal["reasoning", "content", "arguments"], size: int) -> None:
        if size:
            self._deltas.append((kind, self._take(size)))

    def _read(self, thought: ThoughtFormat | None, is_in_thought: bool, calls: Calls | None) -> _Reading:
        if thought and (is_in_thought or (yield from self._skips(thought.start))):
            yield from self._skip_spaces()
            yield from self._give_until("reasoning", thought.end)
            yield from self._skip_spaces()
        elif thought and thought.answer_start:
            yield from self._skips(thought.answer_start)
        if calls and calls.follow_text and calls.format.tag:
            while opening := (yield from self._give_until("content", calls.format.tag)):
                yield from self._read_calls(calls, opening)
        elif calls and (not calls.format.tag or (yield from self._skips(calls.format.tag))):
            yield from self._read_calls(calls, calls.format.tag)
        while True:
            self._give("content", len(self._text))
            yield

    def _skip_spaces(self) -> _Reading:
        while not (text := self._text.lstrip()) and not self._is_whole:
            yield
        self._text = text

    def _skips(self, tag: str) -> _Finding:
        """Whether the tag comes next, after any spaces."""
        while tag.startswith(text := self._text.lstrip()) and text != tag and not self._is_whole:
            yield
        if text.startswith(tag):
            self._text = text[len(tag) :]
        return text.startswith(tag)

    def _give_until(self, kind: Literal["reasoning", "content"], tag: str) -> Generator[None, None, str]:
        """It takes the tag too, if that comes, and returns it with the spaces before it."""
        while (place := self._text.find(tag)) < 0:
            if self._is_whole:
                self._give(kind, len(self._text))
                return ""
            open_places = range(max(len(self._text) - len(tag), 0), len(self._text) + 1)
            certain = next(start for start in open_places if tag.startswith(self._text[start:]))
            self._give(kind, len(self._text[:certain].rstrip()))
            yield
        self._give(kind, len(self._text[:place].rstrip()))
        return self._take(self._text.index(tag) + len(tag))

    def _span(self, pattern: re.Pattern[str]) -> Generator[None, None, int]:
        """Of a pattern that matches anywhere, once another character follows."""
        while (match := pattern.match(self._text)) and match.end() == len(self._text) and not self._is_whole:
            yield
        return match.end() if match else 0

    def _read_calls(self, calls: Calls, opening: str) -> _Reading:
        """`opening` came before, and is content if no call follows."""
        form = calls.format
        if not (yield from self._read_call(calls, (yield from self._span(_BEFORE_CALL)))):
            if opening:
                self._deltas.append(("content", opening))
            return
        while True:
            self._take((yield from self._span(_AFTER_CALL)))
            if form.last.strip("\n]"):
                yield from self._skips(form.last.strip())
            yield from self._skip_spaces()
            if form.tag and (yield from self._skips(form.tag)):
                start = yield from self._span(_BEFORE_CALL)
                if not (yield from self._read_call(calls, start)):
                    return self._deltas.append(("content", form.tag))
            elif not self._text.startswith("{") or not (yield from self._read_call(calls, 0)):
                return

    def _read_call(self, calls: Calls, start: int) -> _Finding:
        """Unless there is one from `start` on, the text stays."""

        def is_tool(name: str) -> bool:  # after a tag, a wrong name is the client's to answer
            return bool(calls.format.tag) or name in calls.names

        is_object = calls.format != MISTRAL_TAGGED
        if is_object and not self._text.startswith("{", start):
            return False
        outer, scanned = _Nesting(), start
        while not (head := (_OBJECT_HEAD if is_object else _TAGGED_HEAD).match(self._text, start)):
            if is_object and (end := outer.end_in(self._text[scanned:])) is not None:
                call = _whole_call(self._text[start : scanned + end])
                if not call or not is_tool(call[0]) or not (calls.follow_text or calls.format.tag):
                    return False
                self._take(scanned + end)
                self._deltas += [("call", call[0]), ("arguments", call[1])]
                return True
            if self._is_whole:
                return False
            scanned = len(self._text)
            yield
        if not is_tool(head[1]):
            return False
        self._take(head.end())
        self._deltas.append(("call", head[1]))
        yield from self._read_json(_Nesting(), keeps=True)
        if is_object:  # the rest may have an id
            (outer := _Nesting()).end_in("{")
            yield from self._read_json(outer, keeps=False)
        return True

    def _read_json(self, nesting: _Nesting, keeps: bool) -> _Reading:
        while True:
            end = nesting.end_in(self._text)
            size = len(self._text) if end is None else end
            self._give("arguments", size) if keeps else self._take(size)
            if end is not None or self._is_whole:
                return
            yield
