"""The Lark grammar of a chat's answer: any reasoning, and then JSON, text or tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ortops.frontend.grammar import JSON_RULES
from ortops.server.chat_formats import CallFormat, ThoughtFormat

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


def _json(schema: Mapping[str, Any], is_strict: bool = True) -> str:
    """Unless it is strict, keywords that llguidance lacks are left out."""
    rules = JSON_RULES | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps({**schema, "x-guidance": rules}, ensure_ascii=False)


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

    def text_until(self, tag: str) -> tuple[str, str]:
        """Text without the tag, and text up to and with it. The parser also takes a tag in letters."""
        first = self._parts(tag)[0]
        with_tag = f"{_ANYTHING} {json.dumps(first)}"
        text = self.add(f"/(?s:.+)/ & ~({with_tag} {_ANYTHING})", "TEXT")
        if first in self._tokens:
            return text, f"{text}? {self.spelled(tag)}"
        return text, f"{self.add(with_tag, attribute='[lazy]')} {self.spelled(tag.removeprefix(first))}"


def _calls(rules: _Rules, tools: Tools) -> str:
    """All but the first tag."""
    form, choices = tools.format, []
    for function in tools.functions:
        schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
        arguments = rules.add(_json(schema, bool(function.get("strict"))))
        head = rules.spelled(form.head.replace("NAME", function["name"]))
        choices.append(f"{head} {arguments} {rules.spelled(form.tail)}")
    call = rules.add(" | ".join(choices))
    more = f"({rules.spelled(form.between)} {call})*" if form.between and tools.is_parallel else ""
    space = '" "? ' * bool(form.tag)  # SentencePiece's
    return rules.add(f"{space}{rules.spelled(form.first)} {call} {more} {rules.spelled(form.last)}")


def _answers(rules: _Rules, schema: Mapping[str, Any] | None, tools: Tools | None) -> list[str]:
    answers = [] if schema is None or (tools and tools.is_required) else [rules.add(_json(schema))]
    if not tools:
        return answers
    calls, tag = _calls(rules, tools), tools.format.tag
    if tools.is_required or answers:
        return [*answers, f"{rules.spelled(tag)} {calls}"]
    if not tag:
        return [r"/[^{\s](?s:.*)/", calls]
    text, until_tag = rules.text_until(tag)
    return [text, f"{until_tag} {calls}"]


def answer_grammar(
    schema: Mapping[str, Any] | None,
    tools: Tools | None,
    thought: ThoughtFormat | None,
    is_in_thought: bool,
    added_tokens: Mapping[str, int],
) -> str:
    rules = _Rules(added_tokens)
    answer, before = rules.add(" | ".join(_answers(rules, schema, tools))), ""
    if thought:
        before = f"{rules.text_until(thought.end)[1]} SPACE?"
        if not is_in_thought:
            reasoning = f"{rules.spelled(thought.start)} {before}"
            direct = rules.spelled(thought.answer_start)
            before = f"({reasoning} | {direct})" if direct else f"({reasoning})?"
    return "\n".join([f"start: {before} {answer}", *rules.lines])
