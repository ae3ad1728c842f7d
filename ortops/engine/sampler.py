"""The stage after the logits: penalties and biases, the draw, and log-probabilities, all on the device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ortops.engine.device import Device
from ortops.engine.request import Entry, LogProbs
from ortops.engine.runs import Layout, PackedTensors, Queued
from ortops.engine.sampling import Draw, Penalties, Sampling, TimestampIds, WordBiases
from ortops.engine.single_ops import SingleOps
from ortops.runtime.arrays import Buffer, onnx_type

_INT, _FLOAT = TensorProto.INT32, TensorProto.FLOAT
_GREEDY = Sampling()

Rows = Sequence[Entry | None]  # one for each sequence of a step's shape


def draw_layouts(rows: int) -> dict[str, Layout]:
    return {name: ([rows], _INT if name == "top_k" else _FLOAT) for name in Draw._fields}


def fill_draws(controls: Mapping[str, Any], draws: Sequence[Draw]) -> None:
    """Each sequence's, for all of its rows."""
    for name, column in zip(Draw._fields, zip(*draws, strict=True), strict=True):
        controls[name].reshape(len(draws), -1).T[:] = column


def new_tokens_before(entry: Entry) -> int:
    return entry.start + entry.size - entry.request.prompt_length


def needs_adjusting(entry: Entry) -> bool:
    return entry.samples and new_tokens_before(entry) < entry.request.sampling.adjusted_tokens


def _word_inputs(biases: Sequence[WordBiases | None]) -> dict[str, Any]:
    spans: dict[WordBiases | None, tuple[int, int]] = {None: (0, 0)}
    distinct, end = [each for each in dict.fromkeys(biases) if each], 0
    if not distinct:
        return {}
    for each in distinct:
        spans[each] = end, (end := end + len(each.bias))
    tokens = np.full((end, max(each.tokens.shape[1] for each in distinct)), -1, np.int32)
    for each in distinct:
        tokens[slice(*spans[each]), -each.tokens.shape[1] :] = each.tokens
    return {
        "rule_tokens": tokens,
        "rule_bias": np.concatenate([each.bias for each in distinct]),
        "rule_until": np.concatenate([each.until for each in distinct]),
        "rule_spans": np.array([spans[each] for each in biases], np.int32),
    }


def _mask_inputs(samplings: Sequence[Sampling], vocabulary: int) -> dict[str, Any]:
    grammars = {row: sampling.grammar for row, sampling in enumerate(samplings) if sampling.grammar}
    if not (listed := list(grammars.values())):
        return {}
    mask_rows = np.full(len(samplings), -1, np.int32)
    mask_rows[list(grammars)] = range(len(listed))
    return {"token_masks": listed[0].masks(listed)[:, : -(-vocabulary // 32)], "mask_rows": mask_rows}


def _adjustment_inputs(rows: Rows, vocabulary: int) -> dict[str, Any]:
    """A history ends before the step's last token, which may be known to the device alone."""
    entries = [entry if entry and needs_adjusting(entry) else None for entry in rows]
    samplings = [entry.request.sampling if entry else _GREEDY for entry in entries]
    histories = [
        entry.request.tokens[: entry.start + entry.size - 1] if entry and sampling.needs_history else b""
        for entry, sampling in zip(entries, samplings, strict=True)
    ]
    inputs = {
        "history": np.frombuffer(b"".join(histories), np.int32),
        "history_starts": np.cumsum([0, *map(len, histories)], dtype=np.int32),
        "prompt_lengths": np.array(
            [entry.request.prompt_length if entry else 0 for entry in entries], np.int32
        ),
    }
    columns = zip(*(sampling.penalties for sampling in samplings), strict=True)
    for name, column in zip(Penalties._fields, columns, strict=True):
        inputs[name] = np.array(column, np.float32 if name.endswith("penalty") else np.int32)
    if any(sampling.timestamps for sampling in samplings):
        ids = [sampling.timestamps or TimestampIds() for sampling in samplings]
        inputs["timestamp_ids"] = np.array(ids, np.int32)
    biases = [sampling.biases for sampling in samplings]
    return inputs | _word_inputs(biases) | _mask_inputs(samplings, vocabulary)


class Scores(NamedTuple):
    """TokenLogProbs' results, on the host."""

    logprobs: Any
    top_ids: Any
    top_logprobs: Any

    def of_row(self, row: int, top: int) -> LogProbs:
        pairs = zip(self.top_ids[row, :top].tolist(), self.top_logprobs[row, :top].tolist(), strict=True)
        return float(self.logprobs[row]), dict(pairs)


class Sampler:
    """A plain draw is part of a step's CUDA graph. The rest has no fixed shapes, and is launched after it."""

    def __init__(self, device: Device, ops: SingleOps) -> None:
        self._device, self._ops = device, ops

    def draw(self, logits: Buffer, controls: Mapping[str, Buffer], tokens: Buffer) -> Queued:
        settings = {name: controls[name] for name in ("uniform", *Draw._fields)}
        return self._ops("SampleTokens", {"logits": logits, **settings}, {"tokens": tokens})

    def draw_adjusted(
        self,
        rows: Rows,
        logits: Buffer,
        nodes: Mapping[str, Buffer],
        controls: Mapping[str, Buffer],
        tokens: Buffer,
    ) -> Buffer:
        """Replaces the plain draw's tokens, and gives the adjusted logits.

        `nodes` has each row's `input_ids`, and a tree's `ancestors`.
        """
        inputs = _adjustment_inputs(rows, logits.shape[1])
        layouts = {name: (values.shape, onnx_type(values.dtype) or 0) for name, values in inputs.items()}
        packed = PackedTensors(self._device, layouts, scratch="adjustments")
        for name, values in inputs.items():
            packed.arrays[name][...] = values
        self._device.start_copies(packed.upload)
        adjusted = self._device.scratch("adjusted logits", logits.shape, _FLOAT)
        self._ops(
            "AdjustLogits", {"logits": logits, **nodes, **packed.buffers}, {"adjusted": adjusted}
        ).queue()
        self.draw(adjusted, controls, tokens).queue()
        return adjusted

    def score(self, entries: Sequence[Entry], logits: Buffer, tokens: Buffer) -> list[Buffer]:
        """The parts of `Scores`, if a request asks for them. `logits` are not adjusted."""
        tops = [top for entry in entries if (top := entry.request.sampling.logprobs) is not None]
        if not tops:
            return []
        return self._scores("reported", logits, tokens, max(*tops, 1))

    def score_drawn(self, entries: Sequence[Entry], logits: Buffer, tokens: Buffer) -> list[Buffer]:
        """The tokens' log-probabilities, if a request sums them. `logits` are those that the draw read."""
        is_wanted = any(entry.request.sampling.sums_logprobs for entry in entries)
        return self._scores("summed", logits, tokens, 1)[:1] if is_wanted else []

    def _scores(self, purpose: str, logits: Buffer, tokens: Buffer, top: int) -> list[Buffer]:
        rows = logits.shape[0]
        layouts = (([rows], _FLOAT), ([rows, top], _INT), ([rows, top], _FLOAT))
        into = {
            name: self._device.scratch((purpose, name), *layout)
            for name, layout in zip(Scores._fields, layouts, strict=True)
        }
        self._ops("TokenLogProbs", {"logits": logits, "tokens": tokens}, into, top=top).queue()
        return list(into.values())
