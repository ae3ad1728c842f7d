"""Structured output: llguidance says which tokens keep an answer within a JSON schema or a Lark grammar."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from ortops.frontend.json_schema import json_rule
from ortops.frontend.limits import MOST_GRAMMAR_BYTES
from ortops.frontend.text import Text

_PARALLEL_ROWS = 4
_QUOTED_SOURCE = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<non-verbose/>", re.DOTALL)
_SPECIAL_TOKEN_FORCED = re.compile(r"""\[\d+\]" doesn't satisfy the grammar; forced bytes""")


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

    def __init__(self, matcher: Any, name: str, tokens: int, ends: Sequence[int]) -> None:
        """`tokens` counts the tokenizer's, which may be more than the model's."""
        self._matcher, self._name, self._tokens, self._ends = matcher, name, tokens, ends
        self._ends_early = False
        self.length = 0

    def copy(self) -> "Matcher":
        """Of one that has accepted no token."""
        return Matcher(self._matcher.deep_copy(), self._name, self._tokens, self._ends)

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
        for each, mask in zip(matchers, masks, strict=True):
            # One that has failed allows the EOS token, as if its answer were whole.
            may_end = any(mask[token // 32] >> token % 32 & 1 for token in each._ends)
            each._ends_early = may_end and not each._matcher.is_accepting()
            if each._ends_early or each._matcher.is_error():
                mask[:] = 0
        return masks

    def require_no_error(self) -> None:
        if self._ends_early or self._matcher.is_error():
            cause = _QUOTED_SOURCE.sub("", self._matcher.get_error())
            if not cause or cause.startswith("NoExtension"):
                cause = "no token can follow"
            elif _SPECIAL_TOKEN_FORCED.search(cause):
                cause = "a pattern forces the text of a special token: write that text in it plainly"
            raise ValueError(f"{self._name} cannot be enforced: {cause:.300}")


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
        name = "json_schema" if lark is None else "grammar"
        source = f"start: {json_rule(name, schema)}" if lark is None else lark
        if not isinstance(source, str):
            raise ValueError(f"grammar is {lark!r:.60}, expected a str in Lark's syntax")
        if (size := len(source.encode())) > MOST_GRAMMAR_BYTES:
            raise ValueError(f"{name} has {size} bytes, and the limit is {MOST_GRAMMAR_BYTES}")
        if not (ends := tuple(sorted(token for token in eos_token_ids if token < self._vocabulary))):
            raise ValueError(f"{name} needs an EOS token to end the answer with, and the call has none")
        # Where one text must follow, llguidance asks for the tokenizer's tokens, in which a tag is not text.
        unescaped = source.replace("\\", "")
        if any(tag in unescaped for tag in self._text.added_tokens if tag.strip()):
            source = '%llguidance {"no_forcing": true}\n' + source
        library, tokenizer = _llguidance(), self._tokenizer(ends)
        inner = library.LLMatcher(
            tokenizer,
            library.LLMatcher.grammar_from_lark(source),
            log_level=0,
            limits=library.LLParserLimits(verbose_errors=False),
        )
        matcher = Matcher(inner, name, tokenizer.vocab_size, ends)
        matcher.masks([matcher])  # which shows whether an answer can start
        matcher.require_no_error()
        return matcher
