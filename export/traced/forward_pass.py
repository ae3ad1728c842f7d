"""Exports a Hugging Face model as one traced forward pass."""

from typing import Any

import torch

from ortops.export.traced.exporter import Packing, export_to_stage
from ortops.export.traced.models import inference_copy
from ortops.export.verify import parity
from ortops.export.verify.examples import Tokens, examples_and_axes
from ortops.formats.saving import Stage
from ortops.report import Report


def write_forward_pass(
    stage: Stage, model: Any, dtype: torch.dtype | None, pack_tokens: Packing, tokenizer: Any, **options: Any
) -> Report:
    cast, tokens = inference_copy(model, dtype), Tokens(model, tokenizer)
    examples, axes = examples_and_axes(model, dtype or model.dtype, tokens)
    if "quantization" in options:
        settings, given = options["quantization"]
        options["quantization"] = settings, given.like(examples[0])
    if options["check"]:
        options["reference"] = parity.Reference.for_pretrained(model, cast)._replace(refill=tokens.refill)
    report = export_to_stage(stage, cast, examples, axes, pack_tokens=pack_tokens, **options)
    report.checked_text = tokens.are_text
    return report
