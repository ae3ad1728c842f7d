"""Exports a model that generates text. Its decoder is not traced, but built from a description."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ortops.distributed.mesh import Mesh
from ortops.export.built import calibration, int4, int4_check
from ortops.export.built.description import Decoder
from ortops.export.built.draft import DraftGraph, with_taps
from ortops.export.built.encoder import encoder_of
from ortops.export.built.experts import with_quantised_experts
from ortops.export.built.families import adapter_for
from ortops.export.built.families.rotary import reaching
from ortops.export.built.graph import DecoderGraph
from ortops.export.built.heads import EagleHead
from ortops.export.built.layers import cross_name
from ortops.export.built.settings import save_mel_filters, settings_of
from ortops.export.ops.attention import takes_heads
from ortops.export.options import Options, Source
from ortops.export.quantization.samples import Samples
from ortops.export.quantization.settings import Quantization
from ortops.export.traced.exporter import TracedExport
from ortops.export.traced.models import inference_copy
from ortops.export.verify import parity
from ortops.export.verify.decoder import (
    Case,
    eager_copy,
    made_up_cases,
    provider_for,
    run_check,
    sample_cases,
)
from ortops.export.verify.draft import DraftCase
from ortops.export.verify.examples import Tokens, example_inputs, examples_and_axes
from ortops.formats.generation import DRAFT_FILE, DRAFT_TOKENS_FILE, ENCODER_FILE, decoder_file
from ortops.formats.saving import Stage
from ortops.progress import step
from ortops.report import Change, Left, Report
from ortops.runtime.fitness import Needs

_WORRYING_RISE = 1.1

_log = logging.getLogger("ortops")


def _require_head_size(name: str, size: int, dtype: torch.dtype) -> None:
    if not takes_heads(size, dtype):
        raise ValueError(
            f"{name} has the head size {size} in {dtype}, expected a multiple of 8 up to 256, "
            "in fp32, fp16 or bf16"
        )


def _describe(model: Any, dtype: torch.dtype, tp: int) -> Decoder:
    name, decoder = type(model).__name__, adapter_for(type(model))(model)
    size = decoder.layers[0].attention.head_size
    _require_head_size(name, size, dtype)
    if tp > 1 and model.config.is_encoder_decoder:
        raise ValueError(f"tp is {tp}, and {name} has an encoder: only plain decoders can be split")
    return decoder


def _limited(decoder: Decoder, max_length: int | None) -> Decoder:
    if max_length and max_length > (decoder.max_length or max_length):
        raise ValueError(
            f"max_length is {max_length}, and the model has {decoder.max_length} positions: lower it"
        )
    return replace(decoder, max_length=max_length or decoder.max_length)


def _report_perplexity(
    cases: list[Case], losses: tuple[float, float], samples: Samples, advice: str, report: Report
) -> None:
    """`losses` are those of the float model and of the files."""
    count = sum(len(prompt) - 1 for case in cases if case.has_loss for prompt in case.prompts)
    before, after = (torch.tensor(losses, dtype=torch.float64) / count).exp().tolist()
    report.quality["perplexity"] = Change(before, after, samples.describe(count, "token"))
    if after > _WORRYING_RISE * before:
        _log.warning("ortops: quantising raised the perplexity from %.3g to %.3g: %s", before, after, advice)


def _inputs_of_generation(model: Any, samples: Samples) -> Samples:
    if not model.config.is_encoder_decoder:
        return samples.like({"input_ids": torch.zeros((), dtype=torch.int64)})
    return samples.like(example_inputs(model, 1, 4, model.dtype)[0])


class BuiltExport:
    """The stages of a decoder's export, in their order. An encoder before it is traced."""

    def __init__(self, stage: Stage, source: Source, options: Options) -> None:
        """Describes the model."""
        source = replace(source, model=reaching(source.model, options.max_length))
        self._stage, self._source, self._options = stage, source, options
        model, draft = source.model, source.draft
        self._decoder = _limited(_describe(model, source.dtype, options.tp), options.max_length)
        if draft:
            draft.require_fit(model)
            _require_head_size("the draft head", draft.layers[0].self_attn.head_dim, source.dtype)
            self._decoder = with_taps(self._decoder, draft, model)
        self._samples = source.samples and _inputs_of_generation(model, source.samples)
        self._unrounded: Any = None  # the model as it was, once the source holds a copy in 4 bits
        self._tokens = Tokens(model, source.tokenizer)
        self._ranks = [stage.beside(decoder_file(rank, options.tp)) for rank in range(options.tp)]
        self.settings = settings_of(model, self._decoder, options.tp)
        self._encoder = self._trace_encoder() if model.config.is_encoder_decoder else None
        self.report = self._encoder.report if self._encoder else Report(stage.destination)
        self.report.imported = source.imported
        self.report.path = self._ranks[0].destination

    def _trace_encoder(self) -> TracedExport:
        source, decoder, options = self._source, self._decoder, self._options
        examples, axes = examples_and_axes(source.model, source.dtype, self._tokens, encoder_only=True)
        encoder = encoder_of(source.model, decoder)
        cast = inference_copy(encoder, source.dtype)
        quantization = options.quantization and calibration.for_encoder(
            source.model, decoder, options.quantization
        )
        return TracedExport(
            self._stage.beside(ENCODER_FILE),
            cast,
            examples,
            axes,
            replace(options, pack_tokens=False, quantization=quantization),
            output_names=[cross_name(index) for index in range(len(decoder.layers))],
            samples=source.samples and source.samples.like(examples[0]),
            reference=parity.Reference.for_pretrained(encoder, cast, self._tokens.refill)
            if options.check
            else None,
        )

    def quantize(self) -> None:
        if not ((settings := self._options.quantization) and self._samples):
            return
        with step("calibrating", self._options.verbose):
            kept = (self._to_4_bits if settings.is_weight_only else self._to_8_bits)(settings, self._samples)
        if self._encoder:
            self._encoder.quantize()
        self.report.left += kept

    def _to_8_bits(self, settings: Quantization, samples: Samples) -> list[Left]:
        """The decoder is only calibrated here. Its weights are rounded as they are written, one at a time."""
        model, folder = self._source.model, self._stage.scratch
        decoder, kept = calibration.calibrate(model, self._decoder, settings, samples.calibration, folder)
        self._decoder, kept_experts = with_quantised_experts(model, decoder, settings)
        return kept + kept_experts

    def _to_4_bits(self, settings: Quantization, samples: Samples) -> list[Left]:
        """From here on the export is that of a quantised checkpoint."""
        source, tp, folder = self._source, self._options.tp, self._stage.scratch
        model, self._decoder, kept = int4.quantise(
            source.model, self._decoder, settings, samples.calibration, source.dtype, tp, folder
        )
        self._unrounded, self._source = source.model, replace(source, model=model)
        return kept

    def write(self) -> None:
        if self._source.model.main_input_name == "input_features":
            save_mel_filters(self._source.model, self._stage.model.parent)
        if self._encoder:
            self._encoder.write()
        with step("writing the decoder", self._options.verbose):
            self._write_decoder()
        if self._source.draft and self._decoder.max_length:
            with step("writing the draft head", self._options.verbose):
                self._write_draft(self._source.draft, self._decoder.max_length)

    def _write_decoder(self) -> None:
        for rank, stage in enumerate(self._ranks):
            mesh = Mesh(tp=self._options.tp, rank=rank)
            graph = DecoderGraph(self._decoder.shard(mesh), self._source.dtype, mesh)
            proto = stage.save(graph.model, external_data=True, inline=not self._options.fused)
            if rank == 0:
                self.report.count_nodes(proto)
                self._needs = Needs.of(proto)
        self.settings = replace(self.settings, weight_bytes=graph.linears.weight_bytes)

    def _write_draft(self, head: EagleHead, max_length: int) -> None:
        graph = DraftGraph(head, self._source.model, max_length, self._source.dtype)
        self._stage.beside(DRAFT_FILE).save(graph.model, external_data=True, inline=not self._options.fused)
        if (tokens := head.token_map()) is not None:
            np.save(self._stage.model.with_name(DRAFT_TOKENS_FILE), tokens.int().cpu().numpy())
        self.settings = replace(self.settings, draft_weight_bytes=graph.linears.weight_bytes)

    def _verify_encoder(self, encoder: TracedExport) -> parity.Runner:
        """The report gets one line for all of its outputs."""
        run_encoder, report = encoder.verify(), self.report
        report.errors = {"encoder": max(report.errors.values())}
        if report.quality:
            report.quality = {"error of the encoder": max(report.quality.values(), key=lambda x: x.after)}
        return run_encoder

    def verifier(self) -> Callable[[], None]:
        """Runs eager torch. The result runs the files, and holds no weight of the model."""
        source, options, report, samples = self._source, self._options, self.report, self._samples
        run_encoder = self._encoder and self._verify_encoder(self._encoder)
        files, needs, verbose = [stage.model for stage in self._ranks], self._needs, options.verbose
        report.checked_on = provider_for(files, needs)
        report.checked_text = self._tokens.are_text and not samples
        dtypes = [source.dtype, source.model.dtype]
        is_coarse = bool(samples) and self._unrounded is None
        checker = parity.checker_for(report, dtypes, options.tolerance, quantised=is_coarse)
        with step("running eager torch", options.verbose):
            eager = eager_copy(source.model)
            if run_encoder and self._unrounded is not None:
                int4_check.read_encoder_file(eager, source.model, self._decoder, run_encoder, source.dtype)
            if samples:
                cases = sample_cases(eager, self._decoder, samples.held_out, report)
            else:
                cases = made_up_cases(eager, self._decoder, self._tokens, report)
            before = sum(case.loss for case in cases)
            if samples and self._unrounded is not None:
                before = int4_check.loss_in_floats(self._unrounded, cases, samples.held_out)
            prompt = max((case.prompts[0] for case in cases), key=len)
            draft_file = self._stage.model.with_name(DRAFT_FILE)
            drafted = DraftCase(source.draft, eager, prompt, draft_file) if source.draft else None
            if run_encoder:
                for case in cases:
                    case.encode(run_encoder, source.dtype, checker)

        advice = options.quantization.advice if options.quantization else ""

        def verify() -> None:
            gc.collect()
            torch.cuda.empty_cache()
            with step("checking against eager torch", verbose):
                loss = run_check(files, needs, cases, drafted, checker)
            if samples:
                _report_perplexity(cases, (before, loss), samples, advice, report)

        return verify
