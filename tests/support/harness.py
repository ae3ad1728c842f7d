"""Exports an op once, with dynamic shapes, and runs it in each of its forms."""

import re
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper

import ortops
from ortops import _C
from ortops.export import export_gradients, functional
from ortops.runtime import arrays, environment
from ortops.runtime.binding import run_bound
from ortops.runtime.environment import CPU, CUDA
from tests.support import cases, gradient_cases, quant_cases


def gpu_problems():
    """What keeps sessions or torch off the GPU."""
    return environment.cuda_problems() or ([] if torch.cuda.is_available() else ["this torch has no CUDA"])


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


# "cpu" and "cuda" are sessions with the library, and "body" is a stock session without it.
DEVICES = ["cpu", on_gpu("cuda")]
KERNEL_BACKENDS = [*DEVICES, "eager-cpu", on_gpu("eager-cuda")]
BACKENDS = [*KERNEL_BACKENDS, "body-cpu", on_gpu("body-cuda")]
PROVIDERS = {"cpu": CPU, "cuda": CUDA}

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_kernel = pytest.mark.parametrize("backend", KERNEL_BACKENDS)
each_eager = pytest.mark.parametrize("backend", ["eager-cpu", on_gpu("eager-cuda")])
each_device = pytest.mark.parametrize("device", DEVICES)
each_float = pytest.mark.parametrize("dtype", cases.FLOATS, ids=arrays.dtype_name)
each_code = pytest.mark.parametrize("code", quant_cases.CODES, ids=arrays.dtype_name)
both_gpu_paths = pytest.mark.usefixtures("gpu_path")


def kernels_of(run):
    """The names of the GPU kernels that a call launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def has_sm90_kernels():
    return torch.cuda.get_device_capability() == (9, 0) and "90a" in _C.describe_platform().architectures


def has_fp8_gemms():
    """The GPU has them, and so does the code that was built for it."""
    major, minor = torch.cuda.get_device_capability()
    built = map(int, re.findall(r"\d+", _C.describe_platform().architectures))
    return any(89 <= architecture <= 10 * major + minor for architecture in built)


def unaligned(x):
    """A copy that starts one element past an aligned address."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


class Call(torch.nn.Module):
    """A module that passes its inputs, by name, to one function."""

    def __init__(self, op, names, options):
        super().__init__()
        self.function, self.names, self.options = getattr(functional, op), list(names), options
        self.eval()

    def forward(self, *tensors):
        return self.function(**dict(zip(self.names, tensors, strict=True)), **self.options)


def parsed(signature, body):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}").SerializeToString()


def open_session(model, device, **options):
    """A session in which every ai.ortops node is proved to run on the device's provider."""
    session = ortops.InferenceSession(model, [PROVIDERS[device]], **options)
    ours = {provider for provider, counts in session.placement().items() if any("::" in op for op in counts)}
    assert ours == {PROVIDERS[device]}
    return session


def run_stock(model, inputs, device="cpu"):
    """Runs a model on ONNX Runtime without the library."""
    session = model if isinstance(model, ort.InferenceSession) else open_stock(model, device)
    buffers = {name: arrays.Buffer.of(tensor.cpu()) for name, tensor in inputs.items()}
    outputs = run_bound(session, buffers, [entry.name for entry in session.get_outputs()], None, None)
    return arrays.Caller(buffers.values()).copies_of(outputs)


def open_stock(model, device):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(model, options, [(CUDA, {"use_tf32": 0}) if device == "cuda" else CPU])
    assert session.get_providers()[0] == PROVIDERS[device]
    return session


_models = {}


class Exported:
    """An op with fixed options, dtypes and ranks. Only sizes of at least 2 in `example` stay dynamic."""

    def __init__(self, backend, op, example, **options):
        self.op, self.options = op, options
        self.form, _, self.device = backend.rpartition("-")
        self.module = Call(op, example, options)
        if self.form == "eager":
            return
        key = repr((op, options, [(name, tensor.dtype, tensor.shape) for name, tensor in example.items()]))
        if key not in _models:
            _models[key] = ortops.attach_bodies(self._export(example)).SerializeToString()
        self.model = _models[key]
        self.session = (open_stock if self.form == "body" else open_session)(self.model, self.device)

    def _export(self, example):
        axes = tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in example.values())
        program = torch.onnx.export(
            self.module,
            tuple(example.values()),
            dynamic_shapes=(axes,),
            input_names=list(example),
            verbose=False,
        )
        assert [node.domain for node in program.model.graph].count(_C.DOMAIN) == 1
        return program.model_proto

    def __call__(self, inputs):
        if self.form == "body":
            return run_stock(self.session, inputs)
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        outputs = (
            cases.as_list(self.module(*inputs.values())) if self.form else self.session.run(None, inputs)
        )
        assert all(output.device.type == self.device for output in outputs)
        return [output.cpu() for output in outputs]

    def check(self, inputs):
        """Runs the inputs, holds the outputs to float64, and returns them."""
        outputs = self(inputs)
        # Large references are faster on a GPU. Small ones are not, least of all under a sanitizer.
        place = self.device if sum(tensor.numel() for tensor in inputs.values()) > 2**23 else "cpu"
        inputs = {name: tensor.to(place) for name, tensor in inputs.items()}
        try:
            # Stock ORT adds up a long row in one chain, where the kernels use a tree or doubles.
            cases.assert_matches(
                self.op, inputs, outputs, slack=8 if self.form == "body" else 1, **self.options
            )
        except AssertionError as error:
            error.add_note(f"shapes: { {name: list(tensor.shape) for name, tensor in inputs.items()} }")
            raise
        return outputs


class _Weighted(torch.nn.Module):
    """Takes an op's inputs and then its outputs' gradients, and gives a loss that has those."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, tensors):
        count = len(self.call.names)
        outputs = cases.as_list(self.call(*tensors[:count]))
        terms = [y.float() * dy.float() for y, dy in zip(outputs, tensors[count:], strict=True)]
        # Without keepdim, ORT's CUDA provider refuses to sum an empty tensor.
        return sum(term.sum(list(range(term.ndim)), keepdim=True).reshape(()) for term in terms)


class Differentiated:
    """An op's gradients under random upstream ones: from autograd, or from an exported graph in a session."""

    def __init__(self, backend, op, example, dynamic=True, **options):
        self.op, self.options, self.session = op, options, None
        form, _, self.device = backend.rpartition("-")
        self.names = gradient_cases.differentiable(example)
        if form == "eager":
            return
        feed = self._feed(example, self.upstream_for(example))
        tensors = [x.detach().requires_grad_(name in self.names) for name, x in feed.items()]
        axes = ([dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors],) if dynamic else None
        module = _Weighted(Call(op, example, options))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "gradients.onnx")
            export_gradients(module, (tensors,), path, axes, list(feed), check=False, verbose=False)
            self.session = open_session(path, self.device)

    @staticmethod
    def _feed(inputs, upstream):
        return inputs | {f"upstream{i}": dy for i, dy in enumerate(upstream)}

    def upstream_for(self, inputs):
        shapes = getattr(functional, self.op)(
            **{name: x.to("meta") for name, x in inputs.items()}, **self.options
        )
        return [torch.randn(y.shape).to(y.dtype) for y in cases.as_list(shapes)]

    def __call__(self, inputs, upstream):
        inputs = {name: x.to(self.device) for name, x in inputs.items()}
        upstream = [dy.to(self.device) for dy in upstream]
        if self.session:
            found = self.session.run([f"{name}.grad" for name in self.names], self._feed(inputs, upstream))
            return dict(zip(self.names, found, strict=True))
        return gradient_cases.gradients_of(getattr(functional, self.op), inputs, upstream, **self.options)

    def check(self, inputs, upstream=None):
        """Holds the gradients to float64, and returns them."""
        upstream = upstream or self.upstream_for(inputs)
        gradients = self(inputs, upstream)
        place = self.device if sum(x.numel() for x in inputs.values()) > 2**22 else "cpu"
        inputs, upstream = (
            {name: x.to(place) for name, x in inputs.items()},
            [dy.to(place) for dy in upstream],
        )
        try:
            self.errors = gradient_cases.assert_gradients(
                self.op, inputs, upstream, gradients, **self.options
            )
        except AssertionError as error:
            error.add_note(f"shapes: { {name: list(x.shape) for name, x in inputs.items()} }")
            raise
        return {name: x.cpu() for name, x in gradients.items()}


def node_model(op_type, inputs, outputs, domain=_C.DOMAIN, **attributes):
    """One hand-built node. `inputs` and `outputs` map names to dtypes, with None for an omitted one."""

    def declared(named):
        return [
            helper.make_tensor_value_info(n, arrays.onnx_type(dtype), None)
            for n, dtype in named.items()
            if dtype
        ]

    def names(named):
        return [name if dtype else "" for name, dtype in named.items()]

    node = helper.make_node(op_type, names(inputs), names(outputs), domain=domain, **attributes)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_C.DOMAIN, 1)]
    graph = helper.make_graph([node], op_type, declared(inputs), declared(outputs))
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


class Direct:
    """An op on any backend, through a hand-built node, which is much quicker to make than an export."""

    def __init__(self, backend, op, op_type, output_types, target_type=None, **attributes):
        self.target_type = target_type
        self.op, self.op_type, self.output_types, self.attributes = op, op_type, output_types, attributes
        self.form, _, self.device = backend.rpartition("-")
        self.sessions = {}

    def session_for(self, inputs):
        types = {e.name: getattr(inputs.get(e.name), "dtype", None) for e in _C.OPS[self.op_type].inputs}
        key = repr(types)
        if key not in self.sessions:
            outputs = dict(
                zip((e.name for e in _C.OPS[self.op_type].outputs), self.output_types, strict=True)
            )
            model = ortops.attach_bodies(node_model(self.op_type, types, outputs, **self.attributes))
            self.sessions[key] = (open_stock if self.form else open_session)(
                model.SerializeToString(), self.device
            )
        return self.sessions[key]

    def __call__(self, inputs):
        options = {"dtype": self.target_type} if self.target_type else {}
        if options and self.form != "eager":
            inputs = inputs | {"target_type": torch.zeros((), dtype=self.target_type)}
        if self.form == "body":
            return run_stock(self.session_for(inputs), inputs)
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        if self.form:
            outputs = cases.as_list(getattr(functional, self.op)(**inputs, **self.attributes, **options))
        else:
            outputs = self.session_for(inputs).run(None, inputs)
        return [output.cpu() for output in outputs]


def op_types(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
