"""Runs a decoder's files through their caches, and eager torch, for the checker."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ortops.engine.device import Device
from ortops.engine.model import Model
from ortops.engine.scoring import Scorer
from ortops.export.built.description import Decoder
from ortops.export.built.families.rotary import restore_frequencies
from ortops.export.built.layers import cross_name
from ortops.export.quantization.samples import Inputs
from ortops.export.traced.tracing import Example
from ortops.export.verify import parity, thresholds
from ortops.export.verify.draft import DraftCase
from ortops.export.verify.eager import in_fp32
from ortops.export.verify.examples import Tokens, example_inputs
from ortops.export.verify.ranks import all_ranks_in_one
from ortops.export.verify.routing import Routing
from ortops.progress import track
from ortops.report import Report
from ortops.runtime import environment, fitness
from ortops.verify import lengths
from ortops.verify.parity import Checker, Kind

_PROMPTS, _SOURCES = (25, 10, 1), (9, 1, 30)  # the lengths in one batch
_SHORT_CHUNK, _CHUNK = 12, 256  # tokens of each prompt at a time
_KEPT_LOGITS = 2**23  # of one prompt
_MOST_SAMPLES = 8


def eager_copy(model: Any) -> Any:
    """The check's reference."""
    eager = in_fp32(model)
    eager.config._attn_implementation = "eager"  # the others leave out Gemma 2's softcap
    vars(eager).pop("forward", None)  # a wrapper such as accelerate's, which calls the original in 16 bits
    restore_frequencies(eager)  # a cast to 16 bits and back has rounded them
    return eager


def _kept_rows(length: int, vocabulary: int) -> list[int]:
    """The positions whose logits are compared: all, or an even spread with both ends."""
    return sorted({*np.linspace(0, length - 1, min(max(_KEPT_LOGITS // vocabulary, 2), length), dtype=int)})


def _loss(logits: torch.Tensor, prompt: list[int]) -> float:
    """Summed over each token but the first."""
    targets = torch.tensor(prompt[1:], dtype=torch.int64)
    return float(F.cross_entropy(logits[:-1].float().cpu(), targets, reduction="sum"))


class Case:
    """A batch. It keeps eager torch's results and not the model, which can then go before the files open.

    Eager torch reads each prompt, and its source, alone and whole. The files read them all in chunks.
    """

    def __init__(
        self, model: Any, prompts: list[list[int]], sources: Sequence[Inputs] = (), has_loss: bool = False
    ) -> None:
        self.prompts, self.has_loss, self._sources = prompts, has_loss, sources
        self.kind: Kind = "usual" if has_loss or max(map(len, prompts)) <= max(_PROMPTS) else "long"
        self._crosses: dict[str, Any] = {}
        self._source_lengths: list[int] = []
        self._kept = [_kept_rows(len(prompt), model.config.vocab_size) for prompt in prompts]
        self._computed = [list(range(len(prompt))) for prompt in prompts] if has_loss else self._kept
        self.description = f"prompts of {[len(prompt) for prompt in prompts]} tokens"
        runs = zip(prompts, sources or [{}] * len(prompts), self._computed, strict=True)
        self.routing = Routing()
        with self.routing.recording(model):
            self.expected, self.loss = self._summed_up([self._eager_logits(model, *run) for run in runs])

    @staticmethod
    def _eager_logits(model: Any, prompt: list[int], source: Inputs, rows: list[int]) -> torch.Tensor:
        inputs = {**source, "decoder_input_ids" if source else "input_ids": torch.tensor([prompt])}
        inputs = {
            name: x.to(model.device, model.dtype if x.is_floating_point() else None)
            for name, x in inputs.items()
        }
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, rows]):
            outputs = parity.run_eager(model, Example((), inputs | {"return_dict": True}))
        logits: torch.Tensor = outputs.logits[0].cpu()  # by name, as a router's loss may come first
        if logits.isnan().any():
            raise ValueError(
                f"{type(model).__name__} gives NaN in eager torch, even in fp32, so its export cannot be "
                "checked: a weight may be NaN, or may have overflowed in fp16, where bf16 or fp32 would help"
            )
        return logits

    def _summed_up(self, logits: Sequence[torch.Tensor]) -> tuple[Any, float]:
        """The rows that are compared, and the loss."""
        if not self.has_loss:
            return parity.as_array(torch.cat(list(logits))), 0.0
        kept = torch.cat([rows[kept] for rows, kept in zip(logits, self._kept, strict=True)])
        return parity.as_array(kept), sum(map(_loss, logits, self.prompts))

    def encode(self, run_encoder: parity.Runner, dtype: torch.dtype, checker: Checker) -> None:
        """The decoder then reads what the encoder's file gave."""
        inputs: Inputs = {
            name: pad_sequence([source[name][0] for source in self._sources], batch_first=True)
            for name in ("input_ids", "attention_mask", "input_features")
            if name in self._sources[0]
        }
        inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        with checker.running(self.description):
            crosses = run_encoder(Example((), inputs))
        self._crosses = {cross_name(index): parity.as_array(kv) for index, kv in enumerate(crosses)}
        counts = inputs.get("attention_mask", torch.ones(crosses[0].shape[:2])).sum(1).int().tolist()
        self._source_lengths = counts
        self.description += f", and sources of {counts}"

    def run(self, model: Model, follows_routing: bool = True) -> tuple[Any, float]:
        """What the files make of `expected` and `loss`. The last step has one token."""
        longest = max(map(len, self.prompts))
        scorer = Scorer(model, self.prompts, self._source_lengths)
        for name, values in self._crosses.items():
            cache, table = scorer.caches[name], scorer.source_table
            slots = (table[..., None] * cache.shape[1] + np.arange(cache.shape[1])).reshape(len(table), -1)
            paged = np.zeros((slots.size, values.shape[2]), values.dtype)
            paged[slots[:, : values.shape[1]]] = values
            model.device.write(cache.part(0, paged.shape), paged)
        chunk = _SHORT_CHUNK if longest <= max(_PROMPTS) else _CHUNK
        found: list[list[torch.Tensor]] = [[] for _ in self.prompts]
        for first, end in itertools.pairwise([*range(0, longest - 1, chunk), longest - 1, longest]):
            wanted = [[at for at in rows if first <= at < end] for rows in self._computed]
            counts = list(map(len, wanted))
            results = self.routing.step(model, scorer, (first, end), wanted, ["logits"], follows_routing)
            logits = torch.from_numpy(results[0])
            for parts, own in zip(found, logits[: sum(counts)].split(counts), strict=True):
                parts.append(own)
        return self._summed_up([torch.cat(parts) for parts in found])


def _long_case(model: Any, decoder: Decoder, report: Report, make: Callable[[int], Case]) -> list[Case]:
    """One, if it can be had. The windows are the model's own, as the description may have lost one."""
    attention, count = decoder.layers[0].attention, model.num_parameters()
    width = len(decoder.layers) * attention.heads * attention.head_size
    longest = lengths.long_length(
        thresholds.in_settings(model),
        decoder.max_length,
        lambda length: (length * (count + 2 * width * length), attention.heads * length**2),
        lengths.work_limit(report, model.device.type == "cuda"),
        report,
    )
    cases: list[Case] = []
    for length in (length for length in lengths.shorter(longest) if length > max(_PROMPTS)):
        with contextlib.suppress(torch.OutOfMemoryError):
            cases.append(make(length))
            break
    reached = max([*_PROMPTS, *(len(case.prompts[0]) for case in cases)])
    if reached < longest:
        report.unchecked.append(f"prompts of over {reached} tokens, for which eager torch has no memory left")
    return cases


def made_up_cases(model: Any, decoder: Decoder, tokens: Tokens, report: Report) -> list[Case]:
    """A batch of short prompts, and a long prompt."""

    def source(row: int, length: int) -> Inputs:
        if model.main_input_name != "input_ids":  # the seed is the length
            return example_inputs(model, 1, 3 + row, model.dtype, encoder_only=True)[0]
        ids = torch.tensor([tokens.sequence(row, length)])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def case(prompts: Sequence[int], sources: Sequence[int]) -> Case:
        sizes = [min(length, decoder.max_length or length) for length in prompts]
        if not model.config.is_encoder_decoder:
            return Case(model, list(itertools.starmap(tokens.sequence, enumerate(sizes))))
        targets = list(itertools.starmap(tokens.target, enumerate(sizes)))
        return Case(model, targets, list(itertools.starmap(source, enumerate(sources))))

    return [case(_PROMPTS, _SOURCES), *_long_case(model, decoder, report, lambda size: case([size], [size]))]


def sample_cases(model: Any, decoder: Decoder, held_out: Sequence[Inputs], report: Report) -> list[Case]:
    """A quantised model is checked on inputs like those of its calibration, joined to get past a window."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    sources = [{n: x for n, x in inputs.items() if n != name} for inputs in held_out[:_MOST_SAMPLES]]
    prompts = [inputs[name][0, : decoder.max_length].tolist() for inputs in held_out[:_MOST_SAMPLES]]
    cases = [
        Case(model, [prompt], [source] if source else (), has_loss=True)
        for prompt, source in zip(prompts, sources, strict=True)
    ]
    if max(thresholds.in_settings(model), default=0) >= max(map(len, prompts)):
        joined, source = list(itertools.chain(*prompts)), sources[:1] if sources[0] else ()
        cases += _long_case(
            model, decoder, report, lambda n: Case(model, [np.resize(joined, n).tolist()], source)
        )
    return cases


def provider_for(files: Sequence[Path], needs: fitness.Needs) -> str:
    """Several ranks' files run on the CPU, as together they may not fit a GPU."""
    return environment.CPU if len(files) > 1 else fitness.provider_for_check(needs, is_later=True)


def _open(files: Sequence[Path], needs: fitness.Needs, routing: Routing, report: Report) -> Model:
    if report.checked_on == environment.CUDA:  # eager torch has left the GPU, but other programs may hold it
        report.checked_on = fitness.provider_for_check(needs)
    device, changed = Device([str(report.checked_on)]), files[0].with_name("checked.onnx")
    if len(files) == 1 and not routing:
        return Model(device, files[0], False, True)
    try:
        proto = all_ranks_in_one(files) if len(files) > 1 else onnx.load(files[0], load_external_data=False)
        onnx.save(routing.tapped(proto) if routing else proto, changed)
        return Model(device, changed, False, True)
    finally:
        changed.unlink(missing_ok=True)


def run_check(
    files: Sequence[Path],
    needs: fitness.Needs,
    cases: Sequence[Case],
    draft: DraftCase | None,
    checker: Checker,
) -> float:
    """Gives the files' loss."""
    model, loss = _open(files, needs, cases[0].routing, checker.report), 0.0
    for case in track(cases, "batch"):
        with checker.running(case.description):
            logits, own_loss = case.run(model)
            if case.has_loss and case.routing:  # the loss is that of the files as they will run
                _, own_loss = case.run(model, follows_routing=False)
        checker.compare(
            case.description,
            {"logits": logits},
            {"logits": case.expected},
            kind=case.kind,
            examples=len(case.prompts),
            length=max(map(len, case.prompts)),
        )
        case.routing.compare(checker, case.description, case.kind)
        loss += own_loss
    if draft:
        with checker.running(draft.description):
            actual = draft.run(model)
        checker.compare(draft.description, actual, draft.expected, examples=0)
    return loss
