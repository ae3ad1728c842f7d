"""The fields that chats and completions share, and the Generator's options for them."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import Field

from ortops.frontend.limits import MOST_TOKENS
from ortops.server import limits
from ortops.server.errors import bad_field
from ortops.server.fields import Fields, is_list_of
from ortops.server.wire import Facts

Count = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MOST_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_DRAW = ("temperature", "top_k", "top_p", "min_p")
_PLAIN = ("presence_penalty", "frequency_penalty", "repetition_penalty")


class Sampled(Fields):
    n: Annotated[int, Field(ge=1, le=limits.MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Any = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict, max_length=limits.MOST_BIASES)
    response_format: dict[str, Any] | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] = Field(
        default_factory=dict, max_length=2
    )
    # Beyond OpenAI's, under vLLM's names.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool = False

    def options(self, facts: Facts, most_tokens: int | None) -> dict[str, Any]:
        """The answer may fill the model's positions, if `most_tokens` is None."""
        return {
            "max_new_tokens": most_tokens or facts.max_length or MOST_TOKENS,
            "min_new_tokens": self.min_tokens,
            "seed": secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            "stop": self._stops(),
            "logit_bias": self._biases() or None,
            "eos_token_ids": [] if self.ignore_eos else None,
            **{name: getattr(self, name) for name in _PLAIN},
            **self._draw(facts),
        }

    def _draw(self, facts: Facts) -> dict[str, Any]:
        """As in transformers, a checkpoint without do_sample is greedy, unless the request sets a draw."""
        given = {name: value for name in _DRAW if (value := getattr(self, name)) is not None}
        if not given and not facts.sampling.get("do_sample"):
            return {}
        draw = {"temperature": 1.0} | {name: facts.sampling[name] for name in _DRAW if name in facts.sampling}
        draw |= given
        return {} if draw.get("top_p") == 0 else draw | {"top_k": max(draw.get("top_k", 0), 0)}

    def _stops(self) -> list[str] | None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if stops in (None, []):
            return None
        if not is_list_of(stops, str):
            raise bad_field("stop", "is invalid: expected a string, or a list of strings")
        if len(stops) > limits.MOST_STOPS or max(map(len, stops)) > limits.MOST_STOP_CHARACTERS:
            most = f"{limits.MOST_STOPS} strings of {limits.MOST_STOP_CHARACTERS} characters"
            raise bad_field("stop", f"is past the limit of {most}")
        return list(stops)

    def _biases(self) -> dict[int, float]:
        for token, bias in self.logit_bias.items():
            if not (
                token.isdecimal() and len(token) < 10 and type(bias) in (int, float) and abs(bias) <= 100
            ):
                raise bad_field("logit_bias", "is invalid: expected token ids, with numbers from -100 to 100")
        return {int(token): bias for token, bias in self.logit_bias.items()}

    def answer_schema(self) -> dict[str, Any] | None:
        given = self.response_format or {"type": "text"}
        if given.get("type") in ("text", "json_object"):
            if extra := [name for name, value in given.items() if name != "type" and value is not None]:
                raise bad_field("response_format", f'has {extra[0]:.40}, which needs "type": "json_schema"')
            return None if given["type"] == "text" else {"type": "object"}
        described = given.get("json_schema") if given.get("type") == "json_schema" else None
        if not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
            raise bad_field(
                "response_format",
                'is invalid: expected the type "text" or "json_object", or '
                '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}',
            )
        return dict(described["schema"])
