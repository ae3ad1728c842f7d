"""An export's chat template, from a conversation to its token ids."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from ortops.formats.generation import damaged, lacks_text_extra
from ortops.frontend.control_tokens import ControlTokens, Masks
from ortops.frontend.limits import require_text_fits
from ortops.frontend.text import Text
from ortops.runtime import environment

_SAFE_JINJA = (3, 1, 6)  # a template could leave the sandbox of earlier ones
# In these roles' messages a tag such as <think> is meant as one. Special tokens are text in every message.
_ROLES_WITH_TAGS = ("assistant", "system", "developer")


class _RefusedError(ValueError):
    """By the template's own check."""


def _refuse(message: str) -> NoReturn:
    raise _RefusedError(f"the chat template refuses the conversation: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_with_strings(key, change): _with_strings(entry, change) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        entries = [_with_strings(entry, change) for entry in value]
        return tuple(entries) if isinstance(value, tuple) else entries
    return value


def _masked(variables: Mapping[str, Any], masks: Masks, tags: bool, broadly: bool) -> dict[str, Any]:
    def mask(value: Any, role: Any = None) -> Any:
        value = _with_strings(
            value, lambda text: masks.on_tokens(text, tags and role not in _ROLES_WITH_TAGS)
        )
        # Templates look for tags in what the assistant wrote.
        return _with_strings(value, masks.on_first_characters) if broadly and role != "assistant" else value

    # Variables such as bos_token are meant as tokens, and a role's plain name may be one.
    masked = {
        name: value if name.endswith("_token") or name == "messages" else mask(value)
        for name, value in variables.items()
    }
    masked["messages"] = [
        mask(message, message["role"]) | ({"role": message["role"]} if str(message["role"]).isalpha() else {})
        for message in variables["messages"]
    ]
    return masked


class ChatTemplate:
    """With the settings and the names that Hugging Face's templates are written for."""

    def __init__(self, path: Path, text: Text) -> None:
        if not path.exists():
            raise ValueError(f"{path.parent} has no chat template: give it plain text")
        version = environment.package_version("jinja2") or ""
        if tuple(map(int, re.findall(r"\d+", version))) < _SAFE_JINJA:
            raise lacks_text_extra("chat templates need jinja2 3.1.6 or later")
        import jinja2.sandbox

        engine = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        engine.filters["tojson"] = _to_json
        names: dict[str, Any] = {"raise_exception": _refuse}
        for name, token in text.config.items():
            if name.endswith("_token") and isinstance(token, str | dict):
                names[name] = token.get("content") if isinstance(token, dict) else token
        try:
            # These tags only mark text for training.
            source = re.sub(
                r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", path.read_text("utf-8-sig")
            )
            self._template = engine.from_string(source, names)
        except (ValueError, jinja2.TemplateError) as error:
            raise damaged(path, error) from error
        self._reads_tools = "tools" in source
        self._tokens = ControlTokens(text.tokenizer, source)

    def encode(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], label: str, most_tokens: int
    ) -> list[int]:
        if variables["tools"] and not self._reads_tools:
            logging.getLogger("ortops").warning("ortops: the chat template has no place for tools")
        render = functools.partial(self._render, label, datetime.now())
        variables = {**variables, "messages": messages}
        try:
            text = render(variables)
        except ValueError:
            if all("content" in message for message in messages):
                raise
            # Some templates cannot do without a content beside an assistant's tool calls.
            variables["messages"] = [
                message | {"content": message.get("content", "")} for message in messages
            ]
            text = render(variables)
        require_text_fits(text, label, most_tokens)

        masks = Masks(self._tokens, text, label)
        for tags in (True, False):  # a template that looks for a tag in a message takes it to be meant
            masked = masks.without_escapes(render(_masked(variables, masks, tags, broadly=False)))
            if masks.removed(masked) == text:
                break
        text = masks.removed(masked)
        # Broad masks also hold where the template edits a string, but not if it looks for what they hide.
        with contextlib.suppress(ValueError):
            broad = masks.without_escapes(render(_masked(variables, masks, tags, broadly=True)))
            masked = broad if masks.removed(broad) == text else masked
        return self._tokens.encode(text, masked)

    def _render(self, label: str, now: datetime, variables: Mapping[str, Any]) -> str:
        try:
            return str(self._template.render({"strftime_now": lambda form: now.strftime(form), **variables}))
        except _RefusedError as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(
                f"the chat template cannot render {label} ({error}): give the messages the keys and types "
                "that it reads, such as a string for each content"
            ) from error
