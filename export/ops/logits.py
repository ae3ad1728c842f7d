"""AdjustLogits and TokenLogProbs: what comes before and after a draw."""

import collections
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ortops.export.ops import widen
from ortops.export.ops.torch_op import Output, TorchOp


def _adjusted(logits: Tensor, **_: Any) -> list[Output]:
    return [(torch.float32, logits.shape)]


def _log_probs(logits: Tensor, top: int, **_: Any) -> list[Output]:
    rows = logits.shape[0]
    return [(torch.float32, (rows,)), (torch.int32, (rows, top)), (torch.float32, (rows, top))]


ADJUST_LOGITS = TorchOp("adjust_logits", "AdjustLogits", _adjusted)
TOKEN_LOG_PROBS = TorchOp("token_log_probs", "TokenLogProbs", _log_probs)


def adjust_logits(
    logits: Tensor,
    input_ids: Tensor,
    history: Tensor,
    history_starts: Tensor,
    prompt_lengths: Tensor,
    *,
    ancestors: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    presence_penalty: Tensor | None = None,
    frequency_penalty: Tensor | None = None,
    no_repeat_ngram_size: Tensor | None = None,
    rule_tokens: Tensor | None = None,
    rule_bias: Tensor | None = None,
    rule_until: Tensor | None = None,
    rule_spans: Tensor | None = None,
    timestamp_ids: Tensor | None = None,
    token_masks: Tensor | None = None,
    mask_rows: Tensor | None = None,
) -> Tensor:
    """The logits [B*N,V] in fp32, after each request's biases, penalties, bans, masks and timestamp rules.

    A row's sequence is its request's history, and then the tokens of `input_ids` [B,N] that lead to it.
    """
    sequences = (input_ids, history, history_starts, prompt_lengths, ancestors)
    settings = (repetition_penalty, presence_penalty, frequency_penalty, no_repeat_ngram_size)
    rules = (rule_tokens, rule_bias, rule_until, rule_spans)
    masks = (token_masks, mask_rows)
    adjusted: Tensor = ADJUST_LOGITS.overload(logits, *sequences, *settings, *rules, timestamp_ids, *masks)
    return adjusted


def token_log_probs(logits: Tensor, tokens: Tensor, top: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-probability of its token, and the ids and log-probabilities of its `top` best."""
    logprobs, top_ids, top_logprobs = TOKEN_LOG_PROBS.overload(logits, tokens, top)
    return logprobs, top_ids, top_logprobs


def _ends_with(sequence: list[int], end: list[int]) -> bool:
    return not end or sequence[-len(end) :] == end


def _penalise(row: Tensor, sequence: list[int], prompt: int, settings: list[Any]) -> None:
    repetition, presence, frequency, ngram_size = settings
    vocabulary = range(len(row))
    seen = [token for token in set(sequence) if token in vocabulary]
    row[seen] = torch.where(row[seen] < 0, row[seen] * repetition, row[seen] / repetition)
    counts = collections.Counter(token for token in sequence[prompt:] if token in vocabulary)
    row[list(counts)] -= frequency * row.new_tensor(list(counts.values())) + presence
    if ngram_size:
        ngrams = (sequence[first : first + ngram_size] for first in range(len(sequence) - ngram_size + 1))
        row[
            [last for *start, last in ngrams if last in vocabulary and _ends_with(sequence, start)]
        ] = -math.inf


def _apply_timestamp_rules(row: Tensor, new: list[int], end_of_text: int, first: int, initial: int) -> None:
    ids, times = torch.arange(len(row), device=row.device), [token for token in new if token >= first]
    is_time, banned = ids >= first, ids == first - 1
    if not new:
        banned |= ~is_time | (ids > initial)
    elif all(token >= first for token in new[-2:]):
        banned |= is_time
    elif new[-1] >= first:
        banned |= (ids < min(end_of_text, first)) | (is_time & (ids < new[-1]))
    elif times:
        banned |= is_time & (ids <= times[-1])
    row[banned] = -math.inf
    if row[first:].logsumexp(0).nan_to_num(-math.inf, -math.inf, -math.inf) > row[:first].max():
        row[:first] = -math.inf


def adjust_logits_reference(
    logits: Tensor,
    input_ids: Tensor,
    history: Tensor,
    history_starts: Tensor,
    prompt_lengths: Tensor,
    *,
    ancestors: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    presence_penalty: Tensor | None = None,
    frequency_penalty: Tensor | None = None,
    no_repeat_ngram_size: Tensor | None = None,
    rule_tokens: Tensor | None = None,
    rule_bias: Tensor | None = None,
    rule_until: Tensor | None = None,
    rule_spans: Tensor | None = None,
    timestamp_ids: Tensor | None = None,
    token_masks: Tensor | None = None,
    mask_rows: Tensor | None = None,
) -> Tensor:
    adjusted, (batch, nodes) = widen(logits).clone(), input_ids.shape
    columns = (rule_tokens, rule_bias, rule_until)
    rules = list(zip(*(column.tolist() for column in columns if column is not None), strict=True))
    given = (repetition_penalty, 1), (presence_penalty, 0), (frequency_penalty, 0), (no_repeat_ngram_size, 0)
    for request, node in itertools.product(range(batch), range(nodes)):
        row, path = adjusted[request * nodes + node], input_ids[request, : node + 1]
        if ancestors is not None:
            path = path[ancestors[request, node, : node + 1]]
        known = history[int(history_starts[request]) : int(history_starts[request + 1])]
        sequence, prompt = known.tolist() + path[path != -1].tolist(), int(prompt_lengths[request])

        first, last = (0, 0) if rule_spans is None else rule_spans[request].tolist()
        for (*start, token), bias, until in rules[first:last]:
            while -1 in start:
                start.pop(0)
            if token in range(len(row)) and _ends_with(sequence, start) and len(sequence[prompt:]) < until:
                row[token] += bias
        settings = [neutral if values is None else values[request].item() for values, neutral in given]
        _penalise(row, sequence, prompt, settings)
        index = -1 if mask_rows is None else int(mask_rows[request * nodes + node])
        if token_masks is not None and index >= 0:
            tokens = torch.arange(len(row), device=row.device)
            row[token_masks[index, tokens // 32].long() >> tokens % 32 & 1 == 0] = -math.inf
        if timestamp_ids is not None and timestamp_ids[request, 1] > 0:
            _apply_timestamp_rules(row, sequence[prompt:], *timestamp_ids[request].tolist())
    return adjusted


def token_log_probs_reference(logits: Tensor, tokens: Tensor, top: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    logits = widen(logits)
    logprobs, is_token = logits.log_softmax(1), (tokens >= 0) & (tokens < logits.shape[1])
    chosen = logprobs.gather(1, tokens.where(is_token, 0).long()[:, None])[:, 0].where(is_token, math.nan)
    best = (-logits).argsort(dim=1, stable=True)[:, :top]  # NaN comes last
    return chosen, best.int(), logprobs.gather(1, best)
