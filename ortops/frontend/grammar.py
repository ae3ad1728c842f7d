"""Structured output: llguidance says which tokens keep an answer within a JSON schema or a Lark grammar."""

import functools
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ortops.frontend.limits import MOST_GRAMMAR_BYTES
from ortops.frontend.text import Text

# With free whitespace, a model may write nothing else. The last two would let invalid answers through.
JSON_RULES: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}
_PARALLEL_ROWS = 4
_QUOTED_SOURCE = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<non-verbose/>", re.DOTALL)


def _llguidance() -> Any:
    try:
        import llguidance.numpy
    except ImportError as error:
        raise RuntimeError(
            "json_schema and grammar need llguidance: install ortops with its [serve] extra"
        ) from error
    return llguidance


@functools.cache
def _threads(process: int) -> Any:
    """A forked child needs its own."""
    return _llguidance().LLExecutor(min(len(os.sched_getaffinity(process)), 8))


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any, name: str, tokens: int) -> None:
        """`tokens` counts the tokenizer's, which may be more than the model's."""
        self._matcher, self._name, self._tokens = matcher, name, tokens
        self.length = 0

    def copy(self) -> "Matcher":
        """Of one that has accepted no token."""
        return Matcher(self._matcher.deep_copy(), self._name, self._tokens)

    def accept(self, tokens: Sequence[int]) -> None:
        self.length += len(tokens)
        self._matcher.consume_tokens([token for token in tokens if token >= 0])

    @staticmethod
    def masks(matchers: Sequence[Any]) -> Any:
        library = _llguidance().numpy
        masks = library.allocate_token_bitmask(len(matchers), matchers[0]._tokens)
        rows = [(each._matcher, row) for row, each in enumerate(matchers)]
        if len(rows) >= _PARALLEL_ROWS:
            library.fill_next_token_bitmask_par(_threads(os.getpid()), rows, masks)
        else:
            for matcher, row in rows:
                library.fill_next_token_bitmask(matcher, masks, row)
        # One that has failed allows the EOS token, as if its answer were whole.
        masks[[row for matcher, row in rows if matcher.is_error()]] = 0
        return masks

    def require_no_error(self) -> None:
        if self._matcher.is_error():
            cause = _QUOTED_SOURCE.sub("", self._matcher.get_error())
            raise ValueError(f"{self._name} cannot be enforced: {cause:.300}")


def _schema_text(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(
            f"json_schema is {schema!r:.60}, expected a dict, such as a pydantic class's model_json_schema()"
        )
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from error


class GrammarCompiler:
    def __init__(self, text: Text, vocabulary: int) -> None:
        self._text, self._vocabulary = text, vocabulary
        self._tokenizers: dict[tuple[int, ...], Any] = {}  # by their EOS tokens

    def _tokenizer(self, ends: tuple[int, ...]) -> Any:
        """It takes about a second to make."""
        if (tokenizer := self._tokenizers.get(ends)) is None:
            size = max(self._vocabulary, self._text.tokenizer.get_vocab_size())
            try:
                tokenizer = _llguidance().LLTokenizer(self._text.tokenizer.to_str(), size, list(ends))
            except ValueError as error:
                raise ValueError(
                    f"structured output needs a byte-level or byte-fallback tokenizer ({error!s:.100})"
                ) from error
            self._tokenizers = {ends: tokenizer}
        return tokenizer

    def compile(self, schema: Any, lark: Any, eos_token_ids: Collection[int]) -> Matcher:
        if schema is not None and lark is not None:
            raise ValueError("json_schema and grammar exclude each other: pass one of them")
        name, source = ("json_schema", _schema_text(schema)) if lark is None else ("grammar", lark)
        if not isinstance(source, str):
            raise ValueError(f"grammar is {lark!r:.60}, expected a str in Lark's syntax")
        if (size := len(source.encode())) > MOST_GRAMMAR_BYTES:
            raise ValueError(f"{name} has {size} bytes, and the limit is {MOST_GRAMMAR_BYTES}")
        if not (ends := tuple(sorted(token for token in eos_token_ids if token < self._vocabulary))):
            raise ValueError(f"{name} needs an EOS token to end the answer with, and the call has none")
        library = _llguidance()
        kind, limits = library.LLMatcher, library.LLParserLimits(verbose_errors=False)
        try:
            compiled = (
                kind.grammar_from_json_schema(source, overrides=JSON_RULES)
                if lark is None
                else kind.grammar_from_lark(source)
            )
        except ValueError as error:
            raise ValueError(f"{name} cannot be enforced: {error}") from error
        tokenizer = self._tokenizer(ends)
        inner = kind(tokenizer, compiled, log_level=0, limits=limits)
        inner.compute_bitmask()  # which shows whether an answer can start
        matcher = Matcher(inner, name, tokenizer.vocab_size)
        matcher.require_no_error()
        return matcher
