"""Differentiates an exported program: one module that computes its forward and its backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from ortops.export.ops.torch_op import TorchOp, require_gradients
from ortops.export.traced.tracing import size_oblivious
from ortops.export.training import backward_fusion
from ortops.export.training.backward_forms import decompositions
from ortops.export.training.objective import Objective


class Joint(nn.Module):
    """Takes a list of the graph's inputs and then the parameters. Gives Objective.outputs, as one list.

    `inputs` says by name whether each needs a gradient. The program's other tensors are buffers here.
    """

    def __init__(
        self,
        program: ExportedProgram,
        inputs: Mapping[str, bool],
        parameters: Mapping[str, Tensor],
        objective: Objective,
    ) -> None:
        super().__init__()
        if changed := [
            s.target for s in program.graph_signature.output_specs if s.kind != OutputKind.USER_OUTPUT
        ]:
            raise ValueError(
                f"module: it writes to {changed[0]}, which a graph cannot: call eval() on that layer"
            )
        fakes, self._constant_names, arguments = self._sort_inputs(program, len(inputs), parameters)
        self.gradient_names: list[str] = []

        def both_passes(*flat: Any) -> list[Tensor]:
            given = dict(zip([*inputs, *parameters], flat, strict=False))
            leaves = program.graph_module(*(flat[x] if is_index else x for is_index, x in arguments))
            values, gradients = objective.outputs(
                pytree.tree_unflatten(leaves, program.call_spec.out_spec),
                {name: given[name] for name, needed in inputs.items() if needed},
                {name: given[name] for name in parameters},
            )
            self.gradient_names = list(gradients)
            return [*values, *gradients.values()]

        needed = [*inputs.values(), *[True] * len(parameters), *[False] * len(self._constant_names)]
        self.graph = _trace(both_passes, fakes, needed)

    def _sort_inputs(
        self, program: ExportedProgram, input_count: int, parameters: Mapping[str, Tensor]
    ) -> tuple[list[Any], list[str], list[tuple[bool, Any]]]:
        """Fake inputs, parameters and constants; the constants' names; and each argument's index or value."""
        stored = {**program.state_dict, **program.constants}
        # By identity, as tied parameters come once.
        index_of = {id(value): input_count + i for i, value in enumerate(parameters.values())}
        fakes: list[Any] = [None] * (input_count + len(parameters))
        constant_names, arguments, next_input = [], [], iter(range(input_count))
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if isinstance(spec.arg, ConstantArgument):
                arguments.append((False, spec.arg.value))
                continue
            index = (
                next(next_input)
                if spec.kind == InputKind.USER_INPUT
                else index_of.get(id(stored[spec.target]))
            )
            if index is None:
                index = len(fakes)
                fakes.append(None)
                constant_names.append(node.name)
                self.register_buffer(node.name, stored[spec.target].detach())
            fakes[index] = node.meta["val"]
            arguments.append((True, index))
        return fakes, constant_names, arguments

    def forward(self, given: Sequence[Any]) -> Any:
        return self.graph(*given, *(getattr(self, name) for name in self._constant_names))

    def random_ops(self) -> set[str]:
        """Those of torch, whose numbers ONNX Runtime would not repeat."""
        targets = (node.target for node in self.graph.graph.nodes)
        return {str(op) for op in targets if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())}


def _trace(function: Any, fakes: Sequence[Any], needs_gradient: Sequence[bool]) -> torch.fx.GraphModule:
    """On the program's own fake tensors, so that its dynamic sizes stay symbolic."""
    mode: Any = detect_fake_mode(fakes)
    # Attention that stayed standard must not become one of torch's fused kernels, which ONNX lacks.
    with (
        mode,
        size_oblivious(),
        enable_python_dispatcher(),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.autograd.set_multithreading_enabled(False),
    ):
        leaves = [
            x.detach().requires_grad_(needed) if isinstance(x, Tensor) else x
            for x, needed in zip(fakes, needs_gradient, strict=True)
        ]
        traced = make_fx(function, decompositions())(*leaves)
    # The trace holds the inner ops. Only their composites become nodes.
    for node in traced.graph.nodes:
        if node.target in TorchOp.by_kernel:
            node.target = TorchOp.by_kernel[node.target].overload
    traced.graph.eliminate_dead_code()
    require_gradients(traced.graph)
    backward_fusion.rewrite(traced.graph)
    traced.recompile()
    return traced
