"""`to_onnx`: trace, fuse, quantise, translate, save, check."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from ortops.export.quantization.program import rewrite as quantise_program
from ortops.export.quantization.quality import OutputErrors
from ortops.export.quantization.samples import Samples, listed_examples
from ortops.export.quantization.settings import Quantization, require_quantised
from ortops.export.traced import fusion, tracing
from ortops.export.traced.fusion import packing
from ortops.export.traced.models import inference_copy, swap_modules
from ortops.export.traced.models.torch_nn import advice_for
from ortops.export.traced.translation import translate
from ortops.export.verify import parity, variation
from ortops.formats.saving import Stage, staged
from ortops.progress import step
from ortops.report import Left, Report

Packing = bool | Literal["if possible"]


def to_onnx(
    module: torch.nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    fused: bool = True,
    *,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    external_data: bool | None = None,
    check: bool = True,
    check_args: Sequence[Any] = (),
    tolerance: float | None = None,
    verbose: bool = True,
    pack_tokens: bool = False,
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    alpha: float | None = None,
    static_scales: bool = False,
    keep: str | Sequence[str] = (),
) -> Report:
    """Exports a module, in eval mode, onto the ortops ops. The module stays as it was.

    `args` is a tensor, a tuple of positional arguments, or a mapping of keyword arguments. `dynamic_shapes`
    is as in `torch.onnx.export`. With `fused=False` the file has standard ONNX ops only. With
    `pack_tokens`, an encoder leaves its padding out, so its results there are unspecified.

    The file is run on `args`, and on each of `check_args`, and on variations of `args` with other sizes
    and padding. It is written only if its relative error against eager torch is within `tolerance`, which by
    default suits the model's dtype. Weights go to a second file if they are over 2 GB, or with
    `external_data=True`. The opset is 21, or 22 for a bf16 model.

    `quantize`, "int8" or "fp8", rounds the linear layers and their inputs, but for those that `keep` names.
    `calibration` has examples like `args`; by default it is `args` and `check_args`. `alpha`, 0.5 unless set,
    is how much of the inputs' unevenness moves into the weights. `static_scales` takes one scale for a
    layer's input, in place of one for each token.
    """
    examples = [args, *check_args]
    quantization = None
    if settings := Quantization.of(quantize, calibration, alpha, static_scales, keep):
        settings.require_possible(inference_copy(module), fused, check)
        quantization = (
            settings,
            Samples.split(examples if calibration is None else listed_examples(calibration)),
        )
    with staged(Path(path)) as stage:
        report = export_to_stage(
            stage,
            module,
            examples,
            dynamic_shapes,
            input_names=input_names,
            output_names=output_names,
            fused=fused,
            opset=opset,
            external_data=external_data,
            check=check,
            tolerance=tolerance,
            verbose=verbose,
            pack_tokens=pack_tokens,
            quantization=quantization,
        )
        if quantization:
            require_quantised(report)
    if verbose:
        print(report, file=sys.stderr)
    return report


def export_to_stage(
    stage: Stage,
    module: torch.nn.Module,
    examples: Sequence[Any],
    dynamic_shapes: Any,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    fused: bool,
    opset: int | None = None,
    external_data: bool | None = None,
    check: bool,
    tolerance: float | None,
    verbose: bool,
    pack_tokens: Packing,
    quantization: tuple[Quantization, Samples] | None = None,
    reference: parity.Reference | None = None,
) -> Report:
    """Traces the first example, and checks on all: against `reference`, or else against the module."""
    if pack_tokens and not fused:
        raise ValueError("pack_tokens needs the ortops ops: leave out fused=False")
    working = inference_copy(module)
    examples = [tracing.Example.of(working, given) for given in examples]
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = tracing.in_signature_order(working, dynamic_shapes)
    report, reference = Report(stage.destination), reference or parity.Reference(module)

    with step(f"tracing {type(working).__name__}", verbose), tracing.exporting(working):
        program = tracing.trace(swap_modules(working) if fused else working, examples[0], dynamic_shapes)
        variations = variation.Variations(program, module, examples, reference.refill) if check else None
        program, report.left = fusion.rewrite(program, fused)
        try:
            padding = packing.rewrite(program) if pack_tokens else None
        except packing.NotPackableError as error:
            if pack_tokens != "if possible":
                raise
            padding = None
            report.left.append(Left("(the top module)", type(module).__name__, str(error)))
    names = tracing.output_names(program, output_names)
    quality = None
    if quantization:
        settings, samples = quantization
        with step("calibrating and quantising", verbose), tracing.plain_inference():
            if check:
                quality = OutputErrors(reference, program, samples, names, padding)
            report.left += quantise_program(
                program, settings, [tracing.Example.of(working, x) for x in samples.calibration]
            )
    with step("translating to ONNX", verbose), tracing.exporting(working):
        model = translate(program, dynamic_shapes, input_names, names, opset)
        report.ranges = tracing.enforce_ranges(model.graph, program)
    with step("writing", verbose):
        report.count_nodes(stage.save(model, external_data, inline=not fused))
    if variations:
        with step("checking against eager torch", verbose):
            dtypes = [*tracing.dtypes_in(program), reference.dtype]
            checker = parity.checker_for(report, dtypes, tolerance, bool(quantization), advice_for(module))
            run_file = parity.open_file(stage.model, program, report)
            parity.check(checker, run_file, reference.run, program, variations, names, padding=padding)
            reference.after_check(run_file)
            if quality:
                quality.measure(run_file, report)
    return report
