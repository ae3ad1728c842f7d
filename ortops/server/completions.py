"""/v1/completions."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response

from ortops.server import limits, wire
from ortops.server.choices import FINISH_REASONS, LEAST_LOGPROB, Chunk, Kind, respond, token_text
from ortops.server.errors import bad_field
from ortops.server.fields import is_list_of
from ortops.server.sampling import Sampled, TopLogprobs
from ortops.server.service import Service

_KIND = Kind("cmpl-", "text_completion", "text_completion")
_USUAL_TOKENS = 16  # OpenAI's
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class _Completion(Sampled):
    neutral: ClassVar[Mapping[str, Any]] = {"echo": False, "best_of": 1, "suffix": ""}

    prompt: Any
    logprobs: TopLogprobs | None = None

    def prompts(self) -> list[Any]:
        """With n copies of each."""
        given = [self.prompt] if isinstance(self.prompt, str) or is_list_of(self.prompt, int) else self.prompt
        if isinstance(given, list) and len(given) * self.n > limits.MOST_CHOICES:
            raise bad_field("prompt", f"and n ask for more than the limit of {limits.MOST_CHOICES} choices")
        if not (
            is_list_of(given, str) or (is_list_of(given, list) and all(is_list_of(x, int) for x in given))
        ):
            raise bad_field("prompt", "is invalid: expected a text or token ids, or a list of either")
        return [prompt for prompt in given for _ in range(self.n)]


class _Choice:
    def __init__(self, index: int, prompt: Any, spellings: Sequence[bytes]) -> None:
        self._index, self._spellings = index, spellings
        self._prompt_characters = len(prompt) if isinstance(prompt, str) else 0

    def chunks(self, piece: tuple[Any, ...]) -> list[Chunk]:
        _, token, text, end, *scores = piece
        if not (text or end or scores):
            return []
        logprobs = self._logprobs(token, end, *scores) if scores else None
        return [
            {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": FINISH_REASONS[end]}
        ]

    def _logprobs(
        self, token: int, end: str | None, logprob: float, top: dict[int, float], offset: int
    ) -> Chunk:
        named: dict[str, float] = {}
        for each, value in (top | {token: logprob}).items():
            named.setdefault(token_text(self._spellings[each]), max(value, LEAST_LOGPROB))
        offset += self._prompt_characters
        row = token_text(self._spellings[token]), max(logprob, LEAST_LOGPROB), named, offset
        return {name: [] if end == "eos" else [value] for name, value in zip(_COLUMNS, row, strict=True)}

    def joined(self, chunks: list[Chunk]) -> Chunk:
        whole = chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks)}
        if whole["logprobs"]:
            whole["logprobs"] = {name: [x for c in chunks for x in c["logprobs"][name]] for name in _COLUMNS}
        return whole


async def complete(service: Service, request: Request) -> Response:
    fields, facts = await _Completion.of_json(request), service.model.facts
    service.require(fields.model, "generate")
    prompts, options = fields.prompts(), fields.options(facts, fields.max_tokens or _USUAL_TOKENS)
    options |= {"logprobs": fields.logprobs, "json_schema": fields.answer_schema()}
    job = wire.Generate(prompts, options, {"json_schema": "response_format"})
    choices = [_Choice(index, prompt, facts.token_bytes) for index, prompt in enumerate(prompts)]
    return await respond(service, fields, job, _KIND, lambda _: choices)
