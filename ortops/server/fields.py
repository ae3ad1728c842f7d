"""Reads a request's fields. One that is neither declared nor known to be harmless is refused."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from ortops.server.errors import ApiError, bad_field

# They label a request, or tune how OpenAI stores or routes it.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
}


class Fields(BaseModel):
    model_config = ConfigDict(strict=True)
    neutral: ClassVar[Mapping[str, Any]] = {}  # fields that we lack, and the value at which each does nothing

    model: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], strict: bool = True) -> Self:
        """null stands for a field's default."""
        given = {name: value for name, value in given.items() if value is not None and name not in _HARMLESS}
        for name, value in given.items():
            if name not in cls.model_fields and value != cls.neutral.get(name):
                message = f"{name:.80} is not supported, and could change the answer: leave it out"
                raise ApiError(400, message, name[:80], "unsupported_parameter")
        try:
            return cls.model_validate(given, strict=strict)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise bad_field(".".join(map(str, first["loc"]))[:200], f"is invalid: {first['msg']}") from None

    @classmethod
    async def of_json(cls, request: Request) -> Self:
        try:
            given = from_json((await request.body()).removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body is not a JSON object")
        return cls.of(given)


def is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and {*map(type, value)} == {kind}
