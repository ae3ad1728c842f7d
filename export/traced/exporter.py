"""`to_onnx`: trace, fuse, quantise, translate, save, check."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from ortops.export.options import Options
from ortops.export.quantization import program_int4
from ortops.export.quantization.program import rewrite as quantise_program
from ortops.export.quantization.quality import OutputErrors
from ortops.export.quantization.samples import Samples, listed_examples
from ortops.export.quantization.settings import Quantization, require_quantised
from ortops.export.quantization.stand_ins import StandIn, run_in_floats
from ortops.export.traced import fusion, onnx_rewrites, tracing
from ortops.export.traced.models import inference_copy, swap_modules
from ortops.export.traced.models.hf_experts import adapt_experts
from ortops.export.traced.models.torch_nn import advice_for
from ortops.export.traced.translation import translate
from ortops.export.verify import parity, variation
from ortops.formats.saving import Stage, staged
from ortops.optimizer.padding import Padding
from ortops.progress import step
from ortops.report import Report
from ortops.runtime.fitness import Needs
from ortops.verify.parity import Outputs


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
    group_size: int | None = None,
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
    layer's input, in place of one for each token. "int4" rounds only the weights, with a scale and a zero
    point for every `group_size` inputs of a row: 32, 64 or 128, the default.
    """
    options = Options(
        quantization=Quantization.of(quantize, calibration, alpha, static_scales, keep, group_size),
        fused=fused,
        opset=opset,
        external_data=external_data,
        check=check,
        tolerance=tolerance,
        verbose=verbose,
        pack_tokens=bool(pack_tokens),
    )
    examples, samples = [args, *check_args], None
    if options.quantization:
        options.quantization.require_possible(inference_copy(module), fused)
        samples = Samples.split(examples if calibration is None else listed_examples(calibration))
    with staged(Path(path)) as stage:
        export = TracedExport(
            stage, module, examples, dynamic_shapes, options, input_names, output_names, samples=samples
        )
        export.quantize()
        export.write()
        if options.quantization:
            require_quantised(export.report)
        if check:
            export.verify()
    if verbose:
        print(export.report, file=sys.stderr)
    return export.report


class TracedExport:
    """The stages of a traced export, in their order."""

    settings = None  # it does not generate

    def __init__(
        self,
        stage: Stage,
        module: torch.nn.Module,
        examples: Sequence[Any],
        dynamic_shapes: Any,
        options: Options,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        *,
        samples: Samples | None = None,
        reference: parity.Reference | None = None,
        unread: Collection[str] = (),
    ) -> None:
        """Traces the first example, and fuses. The check runs all, against `reference` or else the module.

        `unread` has the outputs whose padding no caller reads, and which packing by default may change.
        """
        if options.pack_tokens and not options.fused:
            raise ValueError("pack_tokens needs the ortops ops: leave out fused=False")
        self._stage, self._module, self._options, self._samples = stage, module, options, samples
        self._working = working = inference_copy(module)
        examples = [tracing.Example.of(working, given) for given in examples]
        if isinstance(dynamic_shapes, Mapping):
            dynamic_shapes = tracing.in_signature_order(working, dynamic_shapes)
        self._dynamic_shapes, self._reference = dynamic_shapes, reference or parity.Reference(module)
        self._quality: OutputErrors | None = None
        self._stand_ins: dict[torch.fx.Node, StandIn] = {}
        self._padding: Padding | None = None
        self._blind: Padding | None = None
        self._unread = unread
        self.report = Report(stage.destination)

        with step(f"tracing {type(working).__name__}", options.verbose), tracing.exporting(working):
            adapt_experts(working)  # unless fused, the op's body stands for what torch cannot export
            traced = swap_modules(working) if options.fused else working
            program = tracing.trace(traced, examples[0], dynamic_shapes)
            self._variations = variation.Variations(program, module, examples, self._reference.refill)
            self._program, self.report.left = fusion.rewrite(program, options.fused)
        self._traced_dtypes = tracing.dtypes_in(self._program)
        self._input_names, self._output_names = input_names, tracing.output_names(self._program, output_names)

    def quantize(self) -> None:
        options, samples = self._options, self._samples
        if not (options.quantization and samples):
            return
        with step("calibrating and quantising", options.verbose), tracing.plain_inference():
            if options.check:
                self._quality = OutputErrors(self._reference, self._program, samples, self._output_names)
            examples = [tracing.Example.of(self._working, x) for x in samples.calibration]
            if options.quantization.is_weight_only:
                left, self._stand_ins = program_int4.rewrite(
                    self._program, self._working, options.quantization, examples
                )
            else:
                left = quantise_program(self._program, options.quantization, examples)
            self.report.left += left

    def _rewrite(self, model: ir.Model) -> ir.Model:
        self._input_names = [str(x.name) for x in model.graph.inputs]
        if self._options.fused:
            feeds = map(self._feed, self._variations.for_trials())
            model, self.report.left, self._padding, self._blind = onnx_rewrites.rewrite(
                model, feeds, self.report.left, self._options.pack_tokens, self._unread
            )
        return model

    def _feed(self, example: tracing.Example) -> dict[str, Any]:
        return dict(
            zip(self._input_names or (), tracing.graph_inputs(self._program, example.leaves()), strict=True)
        )

    def _clearing(self, padding: Padding | None) -> parity.Clear | None:
        def clear(outputs: Outputs, example: tracing.Example) -> Outputs:
            assert padding
            feed = {name: parity.as_array(torch.as_tensor(x)) for name, x in self._feed(example).items()}
            return padding.cleared(outputs, feed)

        return padding and clear

    def write(self) -> None:
        options, program = self._options, self._program
        with step("translating to ONNX", options.verbose), tracing.exporting(self._working):
            model = translate(
                program,
                self._dynamic_shapes,
                self._input_names,
                self._output_names,
                options.opset,
                self._rewrite,
            )
            self.report.ranges = tracing.enforce_ranges(model.graph, program)
        with step("writing", options.verbose):
            proto = self._stage.save(model, options.external_data, inline=not options.fused)
            self.report.count_nodes(proto)
            self._needs = Needs.of(proto)

    def verifier(self) -> Callable[[], object]:
        return self.verify

    def _check(
        self, report: Report, run_file: parity.Runner, run_source: Callable[[tracing.Example], Any]
    ) -> None:
        # Codes that stand for the reference's own weights add no error.
        dtypes = [
            *(self._traced_dtypes if self._stand_ins else tracing.dtypes_in(self._program)),
            self._reference.dtype,
        ]
        is_coarse = bool(self._samples) and not self._stand_ins
        parity.check(
            parity.checker_for(report, dtypes, self._options.tolerance, is_coarse, advice_for(self._module)),
            run_file,
            run_source,
            self._program,
            self._variations,
            self._output_names,
            without_padding=self._clearing(self._padding),
            without_blind=self._clearing(self._blind),
        )

    def _dequantised(self, example: tracing.Example) -> list[torch.Tensor]:
        self._reference.run(example)  # which fails on a made-up example that does not suit the model
        return run_in_floats(self._program, self._stand_ins, example, dequantised=True)

    def verify(self) -> parity.Runner:
        """Gives what runs the file."""
        with step("checking against eager torch", self._options.verbose):
            run_file = parity.open_file(self._stage.model, self._needs, self._program, self.report)
            if self._stand_ins:
                unrounded = functools.partial(
                    run_in_floats, self._program, self._stand_ins, dequantised=False
                )
                self._check(copy.deepcopy(self.report), unrounded, self._reference.run)
            self._check(self.report, run_file, self._dequantised if self._stand_ins else self._reference.run)
            if self._quality:
                self._quality.measure(run_file, self.report, self._clearing(self._padding))
        return run_file
