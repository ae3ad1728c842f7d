"""Compares an export with eager torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ortops import environment, parity
from ortops.export.fusion.packing import Padding
from ortops.export.tracing import Example, dtypes_in, graph_inputs, plain_inference, tensors_in
from ortops.mesh import Mesh
from ortops.parity import ParityError, tolerance_for
from ortops.report import Report
from ortops.session import InferenceSession


@contextmanager
def advising(advice: str | None) -> Iterator[None]:
    try:
        yield
    except ParityError as error:
        if advice and not error.__cause__:  # which says that the file did not run at all
            error.args = (f"{error}: {advice}",)
        raise


def run_eager(module: torch.nn.Module, example: Example) -> Any:
    args, kwargs = example.cloned()
    with plain_inference(), torch.backends.cudnn.flags(enabled=False):  # cuDNN uses TF32 unasked
        return module(*args, **kwargs)


def relative_error(actual: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    ours, theirs = (x.detach().cpu().double().numpy() for x in (actual, expected))
    return parity.relative_error(ours, theirs, floor)


def _providers(report: Report) -> list[Any]:
    if Mesh.connected and "AllReduce" in report.fused:
        return Mesh.connected.providers
    return [(environment.CPU if environment.cuda_problems() else environment.CUDA, {})]


def _runner(
    path: Path, program: ExportedProgram, report: Report, stored_inputs: int
) -> Callable[[Example], list[torch.Tensor]]:
    """Opens the file, and tells the report where it runs."""
    providers = _providers(report)
    report.checked_on = providers[0][0]
    try:
        session = InferenceSession(path, providers)
    except NotImplementedError:
        if report.checked_on != environment.CPU or torch.bfloat16 not in dtypes_in(program):
            raise
        report.checked_on = "the rewritten torch graph, not the file (ONNX Runtime needs a GPU for bf16)"
        return lambda example: tensors_in(run_eager(program.module(), example))

    def run(example: Example) -> list[torch.Tensor]:
        fed = graph_inputs(program, example.leaves())
        names = (entry.name for entry in session.get_inputs())
        feed = {
            name: torch.as_tensor(leaf).cpu()
            for name, leaf in zip(names, fed[: len(fed) - stored_inputs], strict=True)
        }
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return run


def check(
    path: Path,
    program: ExportedProgram,
    cases: Iterable[tuple[Example, Any]],
    output_names: Sequence[str],
    tolerance: float | None,
    report: Report,
    floors: Callable[[Mapping[str, torch.Tensor]], Mapping[str, float]] = lambda _: {},
    stored_inputs: int = 0,
    padding: Padding | None = None,
) -> Callable[[Example], list[torch.Tensor]]:
    """Runs the file on each example, and records its errors against that example's eager result.

    `floors` takes that result by name, and gives `relative_error`'s floor for some outputs.
    The last `stored_inputs` are not fed, so that the file's own values for them are checked.
    Results at `padding` do not count. Gives what runs the file, for further examples.
    """
    if tolerance is None:
        tolerance = tolerance_for(dtypes_in(program))
    run = _runner(path, program, report, stored_inputs)
    for example, eager in cases:
        shapes = [list(tensor.shape) for tensor in tensors_in(tuple(example))]
        try:
            actual = run(example)
        except Exception as failure:
            raise ParityError(
                f"the export fails on inputs of the shapes {shapes}, and nothing was written: {failure}"
            ) from failure
        report.checked_examples += 1
        wanted = tensors_in(eager)
        if padding:
            actual, wanted = (padding.cleared(outputs, example.leaves()) for outputs in (actual, wanted))
        least = floors(dict(zip(output_names, wanted, strict=False)))
        for name, ours, expected in zip(output_names, actual, wanted, strict=False):
            error = relative_error(ours, expected, least.get(name, 0.0))
            if error > tolerance:
                raise ParityError(
                    f"the export's {name} {list(ours.shape)} differs from eager torch's "
                    f"{list(expected.shape)} by {error:.2g} (relative) on inputs of the shapes {shapes}, "
                    f"and the tolerance is {tolerance:g}; nothing was written"
                )
            report.errors[name] = max(error, report.errors.get(name, 0.0))
    return run
