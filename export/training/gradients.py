"""`export_gradients`: a module's loss and gradients as one ONNX graph."""

import functools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ortops.distributed.mesh import Mesh
from ortops.export.traced import fusion, onnx_rewrites, ranges, tracing
from ortops.export.traced.models import working_copy
from ortops.export.traced.tracing import Example
from ortops.export.traced.translation import translate
from ortops.export.training.custom_gradients import keeping_backward_passes
from ortops.export.training.joint import Joint
from ortops.export.training.objective import Objective
from ortops.export.verify import parity, variation
from ortops.formats import GRADIENT_SUFFIX
from ortops.formats.saving import staged
from ortops.optimizer.nodes import is_used
from ortops.progress import step
from ortops.report import Report
from ortops.runtime.fitness import Needs
from ortops.verify.parity import Kind

_NOISE_SHARE = 1e-4  # of the usual gradients, below which an example's are only what fp32 sums leave of zero
_FP16_ADVICE = "if the gradients are small enough to underflow in fp16, scale the loss up or use bf16"


def export_gradients(
    module: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    with_results: bool = True,
    store_parameters: bool = True,
    mesh: Mesh | None = None,
    loss_group: str = "dp",
    opset: int | None = None,
    external_data: bool | None = None,
    check: bool = True,
    tolerance: float | None = None,
    verbose: bool = True,
) -> Report:
    """Exports a module's forward and backward pass, in the mode that it is in, onto the ortops ops.

    The loss is the first tensor that the module returns, or `loss(result)`. The outputs are "loss", the
    module's other results, and NAME.grad for each input and parameter that requires a gradient. Those
    parameters are optional inputs under their names, so that a run can take new values.

    Two options save GPU memory. `with_results=False` leaves out the module's other results, such as logits.
    With `store_parameters=False` those parameters are required inputs, and a session holds no copy of them.

    With `mesh`, the module and `args` are one rank's. The loss becomes the mean over the data-parallel ranks,
    or with `loss_group="all"` over all, and the gradients are those of that mean.

    The other arguments are as in `to_onnx`.
    """
    objective = Objective(loss, mesh or Mesh(rank=0), loss_group, with_results)
    if check and objective.mesh.size > 1 and repr(Mesh.connected) != repr(mesh):
        raise RuntimeError(f"the check runs on all ranks together: connect {mesh}, or pass check=False")
    working = working_copy(module)
    example = Example.of(working, args)
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = tracing.in_signature_order(working, dynamic_shapes)
    parameters = {name: value for name, value in working.named_parameters() if value.requires_grad}

    with staged(Path(path)) as stage:
        report = Report(stage.destination)
        with step(f"tracing {type(working).__name__}", verbose):
            traced = _trace_forward(working, example, dynamic_shapes)
            # All ranks must run as many examples, whatever their own sizes are.
            is_alone = objective.mesh.size == 1
            variations = variation.Variations(traced, module, [example], far=is_alone)
            with tracing.exporting(working):
                forward, report.left = fusion.rewrite(traced, fused=True, differentiable=True)
        inputs = _inputs(forward, example, input_names, parameters)

        def flat(example: Example) -> Example:
            values = [*tracing.graph_inputs(forward, example.leaves()), *parameters.values()]
            return Example((pytree.tree_map_only(Tensor, Tensor.detach, values),), {})

        axes = tracing.axes_of_inputs(forward, dynamic_shapes)
        axes = axes and ([*axes, *[None] * len(parameters)],)
        with step("differentiating", verbose), tracing.exporting(working):
            with ranges.recording_branches() as branches:
                joint = Joint(forward, inputs, parameters, objective)
            program = tracing.trace(joint, flat(example), axes)
        if check and (random := joint.random_ops()):
            raise ValueError(
                f"the module draws random numbers ({', '.join(sorted(random))}), so its gradients cannot be "
                "checked: call eval() on it, or pass check=False"
            )
        results = _result_names(forward, has_loss=not loss) if with_results else []
        input_names, names = [*inputs, *parameters], ["loss", *results, *joint.gradient_names]

        def with_plainer_masks(model: ir.Model) -> ir.Model:
            feeds = (dict(zip(input_names, flat(x).args[0], strict=True)) for x in variations.for_trials())
            return onnx_rewrites.simplify_masks(model, feeds)

        with step("translating to ONNX", verbose), tracing.exporting(working):
            model = translate(program, axes, input_names, names, opset, with_plainer_masks)
            branches |= tracing.conditions_in_terms_of(forward, program)
            tracing.narrow_ranges(forward, dynamic_shapes, branches)
            report.ranges = tracing.enforce_ranges(model.graph, forward)
        _store_parameters(model.graph, parameters, all_of_them=store_parameters)
        with step("writing", verbose):
            proto = stage.save(model, external_data, inline=False)
            report.count_nodes(proto)
            needs = Needs.of(proto)
            del proto  # it may hold the weights

        if check:
            with step("checking against eager torch", verbose):
                run = functools.partial(_run_eager, module, forward, inputs, objective)
                run_file = parity.open_file(stage.model, needs, program, report, input_names)
                dtypes = tracing.dtypes_in(program)
                advice = _FP16_ADVICE if torch.float16 in dtypes else ""
                parity.check(
                    parity.checker_for(report, dtypes, tolerance, quantised=False, advice=advice),
                    lambda example: run_file(flat(example)),
                    run,
                    forward,
                    variations,
                    names,
                    floors=_Floors(),
                )
    if verbose:
        print(report, file=sys.stderr)
    return report


def _trace_forward(module: nn.Module, example: Example, dynamic_shapes: Any) -> ExportedProgram:
    with (
        tracing.exporting(module),
        keeping_backward_passes(module) as calls,
        torch.enable_grad(),  # so that the trace records where the module turns gradients off
    ):
        program = tracing.trace(module, example, dynamic_shapes)
    program.graph_module.meta["ortops.calls"] = calls
    return program


def _inputs(
    program: ExportedProgram, example: Example, names: Sequence[str] | None, parameters: Mapping[str, Tensor]
) -> dict[str, bool]:
    """The graph's inputs by name, and whether each needs a gradient."""
    own = [node.name for node in tracing.graph_inputs(program, tracing.user_inputs(program))]
    if names and len(names) > len(own):
        raise ValueError(f"input_names has {len(names)} names, and the module takes {len(own)} tensors")
    chosen = [*(names or ()), *own[len(names or ()) :]]
    if twice := [name for name in chosen if name in parameters or chosen.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} names two of the inputs and parameters: pass other input_names")
    values = tracing.graph_inputs(program, example.leaves())
    return {name: isinstance(x, Tensor) and x.requires_grad for name, x in zip(chosen, values, strict=True)}


def _result_names(program: ExportedProgram, has_loss: bool) -> list[str]:
    """For the module's results other than its loss. A lone one without a key is "output"."""
    names = tracing.output_names(program, None)[has_loss:]
    return ["output"] if names == ["output_1"] else ["output" if name == "loss" else name for name in names]


def _store_parameters(graph: ir.Graph, parameters: Mapping[str, Tensor], all_of_them: bool) -> None:
    """Only now, so that nothing has been folded into them. A CUDA graph needs unused ones stored."""
    for value in graph.inputs:
        if value.name and value.name in parameters and (all_of_them or not is_used(value)):
            value.const_value = TorchTensor(parameters[value.name].detach(), value.name)
            graph.register_initializer(value)


class _Floors:
    """What is zero in theory, as the gradient of attention's key bias is, is rounding noise on both sides.

    So a gradient counts as at least a tenth of the root mean square of all, and the loss as at least 0.1.
    All may be zero, as q's and k's are for a lone token. Those of the user's example then give the scale.
    """

    def __init__(self) -> None:
        self._first_size = 0.0

    def __call__(self, results: Mapping[str, Tensor], kind: Kind) -> dict[str, float]:
        gradients = {name: x for name, x in results.items() if name.endswith(GRADIENT_SUFFIX)}
        norm = math.hypot(*(float(x.float().nan_to_num(0, 0, 0).norm()) for x in gradients.values()))
        size = norm / math.sqrt(max(sum(x.numel() for x in gradients.values()), 1))
        self._first_size = self._first_size or size
        if kind == "least" and size < _NOISE_SHARE * self._first_size:
            size = self._first_size
        return {"loss": 0.1} | dict.fromkeys(gradients, 0.1 * size)


def _run_eager(
    module: nn.Module,
    program: ExportedProgram,
    inputs: Mapping[str, bool],
    objective: Objective,
    example: Example,
) -> list[Tensor]:
    module, example = working_copy(module), example.cloned()
    values = dict(zip(inputs, tracing.graph_inputs(program, example.leaves()), strict=True))
    needed = {name: values[name].requires_grad_() for name in inputs if inputs[name]}
    parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN uses TF32 unasked
        results, gradients = objective.outputs(module(*example.args, **example.kwargs), needed, parameters)
    objective.check_ranks_agree(results[0])
    return [*results, *gradients.values()]
