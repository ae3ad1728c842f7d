"""`export_pretrained`: a Hugging Face model as an export folder."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ortops import formats
from ortops.export.built.exporter import BuiltExport
from ortops.export.built.heads import EagleHead
from ortops.export.options import Options, named_dtype
from ortops.export.pretrained.folder import require_ours_or_free, write_metadata
from ortops.export.pretrained.loading import ModelOrName, load
from ortops.export.quantization.settings import Quantization, require_quantised
from ortops.export.traced.forward_pass import trace_forward_pass
from ortops.formats.saving import Stage, staged
from ortops.report import Report


def export_pretrained(
    model_or_name: torch.nn.Module | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    fused: bool = True,
    tokenizer: Any = None,
    check: bool = True,
    tolerance: float | None = None,
    verbose: bool = True,
    pack_tokens: bool | None = None,
    cache: bool | None = None,
    tp: int = 1,
    max_length: int | None = None,
    calibration: Any = None,
    alpha: float | None = None,
    static_scales: bool = False,
    keep: str | Sequence[str] = (),
    group_size: int | None = None,
    draft: EagleHead | str | os.PathLike[str] | None = None,
    example_inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
) -> Report:
    """Writes folder/model.onnx, with the model's config and tokenizer. Batch and sequence sizes are dynamic.

    `model_or_name` is a transformers model, a hub name or a local folder. `dtype=None` keeps the model's own.
    A LoRA adapter is merged: the model may be a PeftModel or an adapter's name, or `adapter` names one.
    A model that generates text is written for `ortops.Generator`, and split over `tp` ranks. With
    `cache=False` it is written as any other, for one forward pass.
    `max_length` is the most tokens of a generated sequence, with its prompt. The default is the model's own.
    `pack_tokens=None` packs a sequence classifier, or an encoder whose checkpoint declares a pooling, if its
    graph proves that its padding goes unread. `tokenizer` replaces the checkpoint's.
    With `quantize`, `calibration` is a .txt or .jsonl file, a list of texts, or a list of the model's inputs
    by name; the default is a built-in text.
    `draft` is a head for speculative decoding: an `EagleHead`, its folder, or its hub name.
    A sentence-transformers checkpoint's pooling and later modules give a last output, `sentence_embedding`.
    `example_inputs` are the model's inputs by name, or a list of such examples, in place of made-up ones.
    `dynamic_shapes` replaces the dynamic axes of the inputs that it names.
    The other arguments are those of `to_onnx`.
    """
    options = Options(
        quantization=Quantization.of(quantize, calibration, alpha, static_scales, keep, group_size),
        calibration=calibration,
        dtype=named_dtype(dtype),
        adapter=adapter,
        fused=fused,
        tokenizer=tokenizer,
        check=check,
        tolerance=tolerance,
        verbose=verbose,
        pack_tokens=None if pack_tokens is None else bool(pack_tokens),
        cache=cache,
        tp=tp,
        max_length=max_length,
        draft=draft,
        example_inputs=example_inputs,
        dynamic_shapes=dynamic_shapes,
    )
    require_ours_or_free(Path(folder))
    with staged(Path(folder, formats.MODEL_FILE)) as stage:
        report = _run_stages(model_or_name, stage, options)
    if verbose:
        print(report, file=sys.stderr)
    return report


def _run_stages(model_or_name: ModelOrName, stage: Stage, options: Options) -> Report:
    """Load, describe or trace, quantise, write, verify."""
    source = load(model_or_name, options)
    export = (BuiltExport if source.generates else trace_forward_pass)(stage, source, options)
    export.quantize()
    export.write()
    write_metadata(stage.model.parent, source, options, export.settings, export.report.ranges)

    report = export.report
    if options.quantization:
        require_quantised(report)
    report.left += source.left
    report.unapplied |= source.unapplied

    if options.check:
        verify = export.verifier()
        del source, export  # a decoder that was loaded here makes room for its files' weights
        verify()
    return report
