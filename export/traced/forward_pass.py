"""Traces a Hugging Face model's forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ortops.export.options import Options, Source
from ortops.export.quantization.samples import Samples, first_tokens
from ortops.export.traced.exporter import TracedExport
from ortops.export.traced.models import inference_copy
from ortops.export.verify import parity
from ortops.export.verify.examples import Tokens, examples_and_axes
from ortops.formats.saving import Stage


def trace_forward_pass(stage: Stage, source: Source, options: Options) -> TracedExport:
    model = source.model
    cast, tokens = inference_copy(model, options.dtype), Tokens(model, source.tokenizer)
    examples, axes = source.examples or examples_and_axes(model, source.dtype, tokens, media=source.media)
    axes = _overridden(axes, options.dynamic_shapes)
    examples = [*_with_two_rows(examples[0], axes), *examples]
    if options.pack_tokens is None and source.unread is None:
        options = replace(options, pack_tokens=False)
    module, reference = source.with_head(cast), None
    if module is not cast and (quantization := options.quantization):
        # A Dense has one row for each text, so 8 bits would only cost accuracy.
        options = replace(
            options, quantization=replace(quantization, keep=(*quantization.keep, "head.steps"))
        )
    if options.check:
        refill = (lambda example: example) if source.examples else tokens.refill
        reference = parity.Reference.for_pretrained(model, cast, refill)
        reference = reference._replace(module=source.with_head(reference.module))
    samples = source.samples and _shaped_like(source.samples, examples[0])
    if samples and _needs_first_tokens(source, options):
        samples = _with_first_tokens(samples, model.config.vocab_size)
    export = TracedExport(
        stage,
        module,
        examples,
        axes,
        options,
        samples=samples,
        reference=reference,
        unread=source.unread or (),
    )
    export.report.checked_text = tokens.are_text and "input_ids" in examples[0] and not source.examples
    return export


def _overridden(axes: Mapping[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    if unknown := [name for name in given or () if name not in axes]:
        raise ValueError(f"dynamic_shapes has {unknown[0]!r}, and the inputs are {list(axes)}")
    return {**axes, **(given or {})}


def _with_two_rows(example: dict[str, Any], axes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An example to trace in place of one with a batch of 1, to which a broadcast could tie the file."""
    batched = [name for name, own in axes.items() if isinstance(own, Mapping) and isinstance(own.get(0), str)]
    if all(len(example[name]) > 1 for name in batched):
        return []
    return [example | {name: torch.cat([example[name]] * 2) for name in batched}]


def _needs_first_tokens(source: Source, options: Options) -> bool:
    """For a decoder in int4, unless the caller chose its inputs or their sizes."""
    model, settings = source.model, options.quantization
    is_decoder = (
        model.can_generate() and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    )
    return bool(
        is_decoder
        and settings
        and settings.is_weight_only
        and not (source.examples or options.dynamic_shapes)
    )


def _with_first_tokens(samples: Samples, vocabulary: int) -> Samples:
    """Each is followed by another, as a traced graph may need two tokens."""
    like, ids = samples.calibration[0], first_tokens(samples.calibration, vocabulary)
    batch = {
        name: x[:, :2].expand(len(ids), -1) if isinstance(x, torch.Tensor) else x for name, x in like.items()
    }
    batch["input_ids"] = torch.cat([ids, ids.flip(0)], 1).to(like["input_ids"])
    return samples._replace(calibration=[*samples.calibration, batch])


def _shaped_like(samples: Samples, traced: dict[str, Any]) -> Samples:
    tensors = {name: x for name, x in traced.items() if isinstance(x, torch.Tensor)}
    for inputs in (*samples.calibration, *samples.held_out):
        if missing := [name for name in tensors if name not in inputs]:
            raise ValueError(f"a calibration example has {list(inputs)}, and lacks {missing[0]}")
    samples = samples.like(tensors)
    for inputs in (*samples.calibration, *samples.held_out):
        inputs |= {name: flag for name, flag in traced.items() if name not in tensors}
    return samples
