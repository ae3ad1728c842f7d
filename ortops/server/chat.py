"""/v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ortops.server import wire
from ortops.server.answer_parser import AnswerParser, Calls, Delta
from ortops.server.chat_fields import Chat
from ortops.server.chat_formats import CALL_ID, thought_format
from ortops.server.chat_grammar import AnswerGrammar
from ortops.server.choices import FINISH_REASONS, LEAST_LOGPROB, Chunk, Kind, respond, token_text
from ortops.server.errors import ApiError
from ortops.server.service import Service

_KIND = Kind("chatcmpl-", "chat.completion", "chat.completion.chunk")


def _call_id() -> str:
    """Mistral's templates take no other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class _Choice:
    def __init__(self, index: int, parser: AnswerParser | None, spellings: Sequence[bytes]) -> None:
        self._index, self._parser, self._spellings = index, parser, spellings
        self._has_begun, self._calls = False, 0

    def chunks(self, piece: tuple[Any, ...]) -> list[Chunk]:
        _, token, text, end, *scores = piece
        if self._parser:
            deltas = [*map(self._delta, self._parser.add(text, end is not None))]
        else:
            deltas = [{"content": text}] if text else []
        if not self._has_begun:
            self._has_begun = True
            deltas.insert(0, {"role": "assistant", "content": ""})
        if not deltas and (end or scores):
            deltas = [{}]
        chunks: list[Chunk] = [
            {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}
            for delta in deltas
        ]
        if scores:
            chunks[-1]["logprobs"] = {"content": [] if end == "eos" else [self._scored(token, *scores[:2])]}
        if end:
            chunks[-1]["finish_reason"] = (
                "tool_calls" if self._calls and end == "eos" else FINISH_REASONS[end]
            )
        return chunks

    def _delta(self, delta: Delta) -> Chunk:
        kind, text = delta
        if kind == "content":
            return {"content": text}
        if kind == "reasoning":
            return {"reasoning_content": text}
        if kind == "arguments":
            return {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": text}}]}
        self._calls += 1
        call = {"id": _call_id(), "type": "function", "function": {"name": text, "arguments": ""}}
        return {"tool_calls": [{"index": self._calls - 1, **call}]}

    def _scored(self, token: int, logprob: float, top: dict[int, float] | None = None) -> Chunk:
        spelling = self._spellings[token]
        scored = {"token": token_text(spelling), "logprob": max(logprob, LEAST_LOGPROB), "bytes": [*spelling]}
        return scored if top is None else scored | {"top_logprobs": [self._scored(*x) for x in top.items()]}

    def joined(self, chunks: list[Chunk]) -> Chunk:
        deltas = [chunk["delta"] for chunk in chunks]
        message: Chunk = {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas)}
        if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message["reasoning_content"] = reasoning
        calls: list[Chunk] = []
        for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
            if "id" in part:
                calls.append({name: part[name] for name in ("id", "type", "function")})
            else:
                calls[-1]["function"]["arguments"] += part["function"]["arguments"]
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        scored = [chunk["logprobs"]["content"] for chunk in chunks if chunk["logprobs"]]
        return {
            "index": self._index,
            "message": message,
            "logprobs": {"content": [entry for entries in scored for entry in entries]} if scored else None,
            "finish_reason": chunks[-1]["finish_reason"],
        }


async def chat(service: Service, request: Request) -> Response:
    fields, facts = await Chat.of_json(request), service.model.facts
    service.require(fields.model, "generate")
    if facts.chat_template is None:
        raise ApiError(400, f"{service.name} has no chat template: use /v1/completions", "model")
    tools, schema = fields.callable_tools(facts.tool_template or ""), fields.answer_schema()
    template = (tools and facts.tool_template) or facts.chat_template
    thought = thought_format(template)
    tags = [
        *(thought or ()),
        *([tools.format.tag, tools.format.head, tools.format.last, CALL_ID] if tools else ()),
    ]
    options: dict[str, Any] = fields.options(facts, fields.max_completion_tokens or fields.max_tokens) | {
        "logprobs": fields.top_count(),
        "tools": fields.tools if tools else None,
        # Each rank renders the chat, and must do so with the same clock.
        "chat_template_kwargs": fields.template_variables(template)
        | {"strftime_now": datetime.now().strftime},
        "keep_tokens": [tag for tag in tags if tag],
    }
    in_thought = {}
    if schema is not None or (tools and tools.need_grammar):
        is_quiet = options["chat_template_kwargs"].get("enable_thinking") is False
        allowed = None if thought and is_quiet and not thought.answer_start else thought
        grammar = AnswerGrammar(schema, tools, facts.added_tokens)
        options["grammar"] = grammar.after(allowed, is_in_thought=False)
        if thought:
            in_thought["grammar"] = grammar.after(thought, is_in_thought=True)
    prompts = [fields.conversation(template)] * fields.n
    enforced = " or ".join(["response_format"] * (schema is not None) + ["tools"] * bool(tools))
    job = wire.Generate(
        prompts, options, {"grammar": enforced}, thought.start if thought else None, in_thought
    )
    calls = Calls(tools.format, {x["name"] for x in tools.functions}, schema is None) if tools else None

    def choices_for(started: wire.Started) -> list[_Choice]:
        parsers = [
            AnswerParser(thought, started.is_in_thought, calls) if thought or calls else None for _ in prompts
        ]
        return [_Choice(index, parser, facts.token_bytes) for index, parser in enumerate(parsers)]

    return await respond(service, fields, job, _KIND, choices_for)
