"""The error of a traced model's outputs, before it is quantised and after."""

from collections.abc import Callable, Sequence

import torch
from torch.export import ExportedProgram

from ortops.export.quantization.program import run
from ortops.export.quantization.samples import Samples
from ortops.export.traced.fusion.packing import Padding
from ortops.export.traced.tracing import Example, tensors_in
from ortops.export.verify import parity
from ortops.report import Change, Report

_MOST_EXAMPLES = 16


class OutputErrors:
    """Made while the program is still in floats. Errors are relative to eager torch, as in the check."""

    def __init__(
        self,
        reference: parity.Reference,
        program: ExportedProgram,
        samples: Samples,
        names: Sequence[str],
        padding: Padding | None,
    ) -> None:
        self._examples = [Example.of(reference.module, given) for given in samples.held_out[:_MOST_EXAMPLES]]
        self._names, self._padding = names, padding
        self._sample = samples.describe(len(self._examples), "example")
        found = self._joined(
            lambda example: tensors_in(run(torch.fx.Interpreter(program.graph_module), program, example))[
                -len(names) :
            ]
        )
        self._expected = self._joined(lambda example: tensors_in(reference.run(example)))
        self._before = list(map(parity.relative_error, found, self._expected))

    def _joined(self, outputs_for: Callable[[Example], list[torch.Tensor]]) -> list[torch.Tensor]:
        """Each output, over all examples."""
        results = [outputs_for(example) for example in self._examples]
        if padding := self._padding:
            results = [padding.cleared(ys, x.leaves()) for ys, x in zip(results, self._examples, strict=True)]
        return [torch.cat([y.flatten().cpu() for y in ys]) for ys in zip(*results, strict=True)]

    def measure(self, run_file: Callable[[Example], list[torch.Tensor]], report: Report) -> None:
        after = map(parity.relative_error, self._joined(run_file), self._expected)
        for name, before, error in zip(self._names, self._before, after, strict=False):
            report.quality[f"error of {name}"] = Change(before, error, self._sample)
