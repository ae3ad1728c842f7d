"""Traces a Hugging Face model's forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ortops.export.options import Options, Source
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
    if options.pack_tokens is None and not source.leaves_padding_unread:
        options = replace(options, pack_tokens=False)
    reference = None
    if options.check:
        refill = (lambda example: example) if source.examples else tokens.refill
        reference = parity.Reference.for_pretrained(model, cast, refill)
        reference = reference._replace(module=source.with_head(reference.module))
    export = TracedExport(
        stage,
        source.with_head(cast),
        examples,
        axes,
        options,
        samples=source.samples and source.samples.like(examples[0]),
        reference=reference,
    )
    export.report.checked_text = tokens.are_text and "input_ids" in examples[0] and not source.examples
    return export


def _overridden(axes: Mapping[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    if unknown := [name for name in given or () if name not in axes]:
        raise ValueError(f"dynamic_shapes has {unknown[0]!r}, and the inputs are {list(axes)}")
    return {**axes, **(given or {})}
