"""The file of `ortops generate --input`: a JSON string or object on each line."""

import hashlib
import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ortops.cli.generation import NUMBERS
from ortops.cli.lines import read_lines
from ortops.frontend.options import Options

_KEYS = ("id", "prompt", "messages", *NUMBERS, "logit_bias")


class Line(NamedTuple):
    place: int  # among the prompts, from 0
    number: int  # in the file, which may have blank lines
    size: int  # in characters
    label: dict[str, Any]  # its id, if it has one
    prompt: str | list[dict[str, Any]]
    options: dict[str, Any]


def without_index(error: BaseException) -> str:
    """The Generator names a prompt by its place in a call, which says nothing about the file."""
    return re.sub(r"\bprompt \d+", "the prompt", str(error), count=1).replace(" of the prompt", "", 1)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for key, value in pairs:
        if key in entry:
            raise ValueError(f"the key {key!r:.60} comes twice")
        entry[key] = value
    return entry


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def _shown(value: Any) -> str:
    return f"{json.dumps(value):.60}"


def _entry(text: str) -> dict[str, Any]:
    try:
        entry = _decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg}: column {error.colno}), "
            "expected a string in double quotes or a whole object on each line"
        ) from None
    if isinstance(entry, str):
        return {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"it is {_shown(entry)}, expected one JSON string or object on each line")
    if unknown := [key for key in entry if key not in _KEYS]:
        raise ValueError(f"the key {unknown[0]!r:.60} is unknown; the keys are {', '.join(_KEYS)}")
    return entry


def _label(entry: dict[str, Any]) -> dict[str, Any]:
    if "id" not in entry:
        return {}
    try:
        json.dumps(entry["id"], allow_nan=False)
    except ValueError:
        raise ValueError(f"id is {_shown(entry['id'])}, which an answer in JSON cannot hold") from None
    return {"id": entry["id"]}


def _prompt(entry: dict[str, Any]) -> str | list[dict[str, Any]]:
    text, messages = entry.get("prompt"), entry.get("messages")
    if (text is None) == (messages is None):
        raise ValueError(f'it has {"neither" if text is None else "both"} of "prompt" and "messages"')
    if messages is None:
        if not isinstance(text, str):
            raise ValueError(f"prompt is {_shown(text)}, expected a string")
        if not text:
            raise ValueError("the prompt is empty")
        return text
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        raise ValueError(f"messages is {_shown(messages)}, expected a list of objects with role and content")
    return messages


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _logit_bias(given: Any) -> dict[int, float]:
    if not isinstance(given, dict):
        raise ValueError(f"logit_bias is {_shown(given)}, expected an object from token ids to numbers")
    for token, bias in given.items():
        if not re.fullmatch("0|[1-9][0-9]*", token) or not _is_number(bias):
            raise ValueError(f'logit_bias has {_shown({token: bias})}, expected such as {{"15": -2.5}}')
    return {int(token): bias for token, bias in given.items()}


def _options(entry: dict[str, Any]) -> dict[str, Any]:
    """Tables and API clients write null for what is absent."""
    options = {name: entry[name] for name in NUMBERS if entry.get(name) is not None}
    for name, value in options.items():
        if not _is_number(value):
            raise ValueError(f"{name} is {_shown(value)}, expected a number")
        if abs(value) < 2**53 and value == int(value):  # pandas writes 3.0 in a column that has nulls
            options[name] = int(value)
    if options:
        Options(**options).numbers(1)
    if entry.get("logit_bias") is not None:
        options["logit_bias"] = _logit_bias(entry["logit_bias"])
    return options


class PromptFile:
    """Reads the file once, into `spool`: it may be a pipe, change during the run, or not fit in memory."""

    def __init__(self, path: Path, spool: IO[bytes]) -> None:
        self.path, self._spool, self._count = path, spool, 0
        digest = hashlib.sha256()
        for number, text in enumerate(read_lines(path), 1):
            if not text.strip():
                continue
            try:
                entry = _entry(text)
                line = Line(self._count, number, len(text), _label(entry), _prompt(entry), _options(entry))
                pickle.dump(line, spool)
            except ValueError as error:
                raise self.error(number, str(error)) from error
            except RecursionError as error:
                raise self.error(number, "its JSON is nested too deeply") from error
            digest.update(text.encode())
            self._count += 1
        self.digest = digest.digest()
        if not self._count:
            raise ValueError(f"{path} has no prompts")

    def error(self, number: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {number}: {cause}")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Line]:
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self._count))
