"""The Lark grammar of a chat's answer: any reasoning, and then JSON, text or tool calls."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ortops.frontend.json_schema import json_rule
from ortops.server.chat_formats import PYTHON_TAG, CallFormat, ThoughtFormat
from ortops.server.errors import ApiError

_ANYTHING = "/(?s:.*)/"


class Tools(NamedTuple):
    format: CallFormat
    functions: Sequence[Mapping[str, Any]]  # that may be called
    is_required: bool
    is_parallel: bool

    @property
    def need_grammar(self) -> bool:
        is_limited = not self.is_parallel and self.format.between is not None
        return self.is_required or is_limited or any(function.get("strict") for function in self.functions)


def _json(param: str, schema: Mapping[str, Any], is_strict: bool = True) -> str:
    try:
        return json_rule(param, schema, is_strict)
    except ValueError as error:
        raise ApiError(400, str(error), param) from None


class _Rules:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._tokens, self.lines = added_tokens, ["SPACE: /[ \\n]{1,4}/"]

    def add(self, expansion: str, prefix: str = "rule", attribute: str = "") -> str:
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name}{attribute}: {expansion}")
        return name

    def _parts(self, text: str) -> list[str]:
        """A tag that the tokenizer has is that token, and all else is text."""
        tags = [tag for tag in re.findall(r"<[^<>]+>|\[[A-Z_/]+\]", text) if tag in self._tokens]
        return [part for part in re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text) if part]

    def spelled(self, text: str) -> str:
        parts = self._parts(text)
        return " ".join(f"<[{self._tokens[x]}]>" if x in self._tokens else json.dumps(x) for x in parts)

    def optional_token(self, tag: str) -> str:
        return f"{self.spelled(tag)}? " if tag in self._tokens else ""

    def text_until(self, tag: str) -> tuple[str, str]:
        """Text without the tag, and text up to and with it. The parser also takes a tag in letters."""
        first = self._parts(tag)[0]
        letters = "".join(
            f"\\x{ord(letter):02x}" for letter in first
        )  # spelled plainly, it would stop forcing
        with_tag = f"{_ANYTHING} /{letters}/"
        text = self.add(f"/(?s:.+)/ & ~({with_tag} {_ANYTHING})", "TEXT")
        if first in self._tokens:
            return text, f"{text}? {self.spelled(tag)}"
        return text, f"{self.add(with_tag, attribute='[lazy]')} {self.spelled(tag.removeprefix(first))}"


def _calls(rules: _Rules, tools: Tools) -> str:
    """All but the first tag."""
    form, choices = tools.format, []
    for function in tools.functions:
        schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
        arguments = rules.add(_json("tools", schema, bool(function.get("strict"))))
        head = rules.spelled(form.head.replace("NAME", function["name"]))
        choices.append(f"{head} {arguments} {rules.spelled(form.tail)}")
    call = rules.add(" | ".join(choices))
    more = f"({rules.spelled(form.between)} {call})*" if form.between and tools.is_parallel else ""
    space = '" "? ' if form.tag else rules.optional_token(PYTHON_TAG)  # the former is SentencePiece's
    return rules.add(f"{space}{rules.spelled(form.first)} {call} {more} {rules.spelled(form.last)}")


def _answers(rules: _Rules, schema: Mapping[str, Any] | None, tools: Tools | None) -> list[str]:
    answers = (
        []
        if schema is None or (tools and tools.is_required)
        else [rules.add(_json("response_format", schema))]
    )
    if not tools:
        return answers
    calls, tag = _calls(rules, tools), tools.format.tag
    if tools.is_required or answers:
        return [*answers, f"{rules.spelled(tag)} {calls}"]
    if not tag:
        return [r"/[^{\s](?s:.*)/", calls]
    text, until_tag = rules.text_until(tag)
    return [text, f"{until_tag} {calls}"]


class AnswerGrammar:
    def __init__(
        self, schema: Mapping[str, Any] | None, tools: Tools | None, added_tokens: Mapping[str, int]
    ) -> None:
        self._rules = _Rules(added_tokens)
        self._answer = self._rules.add(" | ".join(_answers(self._rules, schema, tools)))

    def after(self, thought: ThoughtFormat | None, is_in_thought: bool) -> str:
        """The answer, after any reasoning."""
        rules, before = copy.copy(self._rules), ""
        rules.lines = list(rules.lines)
        if thought:
            before = f"{rules.text_until(thought.end)[1]} SPACE?"
            if not is_in_thought:
                reasoning = f"{rules.spelled(thought.start)} {before}"
                direct = rules.spelled(thought.answer_start)
                before = f"({reasoning} | {direct})" if direct else f"({reasoning})?"
        return "\n".join([f"start: {before} {self._answer}", *rules.lines])
