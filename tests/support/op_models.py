"""The ONNX model of an op's call, built directly: that takes a millisecond, and an export about a second.

test_exported_nodes.py holds these models to the exported ones. A gradient model takes the op's inputs and
then upstream0, upstream1 and so on, and gives NAME.grad for each input that has a gradient.
"""

from typing import NamedTuple

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch.utils._python_dispatch import TorchDispatchMode

import ortops
from ortops import _C
from ortops.export import functional
from ortops.export.ops.torch_op import TorchOp
from ortops.runtime import arrays
from tests.support import cases, gradient_cases

aten = torch.ops.aten
_ALIASES = aten.detach.default, aten.alias.default, aten.view.default


class OpCall(NamedTuple):
    """Of a function of `ortops.export.functional`, by name, or of any other."""

    op: object
    inputs: dict
    options: dict
    frozen: tuple = ()  # inputs that could have a gradient, and get none

    def trained(self):
        return [name for name in gradient_cases.differentiable(self.inputs) if name not in self.frozen]

    def run(self, inputs):
        function = getattr(functional, self.op) if isinstance(self.op, str) else self.op
        return cases.as_list(function(**inputs, **self.options))

    def meta_inputs(self):
        return {name: x.detach().to("meta") for name, x in self.inputs.items()}

    def meta_outputs(self):
        return self.run(self.meta_inputs())


def upstream_feed(upstream):
    return {f"upstream{index}": dy for index, dy in enumerate(upstream)}


class _Recorder(TorchDispatchMode):
    """Writes a node for each ortops kernel that is called on meta tensors."""

    def __init__(self, inputs):
        super().__init__()
        self.inputs, self.nodes, self.constants = inputs, [], []
        self.names = {x: name for name, x in inputs.items()}  # tensors hash by identity
        self.inapplicable = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in TorchOp.by_kernel:
            self._add_node(function, args, cases.as_list(result))
        elif function is aten.full.default:
            self.names[result] = self._constant(args[1], result.dtype, result.shape)
        elif function is aten._to_copy.default:
            self.names[result] = f"cast{len(self.nodes)}"
            to = arrays.onnx_type(result.dtype)
            self.nodes.append(helper.make_node("Cast", [self.names[args[0]]], [self.names[result]], to=to))
        elif function in _ALIASES and result.shape == args[0].shape:
            self.names[result] = self.names[args[0]]
        elif not (function is aten.new_empty.default and result.shape == (0,)):
            raise NotImplementedError(f"{function} cannot be built directly: export this call")
        return result

    def _constant(self, value, dtype, shape=()):
        array = np.full(shape, value, arrays.NUMPY_DTYPES[arrays.onnx_type(dtype)])
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def _input_name(self, value):
        if isinstance(value, torch.Tensor):
            return self.names[value]
        if isinstance(value, torch.dtype):
            return self._constant(0, value)
        return "" if value is None else self._constant(value, torch.int64)

    def _add_node(self, kernel, args, outputs):
        op = TorchOp.by_kernel[kernel]
        signature = op._op
        given = dict(zip((argument.name for argument in kernel._schema.arguments), args, strict=False))
        inputs = [self._input_name(given.get(known.name)) for known in signature.inputs]
        for known, y, (_, shape) in zip(signature.outputs, outputs, op.describe(*args), strict=True):
            self.names[y] = f"{signature.name}{len(self.nodes)}.{known.name}"
            if shape is None:
                self.inapplicable.add(self.names[y])
        attributes = {known.name: given[known.name] for known in signature.attributes}
        names = [self.names[y] for y in outputs]
        self.nodes.append(helper.make_node(signature.name, inputs, names, domain=_C.DOMAIN, **attributes))

    def model(self, outputs, with_ranks):
        """`outputs` maps names to recorded tensors."""
        for name, y in outputs.items():
            if self.names[y] in outputs:  # x and its residual have one gradient
                self.nodes.append(helper.make_node("Identity", [self.names[y]], [name]))
                continue
            for node in self.nodes:
                for values in (node.input, node.output):
                    values[:] = [name if value == self.names[y] else value for value in values]
            self.names[y] = name
        for node in self.nodes:
            node.output[:] = ["" if name in self.inapplicable else name for name in node.output]
            while not node.output[-1]:
                node.output.pop()

        def declared(name, x, has_rank):
            shape = [1 if size == 1 else f"{name}.{axis}" for axis, size in enumerate(x.shape)]
            return helper.make_tensor_value_info(name, arrays.onnx_type(x.dtype), shape if has_rank else None)

        graph = helper.make_graph(
            self.nodes,
            "direct",
            [declared(name, x, with_ranks) for name, x in self.inputs.items()],
            [declared(name, y, False) for name, y in outputs.items()],
            self.constants,
        )
        opsets = [helper.make_opsetid("", 20 if with_ranks else 23), helper.make_opsetid(_C.DOMAIN, 1)]
        return ortops.attach_bodies(helper.make_model(graph, ir_version=10, opset_imports=opsets))


def direct_model(call, with_ranks=True):
    """With ranks, it is declared as torch.onnx would: in opset 20, and with sizes of 1 fixed."""
    with _Recorder(inputs := call.meta_inputs()) as recorder:
        outputs = call.run(inputs)
    return recorder.model({f"output{index}": y for index, y in enumerate(outputs)}, with_ranks)


def direct_gradient_model(call):
    """The forward nodes, and the backward ones as autograd calls them."""
    inputs, upstream = call.meta_inputs(), call.meta_outputs()
    leaves = {f"{name}.grad": inputs[name].requires_grad_() for name in call.trained()}
    with _Recorder(inputs | upstream_feed(upstream)) as recorder, torch.enable_grad():
        gradients = torch.autograd.grad(call.run(inputs), list(leaves.values()), upstream)
    return recorder.model(dict(zip(leaves, gradients, strict=True)), with_ranks=True)
