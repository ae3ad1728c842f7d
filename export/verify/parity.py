"""Runs a traced export and eager torch, for the checker."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ortops.distributed.mesh import Mesh
from ortops.export.quantization.settings import ADVICE
from ortops.export.traced.models import inference_copy
from ortops.export.traced.tracing import Example, dtypes_in, graph_inputs, plain_inference, tensors_in
from ortops.export.verify import near_ties
from ortops.export.verify.validity import CheckedIndices, has_blind_query
from ortops.export.verify.variation import Variations
from ortops.report import Report
from ortops.runtime import environment, fitness
from ortops.runtime.session import InferenceSession
from ortops.verify import parity
from ortops.verify.parity import Checker, Kind, Outputs, ParityError

Runner = Callable[[Example], list[torch.Tensor]]
Clear = Callable[[Outputs, Example], Outputs]  # sets unspecified results to zero

_MOST_WIDENED_PARAMETERS = 2e9


class Reference(NamedTuple):
    """What a file is held to, where that is not just the module that was traced."""

    module: torch.nn.Module
    dtype: torch.dtype | None = None  # of its floating inputs
    refill: Callable[[Example], Example] = lambda example: example  # as in `Variations`

    @staticmethod
    def for_pretrained(
        model: torch.nn.Module, cast: torch.nn.Module, refill: Callable[[Example], Example]
    ) -> "Reference":
        """`cast` is the copy that is exported, which can only serve if it has lost nothing."""
        eager = widened(model) if _is_narrow(cast) else cast
        return Reference(eager, next(x.dtype for x in eager.parameters() if x.is_floating_point()), refill)

    def run(self, example: Example) -> Any:
        if self.dtype:
            example = Example(*pytree.tree_map_only(torch.Tensor, self._cast, tuple(example)))
        return run_eager(inference_copy(self.module), example)

    def _cast(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.dtype) if x.is_floating_point() else x


def _is_narrow(model: torch.nn.Module) -> bool:
    return any(x.is_floating_point() and x.itemsize < 4 for x in model.parameters())


def widened(model: torch.nn.Module) -> torch.nn.Module:
    """A copy of a Hugging Face model in fp32, if there is room: 16 bits round coarsely, and may overflow."""
    weights = list(model.parameters())
    count, device = sum(x.numel() for x in weights), weights[0].device
    has_room = count <= _MOST_WIDENED_PARAMETERS
    if device.type == "cuda":
        has_room = 8 * count + 4e9 < torch.cuda.mem_get_info(device)[0]  # for the file's weights too
    return inference_copy(model, torch.float32 if _is_narrow(model) and has_room else None)


def run_eager(module: torch.nn.Module, example: Example) -> Any:
    args, kwargs = example.cloned()
    with plain_inference(), torch.backends.cudnn.flags(enabled=False):  # cuDNN uses TF32 unasked
        return module(*args, **kwargs)


def as_array(x: torch.Tensor) -> Any:
    """numpy has no bf16 or fp8."""
    x = x.detach().cpu()
    return (x.float() if x.is_floating_point() and x.itemsize < 4 else x).numpy()


def checker_for(
    report: Report, dtypes: Iterable[object], tolerance: float | None, quantised: bool, advice: str = ""
) -> Checker:
    return Checker(
        report, "eager torch", dtypes, tolerance, quantised=quantised, advice=ADVICE if quantised else advice
    )


def _providers(needs: fitness.Needs, report: Report) -> list[Any]:
    if Mesh.connected and "AllReduce" in report.fused:
        return Mesh.connected.providers
    torch.cuda.empty_cache()
    return [(fitness.provider_for_check(needs), {})]


def open_file(
    path: Path,
    needs: fitness.Needs,
    program: ExportedProgram,
    report: Report,
    input_names: Sequence[str] = (),
) -> Runner:
    """Tells the report where it runs.

    `input_names` may have optional inputs too. Those are not fed, so that the file's own values are checked.
    The results of a mixture of experts are followed by its routers' scores.
    """
    providers = _providers(needs, report)
    report.checked_on = providers[0][0]
    try:
        with (
            near_ties.file_with_scores(path) if near_ties.has_experts(program) else nullcontext(path) as file
        ):
            session = InferenceSession(file, providers)
    except NotImplementedError:
        if report.checked_on != environment.CPU or torch.bfloat16 not in dtypes_in(program):
            raise
        report.checked_on = "the rewritten torch graph, not the file (ONNX Runtime needs a GPU for bf16)"
        return lambda example: near_ties.ScoreRecorder(program).results(example)

    def run(example: Example) -> list[torch.Tensor]:
        required = [entry.name for entry in session.get_inputs()]
        given = dict(zip(input_names or required, graph_inputs(program, example.leaves()), strict=True))
        feed = {name: torch.as_tensor(given[name]).cpu() for name in required}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return run


def check(
    checker: Checker,
    run_file: Runner,
    run_source: Callable[[Example], Any],
    program: ExportedProgram,
    variations: Variations,
    output_names: Sequence[str],
    *,
    floors: Callable[[Mapping[str, torch.Tensor], Kind], Mapping[str, float]] = lambda *_: {},
    without_padding: Clear | None = None,
    without_blind: Clear | None = None,
) -> None:
    """Holds the file to its source, on the user's examples and on made-up ones.

    `floors` takes the source's results by name and the example's kind, and gives the checker's. Padding does
    not count in a packed file, and in another only if no query is left without a key.
    """

    def compare(example: Example, eager: Any, kind: Kind, clear: Clear | None = without_padding) -> None:
        inputs = parity.shapes_of(example.leaves())
        with checker.running(inputs):
            if not variations.allows(example):  # the file refuses it too, but may not be what runs
                raise ValueError(
                    f"they are outside its range, which is {' and '.join(checker.report.ranges)}"
                )
            found = run_file(example)

        def hold_to(eager: Any) -> None:
            least = floors(dict(zip(output_names, wanted := tensors_in(eager), strict=False)), kind)
            named = (dict(zip(output_names, map(as_array, x), strict=False)) for x in (found, wanted))
            actual, expected = (clear(outputs, example) if clear else outputs for outputs in named)
            length = variations.longest_axis(example)
            checker.compare(inputs, actual, expected, kind=kind, floors=least, length=length)

        try:
            hold_to(eager)
        except ParityError:
            if not near_ties.has_experts(program):
                raise
            with near_ties.Following(found[len(output_names) :], dtypes_in(program)):
                eager = run_source(example)
            hold_to(eager)

    def tried(example: Example, kind: Kind) -> bool:
        """False if the source has no result for it: made-up values need not suit their sizes."""
        try:
            with CheckedIndices() if torch.cuda.is_initialized() else nullcontext():
                eager = run_source(example)
        except Exception:
            return False
        if any(x.is_floating_point() and x.float().isnan().any() for x in tensors_in(eager)):
            return False
        try:
            compare(example, eager, kind)
        except ParityError as error:
            if error.__cause__ or not has_blind_query(program, example):
                raise
            plain = variations.unpadded(example)
            return plain is not None and tried(plain, kind)
        return True

    for example in variations.given:
        eager = run_source(example)
        try:
            compare(example, eager, "usual")
        except ParityError as error:
            if error.__cause__ or not (without_blind and has_blind_query(program, example)):
                raise
            compare(example, eager, "usual", without_blind)
    if without_padding:  # a layer that mixes tokens in their order reads only the padding before them
        tried(variations.padded_on_the_left(), "usual")
    for kind, examples in variations.made_up(checker.report):
        any(tried(example, kind) for example in examples)
