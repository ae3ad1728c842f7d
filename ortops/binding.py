"""Runs through ORT's I/O binding: plainly, or as CUDA graphs."""

import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import onnxruntime as ort

from ortops.arrays import Buffer, Caller

_NO_GRAPH = -1


def _device(gpu: int | None) -> tuple[str, int]:
    return ("cpu", 0) if gpu is None else ("cuda", gpu)


def run_bound(
    session: ort.InferenceSession,
    inputs: Mapping[str, Buffer],
    output_names: Sequence[str],
    output_gpu: int | None,
    options: ort.RunOptions | None,
) -> list[Buffer]:
    """One run, with outputs that ORT allocates."""
    binding = session.io_binding()
    for name, buffer in inputs.items():
        binding.bind_input(name, *_device(buffer.gpu), buffer.onnx_type, buffer.shape, buffer.address)
    distinct_names = list(dict.fromkeys(output_names))
    for name in distinct_names:
        binding.bind_output(name, *_device(output_gpu))
    if any(buffer.gpu is None for buffer in inputs.values()):
        binding.synchronize_inputs()  # the copies to the device are not on the run's stream
    session.run_with_iobinding(binding, options)
    outputs = dict(zip(distinct_names, binding.get_outputs(), strict=True))
    return [Buffer.of_ort_value(outputs[name], output_gpu) for name in output_names]


def _graph_options(graph_id: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class _Graph(NamedTuple):
    inputs: list[Buffer]
    outputs: dict[str, Buffer]
    binding: ort.IOBinding
    options: ort.RunOptions


class CudaGraphs:
    """A session's graphs, one for each set of input shapes. A replay reads and writes fixed buffers."""

    def __init__(self, session: ort.InferenceSession, gpu: int, limit: int) -> None:
        ends = [*session.get_inputs(), *session.get_outputs()]
        places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        if on_host := [end.name for end, place in zip(ends, places, strict=True) if place.name != "Cuda"]:
            raise ValueError(
                f"cuda_graph=True needs every input and output on the GPU, and ONNX Runtime keeps {on_host} "
                "on the host (a shape, or an unused input), where a replay would not see new values"
            )
        self._gpu, self._limit = gpu, limit
        self._graphs: dict[object, _Graph] = {}
        self._past_limit = False
        self._lock = threading.Lock()
        # ORT captures anew in each thread that calls it. So it sees two at most: the one that made the
        # session, which pays for no hand-over, and one that serves all the others.
        self._home_thread = threading.get_ident()
        self._worker = ThreadPoolExecutor(1, "ortops-graph")

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self,
        session: ort.InferenceSession,
        inputs: Mapping[str, Buffer],
        output_names: Sequence[str],
        caller: Caller,
    ) -> list[Any]:
        inputs = dict(sorted(inputs.items()))
        key = tuple((name, buffer.shape) for name, buffer in inputs.items())
        with self._lock:
            if key not in self._graphs:
                caller.wait()
                # A run without a graph, which finds the outputs' shapes and any error before a capture does.
                names = [output.name for output in session.get_outputs()]
                found = self._call(run_bound, session, inputs, names, self._gpu, _graph_options(_NO_GRAPH))
                outputs = dict(zip(names, found, strict=True))
                if len(self._graphs) >= self._limit:
                    self._say_past_limit()
                    return caller.copies_of([outputs[name] for name in output_names])
                self._graphs[key] = self._prepare(session, inputs, outputs)
            graph = self._graphs[key]
            caller.copy(graph.inputs, list(inputs.values()))
            self._call(session.run_with_iobinding, graph.binding, graph.options)
            return caller.copies_of([graph.outputs[name] for name in output_names])

    def _call(self, function: Any, *arguments: Any) -> Any:
        if threading.get_ident() == self._home_thread:
            return function(*arguments)
        return self._worker.submit(function, *arguments).result()

    def _prepare(
        self, session: ort.InferenceSession, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> _Graph:
        def fixed_buffer(bind: Any, name: str, like: Buffer) -> Buffer:
            value = ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.onnx_type, "cuda", self._gpu)
            bind(name, value)
            return Buffer.of_ort_value(value, self._gpu)

        binding = session.io_binding()
        return _Graph(
            [fixed_buffer(binding.bind_ortvalue_input, name, like) for name, like in inputs.items()],
            {name: fixed_buffer(binding.bind_ortvalue_output, name, like) for name, like in outputs.items()},
            binding,
            _graph_options(len(self._graphs) + 1),  # 0 is left to callers of run_with_iobinding
        )

    def _say_past_limit(self) -> None:
        if not self._past_limit:
            logging.getLogger("ortops").warning(
                "ortops: the session has its %d CUDA graphs, so further input shapes run without one "
                "(pad to fewer shapes, or raise max_graphs)",
                self._limit,
            )
        self._past_limit = True
