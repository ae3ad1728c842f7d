"""Compares the logits that a decoder's files give, through their caches, with eager torch's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ortops import environment
from ortops.bodies import attach_bodies
from ortops.export import parity
from ortops.export.generation.draft_check import DraftCase
from ortops.export.generation.layers import cross_name
from ortops.export.tracing import Example
from ortops.generation.decoder import Model, Workspace
from ortops.generation.device import Device
from ortops.generation.folder import NEW_PREFIX
from ortops.report import Report

_LENGTHS = (25, 10)
_CHUNK = 12  # tokens of each prompt at a time, so that the last step has one
_SAMPLE_CHUNK = 256
_COMPARED = 64  # of a prompt's tokens, whose logits are kept


def _all_ranks_in_one(files: Sequence[Path]) -> onnx.ModelProto:
    """One graph, in which Sum nodes stand for the all-reduces. Each rank keeps its own weights and caches."""
    first, *others = models = [ir.from_proto(onnx.load(file, load_external_data=False)) for file in files]
    sums = zip(
        *([node for node in model.graph if node.op_type == "AllReduce"] for model in models), strict=True
    )
    shared = {value.name: value for value in first.graph.inputs}
    for rank, graph in enumerate((model.graph for model in others), 1):
        nodes, weights = list(graph), list(graph.initializers.values())
        inputs, outputs = list(graph.inputs), list(graph.outputs)
        caches = {value.name.removeprefix(NEW_PREFIX) for value in outputs if value.name}
        for held in (graph.initializers, graph.inputs, graph.outputs):
            held.clear()
        graph.remove(nodes)
        for value in [*weights, *(value for node in nodes for value in node.outputs)]:
            value.name = f"{value.name}.rank{rank}"
        for value in inputs:
            if value.name in caches:
                value.name = f"{value.name}.rank{rank}"
                first.graph.inputs.append(value)
            else:
                value.replace_all_uses_with(shared[value.name])
        for node in nodes:
            node.name = f"{node.name}.rank{rank}"
        for value in weights:
            first.graph.register_initializer(value)
        first.graph.extend(nodes)
        first.graph.outputs.extend(outputs)

    for nodes_of_sum in sums:
        parts = [ir.node("Cast", [node.inputs[0]], {"to": onnx.TensorProto.FLOAT}) for node in nodes_of_sum]
        total = ir.node("Sum", [part.outputs[0] for part in parts])
        rounded = ir.node("Cast", total.outputs, {"to": int(first.graph.outputs[0].dtype or 0)})
        first.graph.extend([*parts, total, rounded])
        for node in nodes_of_sum:
            node.outputs[0].replace_all_uses_with(rounded.outputs[0])
        first.graph.remove(nodes_of_sum, safe=True)
    first.graph.sort()
    return attach_bodies(ir.to_proto(first))


def _loss(logits: Sequence[torch.Tensor], prompts: Sequence[list[int]]) -> float:
    """Summed over each token but a prompt's first."""
    pairs = zip(logits, prompts, strict=True)
    return sum(
        float(
            F.cross_entropy(
                rows[:-1].float().cpu(), torch.tensor(ids[1:], dtype=torch.int64), reduction="sum"
            )
        )
        for rows, ids in pairs
    )


class Case:
    """Keeps eager torch's results, and not the model, which can then go before the files are opened."""

    def __init__(
        self, model: Any, encoder: Any, source: dict[str, torch.Tensor], prompts: list[list[int]], chunk: int
    ) -> None:
        self.prompts, self._chunk = prompts, chunk
        self._state: dict[str, torch.Tensor] = {}
        self._source = 0
        if encoder is not None:  # whose file has a check of its own
            crosses = parity.run_eager(encoder, Example((), source))
            self._source = crosses[0].shape[1]
            self._state = {cross_name(index): kv.float().cpu() for index, kv in enumerate(crosses)}
            mask = source.get("attention_mask", torch.ones(crosses[0].shape[:2]))
            self._state["source_lengths"] = mask.sum(1).cpu()

        # Padding on the right changes nothing before it.
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True).to(model.device)
        inputs = {**source, "input_ids" if encoder is None else "decoder_input_ids": ids}
        padded = parity.run_eager(model, Example((), inputs)).logits
        logits = [rows[: len(prompt)] for rows, prompt in zip(padded, prompts, strict=True)]
        self.expected = torch.cat([rows[:_COMPARED] for rows in logits]).cpu()
        self.loss = _loss(logits, prompts)

    def logits(self, model: Model) -> list[torch.Tensor]:
        sizes = {"batch": len(self.prompts), "slots": max(map(len, self.prompts)), "source": self._source}
        space = Workspace(model, sizes)
        for name, values in self._state.items():
            space.write(name, values.numpy())
        found = space.of_every_token("logits", self.prompts, self._chunk * len(self.prompts))
        return [torch.from_numpy(rows) for rows in found]


def random_case(model: Any, max_length: int | None, encoder: Any, source: dict[str, torch.Tensor]) -> Case:
    random = torch.Generator().manual_seed(0)
    lengths = [min(length, max_length or length) for length in _LENGTHS]
    ids = torch.randint(model.config.vocab_size, (len(lengths), max(lengths)), generator=random)
    return Case(
        model,
        encoder,
        source,
        [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)],
        _CHUNK,
    )


def sample_case(model: Any, encoder: Any, inputs: dict[str, torch.Tensor]) -> Case:
    source = dict(inputs)
    prompts = source.pop("input_ids" if encoder is None else "decoder_input_ids").tolist()
    return Case(model, encoder, source, prompts, _SAMPLE_CHUNK)


def _open(files: Sequence[Path], report: Report) -> Model:
    """Several ranks' files run on the CPU, as together they may not fit a GPU."""
    on_cpu = len(files) > 1 or environment.cuda_problems()
    report.checked_on = environment.CPU if on_cpu else environment.CUDA
    joined = files[0].with_name("all-ranks.onnx")
    try:
        if len(files) > 1:
            onnx.save(_all_ranks_in_one(files), joined)
        return Model(Device([report.checked_on]), joined if len(files) > 1 else files[0], False, True)
    finally:
        joined.unlink(missing_ok=True)


def run_check(
    files: Sequence[Path], cases: Sequence[Case], draft: DraftCase | None, tolerance: float, report: Report
) -> list[float]:
    """Gives the perplexity of eager torch, and that of the files."""
    model, compared, loss = _open(files, report), [], 0.0
    for case in cases:
        logits = case.logits(model)
        compared += [rows[:_COMPARED].clone() for rows in logits]
        loss += _loss(logits, case.prompts)
    errors = {"logits": parity.relative_error(torch.cat(compared), torch.cat([c.expected for c in cases]))}
    for name, error in (errors | (draft.errors(model) if draft else {})).items():
        if error > tolerance:
            raise parity.ParityError(
                f"the export's {name} differ from eager torch's by {error:.2g} (relative), and the tolerance "
                f"is {tolerance:g}; nothing was written"
            )
        report.errors[name] = error
    report.checked_examples = len(compared)
    losses = torch.tensor([sum(case.loss for case in cases), loss], dtype=torch.float64)
    return (losses / predicted_tokens(cases)).exp().tolist()


def predicted_tokens(cases: Sequence[Case]) -> int:
    return sum(len(prompt) - 1 for case in cases for prompt in case.prompts)
