"""Exports a model that generates text. Its decoder is not traced, but built from a description."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ortops.distributed.mesh import Mesh
from ortops.export.built import calibration
from ortops.export.built.description import Decoder
from ortops.export.built.draft import DraftGraph, with_taps
from ortops.export.built.encoder import encoder_of
from ortops.export.built.families import adapter_for
from ortops.export.built.graph import DecoderGraph
from ortops.export.built.heads import EagleHead
from ortops.export.built.layers import cross_name
from ortops.export.built.settings import save_mel_filters, settings_of
from ortops.export.ops.attention import takes_heads
from ortops.export.quantization.samples import Samples
from ortops.export.quantization.settings import ADVICE, Quantization
from ortops.export.traced.exporter import export_to_stage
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
from ortops.formats.generation import DRAFT_FILE, DRAFT_TOKENS_FILE, ENCODER_FILE, Settings, decoder_file
from ortops.formats.saving import Stage
from ortops.progress import step
from ortops.report import Change, Left, Report

__all__ = ["Written", "adapter_for", "write_for_generation"]

_WORRYING_RISE = 1.1

_log = logging.getLogger("ortops")


class Written(NamedTuple):
    report: Report
    settings: Settings
    check: Callable[[], None] | None  # which does not hold the model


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
    if decoder.rotary and decoder.rotary[0].shape[1] != size // 2:
        raise ValueError(f"{name} rotates a part of each head, expected all of it")
    if tp > 1 and model.config.is_encoder_decoder:
        raise ValueError(f"tp is {tp}, and {name} has an encoder: only plain decoders can be split")
    return decoder


def _write_encoder(
    stage: Stage,
    model: Any,
    decoder: Decoder,
    dtype: torch.dtype,
    quantization: tuple[Quantization, Samples] | None,
    tokens: Tokens,
    **options: Any,
) -> tuple[Report, parity.Runner | None]:
    """Also gives what runs its file, if that was checked."""
    examples, axes = examples_and_axes(model, dtype, tokens, encoder_only=True)
    encoder, runners = encoder_of(model, decoder), list[parity.Runner]()
    cast = inference_copy(encoder, dtype)
    if options["check"]:
        reference = parity.Reference.for_pretrained(encoder, cast)
        options["reference"] = reference._replace(refill=tokens.refill, after_check=runners.append)
    if quantization:
        options["quantization"] = (
            calibration.for_encoder(model, decoder, quantization[0]),
            quantization[1].like(examples[0]),
        )
    if model.main_input_name == "input_features":
        save_mel_filters(model, stage.model.parent)
    report = export_to_stage(
        stage.beside(ENCODER_FILE),
        cast,
        examples,
        axes,
        output_names=[cross_name(index) for index in range(len(decoder.layers))],
        pack_tokens=False,
        **options,
    )
    report.path = stage.destination
    report.errors = {"encoder": max(report.errors.values())} if report.errors else {}
    if report.quality:
        report.quality = {"error of the encoder": max(report.quality.values(), key=lambda x: x.after)}
    return report, runners.pop() if runners else None


def _write_draft(
    stage: Stage, head: EagleHead, model: Any, max_length: int, dtype: torch.dtype, fused: bool
) -> int:
    """Gives the bytes of its products' weights."""
    graph = DraftGraph(head, model, max_length, dtype)
    stage.beside(DRAFT_FILE).save(graph.model, external_data=True, inline=not fused)
    if (tokens := head.token_map()) is not None:
        np.save(stage.model.with_name(DRAFT_TOKENS_FILE), tokens.int().cpu().numpy())
    return graph.products.weight_bytes


def _report_perplexity(cases: list[Case], loss: float, samples: Samples, report: Report) -> None:
    """`loss` is that of the files."""
    count = sum(len(prompt) - 1 for case in cases if case.has_loss for prompt in case.prompts)
    losses = torch.tensor([sum(case.loss for case in cases), loss], dtype=torch.float64)
    before, after = (losses / count).exp().tolist()
    report.quality["perplexity"] = Change(before, after, samples.describe(count, "token"))
    if after > _WORRYING_RISE * before:
        _log.warning("ortops: quantising raised the perplexity from %.3g to %.3g: %s", before, after, ADVICE)


def _inputs_of_generation(model: Any, samples: Samples) -> Samples:
    if not model.config.is_encoder_decoder:
        return samples.like({"input_ids": torch.zeros((), dtype=torch.int64)})
    return samples.like(example_inputs(model, 1, 4, model.dtype)[0])


def write_for_generation(
    stage: Stage,
    model: Any,
    dtype: torch.dtype,
    tp: int,
    *,
    fused: bool,
    check: bool,
    tolerance: float | None,
    verbose: bool,
    tokenizer: Any = None,
    quantization: tuple[Quantization, Samples] | None = None,
    draft: EagleHead | None = None,
) -> Written:
    decoder = _describe(model, dtype, tp)
    if draft:
        draft.require_fit(model)
        _require_head_size("the draft head", draft.layers[0].self_attn.head_dim, dtype)
        decoder = with_taps(decoder, draft, model)
    samples, kept = None, list[Left]()
    if quantization:
        samples = _inputs_of_generation(model, quantization[1])
        with step("calibrating", verbose):
            decoder, kept = calibration.calibrate(model, decoder, quantization[0], samples.calibration)
    meshes = [Mesh(tp=tp, rank=rank) for rank in range(tp)]
    shards = [decoder.shard(mesh) for mesh in meshes]
    stages = [stage.beside(decoder_file(rank, tp)) for rank in range(tp)]
    settings = settings_of(model, decoder, tp)
    report, run_encoder = Report(stages[0].destination), None
    tokens = Tokens(model, tokenizer)
    if model.config.is_encoder_decoder:
        report, run_encoder = _write_encoder(
            stage,
            model,
            decoder,
            dtype,
            quantization,
            tokens,
            fused=fused,
            check=check,
            tolerance=tolerance,
            verbose=verbose,
        )
    report.left += kept

    logit_bias = bool(settings.suppress_tokens or settings.begin_suppress_tokens or settings.language_ids)
    with step("writing the decoder", verbose):
        for mesh, shard, place in zip(meshes, shards, stages, strict=True):
            graph = DecoderGraph(shard, dtype, mesh, logit_bias)
            proto = place.save(graph.model, external_data=True, inline=not fused)
            if mesh.rank == 0:
                report.count_nodes(proto)
    settings = dataclasses.replace(settings, weight_bytes=graph.products.weight_bytes)
    if draft and decoder.max_length:
        with step("writing the draft head", verbose):
            weight_bytes = _write_draft(stage, draft, model, decoder.max_length, dtype, fused)
        settings = dataclasses.replace(settings, draft_weight_bytes=weight_bytes)
    if not check:
        return Written(report, settings, None)

    report.checked_on, report.checked_text = provider_for(tp), tokens.are_text and not samples
    checker = parity.checker_for(report, [dtype, model.dtype], tolerance, quantised=bool(samples))
    with step("running eager torch", verbose):
        eager = eager_copy(model)
        if samples:
            cases = sample_cases(eager, decoder, samples.held_out, report)
        else:
            cases = made_up_cases(eager, decoder, tokens, report)
        prompt = max((case.prompts[0] for case in cases), key=len)
        drafted = DraftCase(draft, eager, prompt, stage.model.with_name(DRAFT_FILE)) if draft else None
        if run_encoder:
            for case in cases:
                case.encode(run_encoder, dtype, checker)
    files = [place.model for place in stages]

    def last_check() -> None:
        loss = run_check(files, cases, drafted, checker)
        if samples:
            _report_perplexity(cases, loss, samples, report)

    return Written(report, settings, last_check)
