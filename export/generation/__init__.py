"""Exports a model that generates text. Its decoder is not traced, but built from a description."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ortops.export import parity
from ortops.export.examples import example_inputs, examples_and_axes
from ortops.export.exporter import export_to_stage
from ortops.export.generation import calibration
from ortops.export.generation.check import Case, predicted_tokens, random_case, run_check, sample_case
from ortops.export.generation.description import Decoder
from ortops.export.generation.draft import DraftGraph, with_taps
from ortops.export.generation.draft_check import DraftCase
from ortops.export.generation.encoder import encoder_of
from ortops.export.generation.families import adapter_for
from ortops.export.generation.graph import DecoderGraph
from ortops.export.generation.layers import cross_name
from ortops.export.generation.settings import save_mel_filters, settings_of
from ortops.export.heads import EagleHead
from ortops.export.models import inference_copy
from ortops.export.ops.attention import takes_heads
from ortops.export.quantization.samples import Inputs, Samples
from ortops.export.quantization.settings import ADVICE, TOLERANCE, Quantization
from ortops.generation.folder import DRAFT_FILE, DRAFT_TOKENS_FILE, ENCODER_FILE, Settings, decoder_file
from ortops.mesh import Mesh
from ortops.progress import step
from ortops.report import Change, Left, Report
from ortops.saving import Stage

__all__ = ["Written", "adapter_for", "write_for_generation"]

_MOST_CASES = 8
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
    **options: Any,
) -> Report:
    examples, axes = examples_and_axes(model, dtype, encoder_only=True)
    if quantization:
        options["quantization"] = (
            calibration.for_encoder(model, decoder, quantization[0]),
            quantization[1].like(examples[0]),
        )
    if model.main_input_name == "input_features":
        save_mel_filters(model, stage.model.parent)
    return export_to_stage(
        stage.beside(ENCODER_FILE),
        inference_copy(encoder_of(model, decoder), dtype),
        examples,
        axes,
        output_names=[cross_name(index) for index in range(len(decoder.layers))],
        pack_tokens=False,
        **options,
    )


def _write_draft(
    stage: Stage, head: EagleHead, model: Any, max_length: int, dtype: torch.dtype, fused: bool
) -> int:
    """Gives the bytes of its products' weights."""
    graph = DraftGraph(head, model, max_length, dtype)
    stage.beside(DRAFT_FILE).save(graph.model, external_data=True, inline=not fused)
    if (tokens := head.token_map()) is not None:
        np.save(stage.model.with_name(DRAFT_TOKENS_FILE), tokens.int().cpu().numpy())
    return graph.products.weight_bytes


def _eager(model: Any) -> Any:
    model = inference_copy(model)
    model.config._attn_implementation = "eager"  # the others leave out Gemma 2's softcap
    return model


def _cases(model: Any, decoder: Decoder, held_out: Sequence[Inputs] | None) -> list[Case]:
    """A quantised model is checked on inputs like those of its calibration."""
    encoder = encoder_of(model, decoder) if model.config.is_encoder_decoder else None
    if held_out:
        return [sample_case(model, encoder, inputs) for inputs in held_out[:_MOST_CASES]]
    source = example_inputs(model, 2, 9, model.dtype, encoder_only=True)[0] if encoder else {}
    return [random_case(model, decoder.max_length, encoder, source)]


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
        tolerance = TOLERANCE if tolerance is None else tolerance
        with step("calibrating", verbose):
            decoder, kept = calibration.calibrate(model, decoder, quantization[0], samples.calibration)
    meshes = [Mesh(tp=tp, rank=rank) for rank in range(tp)]
    shards = [decoder.shard(mesh) for mesh in meshes]
    stages = [stage.beside(decoder_file(rank, tp)) for rank in range(tp)]
    settings = settings_of(model, decoder, tp)
    report = Report(stages[0].destination)
    if model.config.is_encoder_decoder:
        report = _write_encoder(
            stage,
            model,
            decoder,
            dtype,
            quantization,
            fused=fused,
            check=check,
            tolerance=tolerance,
            verbose=verbose,
        )
        report.path = stage.destination
        report.errors = {"encoder": max(report.errors.values())} if report.errors else {}
        if report.quality:
            report.quality = {"error of the encoder": max(report.quality.values(), key=lambda x: x.after)}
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

    with step("running eager torch", verbose):
        eager = _eager(model)
        expected = _cases(eager, decoder, samples.held_out if samples else None)
        prompt, file = expected[0].prompts[0], stage.model.with_name(DRAFT_FILE)
        drafted = DraftCase(draft, eager, prompt, file) if draft else None
    limit = parity.tolerance_for([dtype, model.dtype]) if tolerance is None else tolerance
    files = [place.model for place in stages]

    def last_check() -> None:
        with parity.advising(ADVICE if samples else None):
            before, after = run_check(files, expected, drafted, limit, report)
        if samples:
            report.quality["perplexity"] = Change(
                before, after, samples.describe(predicted_tokens(expected), "token")
            )
            if after > _WORRYING_RISE * before:
                _log.warning(
                    "ortops: quantising raised the perplexity from %.3g to %.3g: %s", before, after, ADVICE
                )

    return Written(report, settings, last_check)
