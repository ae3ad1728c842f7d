"""One prompt's way through the engine, and a step's plan."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ortops.engine.sampling import Sampling

if TYPE_CHECKING:
    from ortops.engine.speculative.trees import Tree

LogProbs = tuple[float, dict[int, float]]  # a token's, and those of the likeliest tokens


class Listener(Protocol):
    """It is called between steps, while the GPU runs the next one."""

    def on_tokens(
        self, request: "Request", tokens: list[int], logprobs: list[LogProbs] | None, weight_bytes: int
    ) -> bool:
        """Whether the request ends here. -1 stands for logits that are not finite.

        `weight_bytes` is the request's share of the weights that the step read.
        """

    def on_error(self, error: BaseException) -> None: ...


class Source(NamedTuple):
    """What an encoder reads for one request."""

    inputs: Mapping[str, Any]  # without a batch axis
    length: int  # of the encoder's result
    digest: bytes

    @staticmethod
    def of(inputs: Mapping[str, Any], length: int) -> "Source":
        digest = hashlib.sha256()
        for values in inputs.values():
            digest.update(f"{values.dtype}{values.shape}".encode() + values.tobytes())
        return Source(inputs, length, digest.digest())


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        most_new_tokens: int,
        sampling: Sampling,
        listener: Listener,
        source: Source | None = None,
        tree: "Tree | None" = None,
    ) -> None:
        self.tokens = array("i", prompt)  # and then the new ones
        self.prompt_length, self.last_length = len(prompt), len(prompt) + most_new_tokens
        self.sampling, self.listener, self.source, self.tree = sampling, listener, source, tree
        self.cached_tokens: int | None = None  # of its prompt or its source, once it has started
        self.logprob_sum = 0.0  # of the new tokens, after penalties and bans, if `sampling` asks for it
        self.successor: Request | None = None  # from its listener, to take its place as it ends
        self.is_done = False
        self.is_suspect = False  # it was in a step that failed, and runs alone until its next token

        self.computed = 0  # slots, with those of the steps under way
        self.pending = 0  # tokens that those steps sample
        self.tables: list[array[int]] = []  # for each group, while it runs; -1 for a block behind a window
        self.source_blocks = array("i")
        self.published = 0  # its leading blocks that have been offered for reuse
        self.digests: list[bytes] = []  # of the tokens up to each full block's end

    def go_on_as(self, other: "Request") -> None:
        """After its last token. Its tokens so far stand for the start of the other's prompt."""
        self.tokens += other.tokens[len(self.tokens) :]
        self.prompt_length, self.last_length = other.prompt_length, other.last_length
        self.sampling, self.listener = other.sampling, other.listener


class Entry(NamedTuple):
    request: Request
    start: int  # the first slot that the step writes
    size: int  # in tokens
    samples: bool  # the tokens reach the request's end, so the step gives it another


@dataclass
class Plan:
    entries: list[Entry] = field(default_factory=list)
    tokens: int = 0  # of all entries
    encoded: list[Request] = field(default_factory=list)  # whose sources go through the encoder first
    starved: list[Request] = field(default_factory=list)  # which got no memory even alone, and have ended

    @property
    def is_decode(self) -> bool:
        return self.tokens == len(self.entries)
