"""Runs through ORT's I/O binding, which takes every dtype from any device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnxruntime as ort

from ortops import _C
from ortops.runtime.arrays import Buffer
from ortops.runtime.capturing import device_wait


def _changing(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def change(binding: "ReplayedBinding", *args: Any, **kwargs: Any) -> None:
        binding.forget()
        method(binding, *args, **kwargs)

    return change


class ReplayedBinding(ort.IOBinding):  # type: ignore[misc]
    """Has a CUDA graph, which holds its buffers' addresses, for as long as those stay the same."""

    has_run = False
    graph: _C.CudaGraph | None = None
    group_changes = 0  # a graph holds its communicators too

    def forget(self) -> None:
        self.has_run, self.graph = False, None

    bind_cpu_input = _changing(ort.IOBinding.bind_cpu_input)
    bind_input = _changing(ort.IOBinding.bind_input)
    bind_ortvalue_input = _changing(ort.IOBinding.bind_ortvalue_input)
    bind_output = _changing(ort.IOBinding.bind_output)
    bind_ortvalue_output = _changing(ort.IOBinding.bind_ortvalue_output)
    clear_binding_inputs = _changing(ort.IOBinding.clear_binding_inputs)
    clear_binding_outputs = _changing(ort.IOBinding.clear_binding_outputs)


def _device(gpu: int | None) -> tuple[str, int]:
    return ("cpu", 0) if gpu is None else ("cuda", gpu)


def bind(binding: ort.IOBinding, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
    for bind_one, buffers in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, buffer in buffers.items():
            bind_one(name, *_device(buffer.gpu), buffer.onnx_type, buffer.shape, buffer.address)


def run_bound(
    session: ort.InferenceSession,
    inputs: Mapping[str, Buffer],
    output_names: Sequence[str],
    output_gpu: int | None,
    options: ort.RunOptions | None,
) -> list[Buffer]:
    """One run, with outputs that ORT allocates."""
    binding = session.io_binding()
    bind(binding, inputs, {})
    distinct_names = list(dict.fromkeys(output_names))
    for name in distinct_names:
        binding.bind_output(name, *_device(output_gpu))
    if any(buffer.gpu is None for buffer in inputs.values()):
        with device_wait():
            binding.synchronize_inputs()  # the copies to the device are not on the run's stream
    session.run_with_iobinding(binding, options)
    outputs = dict(zip(distinct_names, binding.get_outputs(), strict=True))
    return [Buffer.of_ort_value(outputs[name], output_gpu) for name in output_names]
