"""Traces a Hugging Face model's forward pass."""

from dataclasses import replace

from ortops.export.options import Options, Source
from ortops.export.traced.exporter import TracedExport
from ortops.export.traced.models import inference_copy
from ortops.export.verify import parity
from ortops.export.verify.examples import Tokens, examples_and_axes
from ortops.formats.saving import Stage


def trace_forward_pass(stage: Stage, source: Source, options: Options) -> TracedExport:
    model = source.model
    cast, tokens = inference_copy(model, options.dtype), Tokens(model, source.tokenizer)
    examples, axes = examples_and_axes(model, source.dtype, tokens)
    if options.pack_tokens is None and not source.leaves_padding_unread:
        options = replace(options, pack_tokens=False)
    export = TracedExport(
        stage,
        cast,
        examples,
        axes,
        options,
        samples=source.samples and source.samples.like(examples[0]),
        reference=parity.Reference.for_pretrained(model, cast, tokens.refill) if options.check else None,
    )
    export.report.checked_text = tokens.are_text
    return export
