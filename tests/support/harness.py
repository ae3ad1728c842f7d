"""The backends that tests run on, and sessions that are proved to run there."""

import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper

import ortops
from ortops import _C
from ortops.runtime import arrays, environment
from ortops.runtime.binding import run_bound
from ortops.runtime.environment import CPU, CUDA
from tests.support import cases, quant_cases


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
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=arrays.dtype_name)
each_q_dtype = pytest.mark.parametrize("q_dtype", quant_cases.Q_DTYPES, ids=arrays.dtype_name)
# A CPU takes each form in one dtype, and a GPU in all.
each_form = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param(
            name, dtype, marks=[pytest.mark.gpu] * ("cuda" in name), id=f"{name}-{arrays.dtype_name(dtype)}"
        )
        for form, on_cpu in (("", torch.float32), ("eager-", torch.bfloat16), ("body-", torch.float16))
        for name, dtype in [(f"{form}cpu", on_cpu), *((f"{form}cuda", dtype) for dtype in cases.FLOATS)]
    ],
)
# As `each_form`, with fewer sessions on a GPU, where they take longer to open than their kernels to run.
each_main_form = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param(
            name, dtype, marks=[pytest.mark.gpu] * ("cuda" in name), id=f"{name}-{arrays.dtype_name(dtype)}"
        )
        for name, dtype in [
            ("cpu", torch.float32),
            ("eager-cpu", torch.bfloat16),
            ("body-cpu", torch.float16),
            *(("eager-cuda", dtype) for dtype in cases.FLOATS),
            ("body-cuda", torch.bfloat16),
        ]
    ],
)
both_gpu_paths = pytest.mark.usefixtures("gpu_path")


def has_cuda_kernels(backend):
    return backend in ("cuda", "eager-cuda")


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
    return environment.fp8_problem() is None


def unaligned(x):
    """A copy that starts one element past an aligned address."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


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


def attributes_of(path, op_type, *names):
    """A list of their values for each such node."""
    nodes = (node for node in onnx.load(path).graph.node if node.op_type == op_type)
    return [[onnx.helper.get_node_attr_value(node, name) for name in names] for node in nodes]


def op_types(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]
