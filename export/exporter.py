"""`to_onnx`: trace, fuse, translate, save, check."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from ortops.export import fusion, parity, tracing, variation
from ortops.export.fusion import packing
from ortops.export.models import inference_copy, swap_modules
from ortops.export.report import Left, Report
from ortops.export.saving import Stage, staged
from ortops.export.translation import translate
from ortops.progress import step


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
) -> Report:
    """Exports a module, in eval mode, onto the ortops ops. The module stays as it was.

    `args` is a tensor, a tuple of positional arguments, or a mapping of keyword arguments. `dynamic_shapes`
    is as in `torch.onnx.export`. With `fused=False` the file has standard ONNX ops only. With
    `pack_tokens`, an encoder leaves its padding out, so its results there are unspecified.

    The file is run on `args`, and on each of `check_args` or else on a variation of `args` with other sizes
    and padding. It is written only if its relative error against eager torch is within `tolerance`, which by
    default suits the model's dtype. Weights go to a second file if they are over 2 GB, or with
    `external_data=True`. The opset is 21, or 22 for a bf16 model.
    """
    with staged(Path(path)) as stage:
        report = export_to_stage(
            stage,
            module,
            [args, *check_args],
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
        )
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
    pack_tokens: bool | Literal["if possible"],
) -> Report:
    """Traces the first example, and checks on all."""
    if pack_tokens and not fused:
        raise ValueError("pack_tokens came with fused=False, and it needs the ortops ops")
    working = inference_copy(module)
    examples = [tracing.Example.of(working, given) for given in examples]
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = tracing.in_signature_order(working, dynamic_shapes)
    report = Report(stage.destination)

    with step(f"tracing {type(working).__name__}", verbose), tracing.exporting(working):
        program = tracing.trace(swap_modules(working) if fused else working, examples[0], dynamic_shapes)
        program, report.left = fusion.rewrite(program, fused)
        try:
            padding = packing.rewrite(program) if pack_tokens else None
        except packing.NotPackableError as error:
            if pack_tokens != "if possible":
                raise
            padding = None
            report.left.append(Left("(the top module)", type(module).__name__, str(error)))
    names = tracing.output_names(program, output_names)
    with step("translating to ONNX", verbose), tracing.exporting(working):
        model = translate(program, dynamic_shapes, input_names, names, opset)
    with step("writing", verbose):
        report.count_nodes(stage.save(model, external_data, inline=not fused))
    if check:
        with step("checking against eager torch", verbose):
            cases = variation.cases(program, examples, lambda x: parity.run_eager(inference_copy(module), x))
            parity.check(stage.model, program, cases, names, tolerance, report, padding=padding)
    return report
