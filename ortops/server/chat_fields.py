"""A chat request's fields, and its messages and tools as a chat template expects them."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ortops.server import limits
from ortops.server.chat_formats import call_format
from ortops.server.chat_grammar import Tools
from ortops.server.errors import bad_field
from ortops.server.fields import is_list_of
from ortops.server.sampling import Count, Sampled, TopLogprobs

_ROLES = ("system", "developer", "user", "assistant", "tool")
# With those that clients copy from an answer, or add for other servers' caches.
_MESSAGE_KEYS = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "thinking"),
    *("refusal", "annotations", "parsed", "provider_specific_fields", "cache_control"),
}
_TOOL_KEYS = {"type", "function", "cache_control"}
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


def _require_known(given: dict[str, Any], keys: set[str], param: str) -> None:
    if unknown := [key for key, value in given.items() if value and key not in keys]:
        raise bad_field(
            f"{param}.{unknown[0]:.40}", "is not supported, and could change the answer: leave it out"
        )


def _text_of(content: Any, param: str) -> Any:
    if content is None or isinstance(content, str):
        return content
    if content != [] and not is_list_of(content, dict):
        raise bad_field(param, "is invalid: expected a string, or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise bad_field(
                param, f"has a part of type {part.get('type')!r:.40}, and the model reads only text"
            )
    return "\n".join(part["text"] for part in content)


def _function_of(entry: Any, param: str) -> dict[str, Any]:
    function = entry.get("function") if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad_field(param, 'is invalid: expected {"type": "function", "function": {"name": ...}}')
    return function


def _earlier_call(call: Any, param: str) -> dict[str, Any]:
    """The API has its arguments as JSON text, which a template would quote again."""
    function = _function_of(call, param)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return dict(call)  # as the model wrote them
    return {**call, "function": function | {"arguments": arguments}}


def _message(given: dict[str, Any], param: str, template: str) -> dict[str, Any]:
    if (role := given.get("role")) not in _ROLES:
        raise bad_field(f"{param}.role", f"is {role!r:.40}, expected one of {', '.join(_ROLES)}")
    _require_known(given, _MESSAGE_KEYS, param)
    message = given | {"content": _text_of(given.get("content"), f"{param}.content")}
    if role == "developer" and "developer" not in template:
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise bad_field(f"{param}.tool_calls", "is invalid: expected a list")
        message["tool_calls"] = [_earlier_call(call, f"{param}.tool_calls") for call in calls]
    return message


class Chat(Sampled):
    neutral: ClassVar[Mapping[str, Any]] = {"modalities": ["text"], "verbosity": "medium"}

    messages: _Objects = Field(min_length=1, max_length=limits.MOST_MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: _Objects = Field(default_factory=list, max_length=limits.MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self, template: str) -> list[dict[str, Any]]:
        """The leading instructions become one message, as many templates drop a second."""
        messages = [
            _message(given, f"messages.{index}", template) for index, given in enumerate(self.messages)
        ]
        leading = list(itertools.takewhile(lambda x: x["role"] in _ROLES[:2] and x["content"], messages))
        if len(leading) > 1:
            messages[: len(leading)] = [leading[0] | {"content": "\n\n".join(x["content"] for x in leading)}]
        return messages

    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", 'needs "logprobs": true')
        return self.top_logprobs if self.logprobs else None

    def template_variables(self, template: str) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        if "reasoning_effort" in template:
            return self.chat_template_kwargs | {"reasoning_effort": self.reasoning_effort}
        if self.reasoning_effort == "none" and "enable_thinking" in template:
            return self.chat_template_kwargs | {"enable_thinking": False}
        raise bad_field("reasoning_effort", "has no effect in this model's chat template: leave it out")

    def callable_tools(self, template: str) -> Tools | None:
        functions = [_function_of(tool, f"tools.{index}") for index, tool in enumerate(self.tools)]
        for index, function in enumerate(functions):
            _require_known(self.tools[index], _TOOL_KEYS, f"tools.{index}")
            if not _TOOL_NAME.fullmatch(function["name"]):
                raise bad_field(f"tools.{index}", "needs a name of 1 to 128 letters, digits and _.:/-")
            schema = function.get("parameters")
            if not isinstance(schema, dict | None) or (schema or {}).get("type", "object") != "object":
                raise bad_field(
                    f"tools.{index}", 'needs a JSON schema of the type "object" as its parameters'
                )
        choice = self.tool_choice
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if choice not in ("auto", "required"):
            if not isinstance(choice, dict) or "function" not in choice:
                raise bad_field(
                    "tool_choice", 'is invalid: expected "auto", "none", "required" or a function'
                )
            name = _function_of(choice, "tool_choice")["name"]
            functions = [function for function in functions if function["name"] == name]
        if not functions:
            raise bad_field("tool_choice", "asks for a tool that is not in tools")
        if (form := call_format(template)) is None:
            raise bad_field(
                "tools", "needs a chat template with Qwen's, Llama's or Mistral's tool calls: leave it out"
            )
        is_parallel = self.parallel_tool_calls and isinstance(choice, str)
        return Tools(form, functions, choice != "auto", is_parallel)
