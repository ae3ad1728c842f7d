"""The error of a traced model's outputs, before it is quantised and after."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.export import ExportedProgram

from ortops.export.quantization.layers import run
from ortops.export.quantization.samples import Samples
from ortops.export.traced.tracing import Example, tensors_in
from ortops.export.verify import parity
from ortops.report import Change, Report
from ortops.verify.difference import relative_error
from ortops.verify.parity import Outputs

_MOST_EXAMPLES = 16


class OutputErrors:
    """Made while the program is still in floats. Errors are relative to eager torch, as in the check."""

    def __init__(
        self, reference: parity.Reference, program: ExportedProgram, samples: Samples, names: Sequence[str]
    ) -> None:
        self._examples = [Example.of(reference.module, given) for given in samples.held_out[:_MOST_EXAMPLES]]
        self._names, self._sample = names, samples.describe(len(self._examples), "example")
        self._before = self._results(
            lambda example: tensors_in(run(torch.fx.Interpreter(program.graph_module), program, example))[
                -len(names) :
            ]
        )
        self._expected = self._results(lambda example: tensors_in(reference.run(example)))

    def _results(self, run_one: parity.Runner) -> list[Outputs]:
        return [
            dict(zip(self._names, map(parity.as_array, run_one(x)), strict=False)) for x in self._examples
        ]

    def measure(self, run_file: parity.Runner, report: Report, without_padding: parity.Clear | None) -> None:
        def joined(results: list[Outputs]) -> Outputs:
            """Each output, over all examples."""
            if without_padding:
                results = list(map(without_padding, results, self._examples))
            return {name: np.concatenate([ys[name].ravel() for ys in results]) for name in results[0]}

        before, after, expected = map(joined, (self._before, self._results(run_file), self._expected))
        for name, y in expected.items():
            errors = (relative_error(found[name], y) for found in (before, after))
            report.quality[f"error of {name}"] = Change(next(errors), next(errors), self._sample)
