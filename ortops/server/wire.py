"""What the HTTP process and the worker send each other, pickled, over a socket pair that nobody else has."""

import pickle
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, Literal, NamedTuple

HEADER = struct.Struct("<Q")  # a message's bytes


def packed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


def read_message(file: BinaryIO) -> Any:
    """Raises EOFError once the other process has gone."""
    try:
        (size,) = HEADER.unpack(file.read(HEADER.size))
        return pickle.loads(file.read(size))
    except (struct.error, pickle.UnpicklingError, ConnectionError) as error:
        raise EOFError from error


Task = Literal["generate", "transcribe", "embed", "score"]


class Facts(NamedTuple):
    """The worker's first message, unless that is a Failure."""

    tasks: tuple[Task, ...]
    max_batch: int
    max_length: int | None
    sampling: Mapping[str, Any] = {}
    token_bytes: tuple[bytes, ...] = ()
    added_tokens: Mapping[str, int] = {}
    chat_template: str | None = None
    tool_template: str | None = None
    is_multilingual: bool = False


# An order is (ticket, job), (ticket, CANCEL) or (ticket, LOAD).
CANCEL, LOAD = "cancel", "load"


class Generate(NamedTuple):
    prompts: list[Any]
    options: dict[str, Any]
    names: Mapping[str, str]  # the request's, for those with which the Generator's errors start
    # If the chat template ends with this tag, the answer starts with reasoning, and has the other options.
    thought_start: str | None = None
    options_in_thought: Mapping[str, Any] = {}


class Encode(NamedTuple):
    method: Literal["embed", "score"]
    texts: list[Any]
    prompt_name: str | None
    truncates: bool


# The worker sends lists of (ticket, event). A Generate gets Started, then (the monotonic time, pieces) for
# each step, and Finished. The pieces are plain tuples, for speed. An Encode gets Encoded, and LOAD gets a
# tuple. A Failure may come in place of any.
class Started(NamedTuple):
    prompt_tokens: int  # of all prompts, of which n copies count n times
    is_in_thought: bool


class Finished(NamedTuple):
    cached_tokens: int
    language: str | None
    audio_seconds: float


class Encoded(NamedTuple):
    values: Any
    tokens: int


class Failure(NamedTuple):
    status: int
    message: str


FATAL = 0  # the ticket of a Failure after which the worker ends
