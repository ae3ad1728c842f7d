"""Single ops on fixed buffers, around the runs of the model and of its draft head."""

import itertools
from collections.abc import Mapping, Sequence

from onnx import TensorProto, helper

from ortops import _C
from ortops.bodies import attach_bodies
from ortops.engine.device import Device
from ortops.engine.runs import Graph, Queued, Run
from ortops.runtime.arrays import Buffer


def _one_node(op: _C.Op, inputs: Mapping[str, int], outputs: Mapping[str, int], **attributes: int) -> bytes:
    """From the ONNX types of the inputs and outputs that it has."""
    declared = [
        [helper.make_tensor_value_info(name, kind, None) for name, kind in named.items()]
        for named in (inputs, outputs)
    ]
    given = [argument.name * (argument.name in inputs) for argument in op.inputs]
    node = helper.make_node(op.name, given, list(outputs), domain=_C.DOMAIN)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    graph = helper.make_graph([node], op.name, declared[0], declared[1])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return bytes(attach_bodies(model).SerializeToString())


class _Launch:
    """An op's kernel, on the sessions' stream. A session of its own would take 70 MB of GPU memory."""

    def __init__(
        self,
        device: Device,
        op: _C.Op,
        inputs: Mapping[str, Buffer],
        into: Mapping[str, Buffer],
        **attributes: int,
    ) -> None:
        self._device, self._op, self._inputs = device, op, inputs
        self._raw = [
            (x.address, x.onnx_type, x.shape) if (x := inputs.get(arg.name)) else None for arg in op.inputs
        ]
        self._attributes = [attributes.get(known.name, known.default) for known in op.attributes]
        self.outputs: Mapping[str, Buffer] = {
            arg.name: into.get(arg.name) or device.empty(plan[1], plan[0])
            for arg, plan in zip(op.outputs, op.check(self._raw, self._attributes), strict=True)
            if plan
        }
        self._memory = [self.outputs.get(arg.name) for arg in op.outputs]

    def queue(self) -> None:
        turns = itertools.count()

        def allocate(kind: int, shape: Sequence[int]) -> int:
            if (turn := next(turns)) >= len(self._memory):
                return self._device.scratch(("kernel", turn), shape, kind).address
            return buffer.address if (buffer := self._memory[turn]) else 0

        with self._device.lock:
            self._op.run(self._raw, self._attributes, allocate, self._device.gpu, self._device.stream)


class SingleOps:
    """Without `kernels`, an op's body runs in a session."""

    def __init__(self, device: Device, kernels: bool) -> None:
        self._device, self._kernels = device, kernels
        self._bodies: dict[str, Graph] = {}

    def __call__(
        self,
        name: str,
        inputs: Mapping[str, Buffer],
        into: Mapping[str, Buffer] | None = None,
        **attributes: int,
    ) -> Queued:
        """The outputs that are not in `into` get new buffers."""
        launch = _Launch(self._device, _C.OPS[name], inputs, into or {}, **attributes)
        if self._kernels:
            return launch
        types = [
            {key: buffer.onnx_type for key, buffer in named.items()} for named in (inputs, launch.outputs)
        ]
        if (key := repr((name, types, attributes))) not in self._bodies:
            model = _one_node(_C.OPS[name], types[0], types[1], **attributes)
            self._bodies[key] = Graph(self._device, model, kernels=False)
        return Run(self._bodies[key], inputs, launch.outputs)

    def take(self, values: Buffer, indices: Buffer, into: Buffer) -> Queued:
        """into[i] = values[indices[i]], for int32. TakeRows keeps the bits of its floats; -1 gives 0."""
        x, y = (
            each.part(0, [each.nbytes // 4, 1])._replace(onnx_type=TensorProto.FLOAT)
            for each in (values, into)
        )
        return self("TakeRows", {"x": x, "indices": indices}, {"y": y})
