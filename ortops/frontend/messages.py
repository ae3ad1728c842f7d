"""A conversation and its tools, as a chat template is to see them."""

from collections.abc import Mapping, Sequence
from typing import Any

_REASONING_KEYS = (
    "reasoning_content",
    "thinking",
    "reasoning",
)  # APIs differ, and templates read the first two
# A caller may take these for variables of the template, where they would do nothing or replace the chat.
_NOT_VARIABLES = {
    "messages": "pass the conversation as the prompt",
    "tools": "pass tools=",
    "chat_template": "export the model with a tokenizer that has this template",
    "continue_final_message": "render the conversation yourself, and pass its text",
}


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(message, Mapping) for message in prompt[:1])


def _without_nones(entry: Any) -> Any:
    """API clients write None for what is absent. In a call's arguments and in a schema it is a value."""
    if not isinstance(entry, Mapping):
        return entry
    return {
        key: _without_nones(value) if key == "function" else value
        for key, value in entry.items()
        if value is not None
    }


def _message(given: Any, label: str) -> dict[str, Any]:
    message: dict[str, Any] = _without_nones(given) if isinstance(given, Mapping) else {}
    if "role" not in message or ("content" not in message and message["role"] != "assistant"):
        raise ValueError(f"{label} has a message without a role and a content: {given!r:.60}")
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        message["tool_calls"] = [_without_nones(call) for call in calls]
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = [
            _without_nones(part) if isinstance(part, Mapping) and "type" in part else part for part in parts
        ]
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
    return message


def messages_of(conversation: Sequence[Any], label: str) -> list[dict[str, Any]]:
    return [_message(message, label) for message in conversation]


def template_variables(tools: Any, kwargs: Any) -> dict[str, Any]:
    """All that a call sets but the messages."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"chat_template_kwargs is a {type(kwargs).__name__}, expected a dict")
    for name, cure in _NOT_VARIABLES.items():
        if (kwargs or {}).get(name):
            raise ValueError(f"chat_template_kwargs cannot set {name}: {cure}")
    if tools is not None:
        if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
            raise TypeError(
                f"tools is {tools!r:.60}, expected a list of JSON schemas; "
                "transformers.utils.get_json_schema makes one from a function"
            )
        tools = [_without_nones(tool) for tool in tools]
    return {"documents": None, "add_generation_prompt": True, **(kwargs or {}), "tools": tools}
