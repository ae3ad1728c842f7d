"""AdjustLogits and TokenLogProbs in standard ONNX. R counts the rows, V the vocabulary, and M the rules."""

import math

from onnx import TensorProto

from ortops.bodies.attention import Packing
from ortops.bodies.builder import Body
from ortops.bodies.eagle import best_tokens
from ortops.bodies.trees import both, count, or_padding, some, take

_SCATTER_ADD_OPSET = 16


def _is_token(op: Body, ids: str) -> str:
    return op("And", op("GreaterOrEqual", ids, op.integer(0)), op("Less", ids, op.size("logits", 1)))


def _with_spare(op: Body, values: str, axis: int, filler: str) -> str:
    """One more entry at the start of an axis, which is not negative."""
    sizes = op("Shape", values, end=axis), op.ints(1), op("Shape", values, start=axis + 1)
    return op("Concat", op("Expand", filler, op("Concat", *sizes, axis=0)), values, axis=axis)


def _added(op: Body, base: str, applies: str, tokens: str, amounts: str | float) -> str:
    """`base` [R,V] with amounts added at tokens, where `applies` [R,any]. The others go to a spare column."""
    applies = op("And", applies, _is_token(op, tokens))
    columns = op("Add", or_padding(op, applies, tokens), op.integer(1))
    extended = _with_spare(op, base, 1, op("Constant", value_float=0.0))
    sums = op("ScatterElements", extended, columns, op("Where", applies, amounts, 0), axis=1, reduction="add")
    return op.slice(sums, 1, 1, 2**62)


class _Sequences:
    """Each row's `tokens` [R,P], of which the first `lengths` [R,1] count. `indices` is [P]."""

    def __init__(self, op: Body) -> None:
        self._op, one = op, op.integer(1)
        ids, rows, each = op.int64("input_ids"), op.size("logits", 0), op.size("input_ids", 1)
        self._requests = op("Div", op.count_to(rows), op("Max", each, one))
        own = op.unsqueeze(op("Sub", op.count_to(rows), op("Mul", self._requests, each)), 1)
        ids = op("Gather", ids, self._requests)  # [R,N]
        is_given = op("Not", op("Equal", ids, op.integer(-1)))
        on_path = op("And", op("LessOrEqual", op.count_to(each), own), is_given)
        if op.has("ancestors"):
            on_path = op("And", on_path, op.reshape("ancestors", rows, each))

        # The path follows the history. The tokens that are not on it go to a spare last column.
        packing = Packing(op, "history_starts")
        known, spare = self.by_row(packing.spans), op("Add", packing.longest, each)
        history = op("Gather", packing.pad(op.int64("history")), self._requests)
        room = op("Concat", history, _with_spare(op, ids, 1, one), axis=1)
        places = op("Add", known, op("CumSum", op.int64(on_path), one, exclusive=1))
        self.tokens = op("ScatterElements", room, op("Where", on_path, places, spare), ids, axis=1)
        self.lengths = op("Add", known, op.unsqueeze(count(op, on_path, 1), 1))
        self.indices = op.count_to(op("Add", spare, one))
        self.exists = op("Less", self.indices, self.lengths)
        self.prompts = op("Min", self.by_row(op.int64("prompt_lengths")), self.lengths)

    def by_row(self, setting: str) -> str:
        """[R,1] from [B]."""
        return self._op.unsqueeze(self._op("Gather", setting, self._requests), 1)

    def from_end(self, backs: str) -> str:
        """[R,1,K]: the tokens that lie `backs` [K] before the end, or -1 before the start."""
        op = self._op
        places = op("Sub", self.lengths, backs)
        found = take(op, self.tokens, op("Max", places, op.integer(0)))
        return op.unsqueeze(or_padding(op, op("GreaterOrEqual", places, op.integer(0)), found), 1)

    def counts(self, among: str) -> str:
        """[R,V]: how often each token is one of those that `among` [R,P] marks."""
        op = self._op
        return _added(
            op, op("Expand", 0, op("Shape", "logits")), op("And", among, self.exists), self.tokens, 1
        )


def _with_biases(op: Body, sequences: _Sequences, logits: str) -> str:
    # A spare rule and a spare column of padding keep every tensor from being empty.
    zero, one, padding = op.integer(0), op.integer(1), op.integer(-1)
    words = _with_spare(op, _with_spare(op, op.int64("rule_tokens"), 1, padding), 0, padding)
    words = _with_spare(op, words, 1, padding)
    tokens, prefixes = op("Gather", words, padding, axis=1), op.slice(words, 1, 0, -1)
    in_word = op("Equal", op("CumSum", op.int64(op("Equal", prefixes, padding)), one, reverse=1), zero)
    ends = sequences.from_end(op("Range", op.size(prefixes, 1), zero, padding))
    differs = some(op, op("And", in_word, op("Not", op("Equal", prefixes, ends))))  # [R,M]

    rules = op("Range", padding, op.size("rule_tokens", 0), one)
    begin, end = (sequences.by_row(op("Gather", op.int64("rule_spans"), i, axis=1)) for i in (zero, one))
    new_tokens = op("Sub", sequences.lengths, sequences.prompts)
    is_early = op("Less", new_tokens, _with_spare(op, op.int64("rule_until"), 0, zero))
    applies = both(op, op("LessOrEqual", begin, rules), op("Less", rules, end), is_early, op("Not", differs))
    return _added(
        op, logits, applies, tokens, _with_spare(op, "rule_bias", 0, op("Constant", value_float=0.0))
    )


def _repeats(op: Body, sequences: _Sequences) -> str:
    """[R,P]: whether each token would repeat an n-gram."""
    zero, one = op.integer(0), op.integer(1)
    sizes = op.int64("no_repeat_ngram_size")
    largest = op.reduce("ReduceMax", op("Concat", sizes, op.ints(1), axis=0), 0)
    backs = op("Add", op.count_to(op("Min", largest, op("Size", sequences.indices))), one)  # [K]
    places = op("Max", op("Sub", op.unsqueeze(sequences.indices, 1), backs), zero)
    before = op("Gather", sequences.tokens, places, axis=1)  # [R,P,K]
    sizes = sequences.by_row(sizes)
    matters = op.unsqueeze(op("Less", backs, sizes), 1)
    differs = some(op, op("And", matters, op("Not", op("Equal", before, sequences.from_end(backs)))))
    fits = op("GreaterOrEqual", sequences.indices, op("Sub", sizes, one))
    return both(op, op("Greater", sizes, zero), fits, op("Not", differs))


def _with_timestamp_rules(op: Body, sequences: _Sequences, logits: str) -> str:
    zero, one, ids = op.integer(0), op.integer(1), op.count_to(op.size("logits", 1))
    end_of_text, first, initial = (
        sequences.by_row(op("Gather", op.int64("timestamp_ids"), op.integer(column), axis=1))
        for column in range(3)
    )
    # The latest timestamp among the new tokens, and whether it has just closed a segment.
    is_new = op("And", sequences.exists, op("GreaterOrEqual", sequences.indices, sequences.prompts))
    is_stamp = op("And", is_new, op("GreaterOrEqual", sequences.tokens, first))
    place = op.int64(op.reduce_last("ReduceMax", op("Where", is_stamp, op.fp32(sequences.indices), -1)))
    has_stamp = op("GreaterOrEqual", place, zero)
    latest = or_padding(op, has_stamp, take(op, sequences.tokens, op("Max", place, zero)))
    is_last = op("And", has_stamp, op("Equal", op("Add", place, one), sequences.lengths))
    before = take(op, sequences.tokens, op("Max", op("Sub", place, one), zero))
    closes = both(op, is_last, op("Greater", place, sequences.prompts), op("Less", before, first))

    starts, is_word = op("Equal", sequences.lengths, sequences.prompts), op("Less", ids, first)
    banned_words = (
        starts,
        op("Equal", op("Add", ids, one), first),
        op("And", closes, op("Less", ids, end_of_text)),
    )
    banned_times = (
        op("And", starts, op("Greater", ids, initial)),
        op("And", is_last, op("Not", closes)),
        op("LessOrEqual", ids, op("Sub", latest, op.int64(closes))),
    )
    words, times = logits, logits
    for word_ban, time_ban in zip((op("Not", is_word), *banned_words), (is_word, *banned_times), strict=True):
        words, times = op("Where", word_ban, -math.inf, words), op("Where", time_ban, -math.inf, times)

    best_word, best_time = (
        op.reduce_last("ReduceMax", op("Where", op("IsNaN", part), math.inf, part)) for part in (words, times)
    )
    log_sum = op("Log", op.reduce_last("ReduceSum", op("Exp", op("Sub", times, best_time))))
    wins = op(
        "And",
        op("Less", op("Abs", best_time), math.inf),
        op("Greater", op("Add", best_time, log_sum), best_word),
    )
    ruled = op("Where", op("And", is_word, op("Not", wins)), words, times)
    return op("Where", op("Greater", first, zero), ruled, logits)


def _allowed(op: Body) -> str:
    """[R,V]. A spare mask allows every token. Bits come from a division, as opset 16 has no BitwiseAnd."""
    masks = _with_spare(op, op.int64("token_masks"), 0, op.integer(-1))
    words = op("Gather", masks, op("Add", op.int64("mask_rows"), op.integer(1)))
    unsigned = op.unsqueeze(op("Add", words, op.integer(2**32)), 2)
    bits = op("Mod", op("Div", unsigned, op.ints(*(1 << bit for bit in range(32)))), op.integer(2))
    tokens = op.count_to(op.size("logits", 1))
    return op("Equal", op("Gather", op("Flatten", bits, axis=1), tokens, axis=1), op.integer(1))


def adjust_logits(op: Body) -> list[str]:
    if op.opset < _SCATTER_ADD_OPSET:
        raise op.refusal(f"the model has opset {op.opset}, and its body needs {_SCATTER_ADD_OPSET} or later")
    logits, sequences = op.fp32("logits"), _Sequences(op)
    if op.has("rule_tokens"):
        logits = _with_biases(op, sequences, logits)
    if op.has("repetition_penalty"):
        penalty = sequences.by_row("repetition_penalty")
        scaled = op("Where", op("Less", logits, 0), op("Mul", logits, penalty), op("Div", logits, penalty))
        logits = op("Where", op("Greater", sequences.counts(sequences.exists), 0), scaled, logits)
    if op.has("frequency_penalty") or op.has("presence_penalty"):
        counts = sequences.counts(op("GreaterOrEqual", sequences.indices, sequences.prompts))
        for name, times in (("frequency_penalty", counts), ("presence_penalty", op("Min", counts, 1))):
            if op.has(name):
                logits = op("Sub", logits, op("Mul", sequences.by_row(name), times))
    if op.has("no_repeat_ngram_size"):
        logits = op("Where", op("Greater", sequences.counts(_repeats(op, sequences)), 0), -math.inf, logits)
    if op.has("token_masks"):
        logits = op("Where", _allowed(op), logits, -math.inf)
    if op.has("timestamp_ids"):
        logits = _with_timestamp_rules(op, sequences, logits)
    return [logits]


def token_log_probs(op: Body) -> list[str]:
    logits, top = op.fp32("logits"), op.option("top")
    shifted = op("Sub", logits, op.reduce_last("ReduceMax", logits))
    log_sum = op("Log", op.reduce_last("ReduceSum", op("Exp", shifted)))
    tokens = op.unsqueeze(op.int64("tokens"), 1)
    is_token = _is_token(op, tokens)
    # The token, and then the best ones, so that no index is empty.
    columns = op("Where", is_token, tokens, op.integer(0))
    if top:
        columns = op("Concat", columns, op.slice(best_tokens(op, op.integer(top)), 0, 0, -1), axis=1)
    found = op("Sub", take(op, shifted, columns), log_sum)
    return [
        op("Squeeze", op("Where", is_token, op.slice(found, 1, 0, 1), math.nan), op.ints(1)),
        op("Cast", op.slice(columns, 1, 1, 2**62), to=TensorProto.INT32),
        op.slice(found, 1, 1, 2**62),
    ]


BODIES = {"AdjustLogits": adjust_logits, "TokenLogProbs": token_log_probs}
