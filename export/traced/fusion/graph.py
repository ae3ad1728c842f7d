"""Reading and editing an exported FX graph."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from ortops.export.ops.torch_op import TorchOp
from ortops.report import Left

aten = torch.ops.aten
_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER)  # which come first among a graph's inputs


def without_guards(program: ExportedProgram) -> ExportedProgram:
    """For another trace. It would run torch's guards, whose Python `min` and `max` decide by the example."""
    program._guards_code = []
    return program


def is_op(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def value(node: Any) -> Any:
    """A node's fake tensor, which has its dtype and symbolic shape."""
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For every input, and not only for the example."""
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def is_like(first: Any, second: Node) -> bool:
    """Whether it is a tensor of the other's dtype and shape."""
    is_alike = is_tensor(first) and value(first).dtype == value(second).dtype
    return is_alike and same_sizes(value(first).shape, value(second).shape)


def arguments(node: Any) -> dict[str, Any]:
    """A call's arguments by their names in its schema, with the defaults."""
    return {
        argument.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(node.target._schema.arguments)
    }


def set_arguments(node: Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple({**arguments(node), **changes}.values()), {}


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def both_orders(node: Any, target: Any) -> list[tuple[Any, Any]]:
    """The operands of a plain addition or product, each way round. Nothing for another node."""
    if not is_op(node, target) or arguments(node).get("alpha", 1) != 1:
        return []
    first, second = node.args[:2]
    return [(first, second), (second, first)]


def ancestors(node: Node) -> set[Node]:
    """With the node itself."""
    found, waiting = set(), [node]
    while waiting:
        if (source := waiting.pop()) not in found:
            found.add(source)
            waiting += source.all_input_nodes
    return found


def evaluate(node: Any, given: Mapping[Node, Any]) -> Any:
    """From the values of its ancestors that are placeholders."""
    if node in given:
        return given[node]
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: evaluate(source, given))
    return node.target(*args, **kwargs)


def module_of(node: Node) -> tuple[str, str]:
    """The path and the class name of the innermost module that made the node."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return path or "(the top module)", str(kind).rpartition(".")[2]


def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    """Stands for a detach that matters, so that no rewrite takes it for a copy and reads past it."""
    return x.detach()


class Rewriter:
    def __init__(self, program: ExportedProgram, differentiable: bool = False) -> None:
        self._program, self.differentiable = program, differentiable
        self._graph = program.graph
        self._fake_mode: Any = detect_fake_mode([value(node) for node in self._graph.nodes])
        signature = program.graph_signature
        self._weights = {*signature.inputs_to_parameters, *signature.inputs_to_buffers}
        self.left: list[Left] = []
        # These only guard the trace, and would count as users.
        for node in self.nodes(aten._assert_tensor_metadata.default):
            self._graph.erase_node(node)
        self._graph.eliminate_dead_code()
        self._inserted: dict[str, Node] = {}
        trained = self.trained_values() if differentiable else set()
        for node in self.nodes(aten.detach.default):
            if node in trained:
                node.target = _stop_gradient

    def nodes(self, *targets: Any) -> Iterator[Node]:
        """The calls of these ops, or of all, but for those that are erased meanwhile."""
        for node in list(self._graph.nodes):
            if node.op == "call_function" and (not targets or node.target in targets) and not node._erased:
                yield node

    def is_weight(self, node: Any) -> bool:
        """One that no run replaces."""
        return isinstance(node, Node) and node.name in self._weights and not self._is_trained_input(node)

    def _is_trained_input(self, node: Node) -> bool:
        return (
            self.differentiable and node.op == "placeholder" and is_tensor(node) and value(node).requires_grad
        )

    def trained_values(self) -> set[Node]:
        """Those that may need a gradient."""
        found: set[Node] = set()
        for node in self._graph.nodes:
            count = 0 if is_op(node, _stop_gradient) else 1 if is_op(node, aten.type_as.default) else None
            sources = node.all_input_nodes[:count]
            results = pytree.tree_leaves(value(node))
            has_floats = any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in results)
            if self._is_trained_input(node) or (has_floats and found.intersection(sources)):
                found.add(node)
        return found

    def constant(self, node: Any) -> torch.Tensor | None:
        """A buffer or a plain tensor that the module holds, and never writes."""
        signature = self._program.graph_signature
        targets = {**signature.inputs_to_buffers, **signature.inputs_to_lifted_tensor_constants}
        if (target := targets.get(str(node))) is None or target in signature.buffers_to_mutate.values():
            return None
        return {**self._program.constants, **self._program.state_dict}[target]  # type: ignore[no-any-return]

    def leave(self, node: Node, reason: str) -> None:
        self.left.append(Left(*module_of(node), reason))

    def insert(self, before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._fake_mode:
            result = target(*map_arg(args, value), **kwargs)
        with self._graph.inserting_before(before):
            node: Node = self._graph.call_function(target, args, kwargs)
        node.meta = {**before.meta, "val": result}
        return node

    def insert_once(self, before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """For what several layers may share."""
        key = repr((target, args, kwargs))
        known = self._inserted.get(key)
        if known is None or known._erased or not known < before:
            known = self._inserted[key] = self.insert(before, target, *args, **kwargs)
        return known

    def store(self, user: Node, name: str, tensor: torch.Tensor | None) -> Node | None:
        """A new buffer of the program, on the device of `user`'s first input."""
        if tensor is None:
            return None
        tensor = tensor.detach().to(value(user.args[0]).device)
        specs = self._program.graph_signature.input_specs
        index = next((i for i, spec in enumerate(specs) if spec.kind not in _WEIGHT_KINDS), len(specs))
        with self._graph.inserting_before(list(self._graph.nodes)[index]):
            node: Node = self._graph.placeholder(f"ortops_{name}_{len(specs)}")
        node.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        specs.insert(
            index, InputSpec(InputKind.BUFFER, TensorArgument(node.name), node.name, persistent=True)
        )
        self._program.state_dict[node.name] = tensor
        return node

    def update(self, node: Node, **changes: Any) -> None:
        """Changes arguments that have no bearing on the result's shape."""
        earlier = node.all_input_nodes
        set_arguments(node, **changes)
        for source in earlier:
            self.erase_unused(source)

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.erase_unused(old)

    def erase_unused(self, node: Node) -> None:
        """Erases the node, and whatever only it needed."""
        if node.op == "call_function" and not node.users and not node._erased:
            inputs = node.all_input_nodes
            self._graph.erase_node(node)
            for source in inputs:
                self.erase_unused(source)

    def accepts(self, old: Node, op: TorchOp, *args: Any) -> bool:
        """Whether the op can stand for a node. If the library refuses the call, the report says why."""
        try:
            dtype = op.describe(*map_arg(args, value))[0][0]
            if dtype != value(old).dtype:
                raise TypeError(f"its result is {value(old).dtype}, and its input {dtype}")
        except (TypeError, ValueError) as error:
            self.leave(old, str(error))
            return False
        return True

    def replace_with_op(self, old: Node, op: TorchOp, *args: Any) -> None:
        """Replaces a node by the op's first output, if it accepts the call."""
        if self.accepts(old, op, *args):
            new = self.insert(old, op.overload, *args)
            self.replace(old, new if is_tensor(new) else self.insert(old, operator.getitem, new, 0))

    def finish(self) -> None:
        for node in self.nodes(_stop_gradient):
            node.target = aten.detach.default
        outputs = self._graph.output_node().args[0]
        assert isinstance(outputs, tuple | list)
        for spec, output in zip(self._program.graph_signature.output_specs, outputs, strict=True):
            if isinstance(output, Node):
                spec.arg.name = output.name
        self._graph.lint()
        self._program.graph_module.recompile()
