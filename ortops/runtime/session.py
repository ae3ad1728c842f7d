"""An ONNX Runtime session with the ortops kernels, torch tensors and CUDA graphs."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from ortops import _C, formats
from ortops.formats import guards, inspection
from ortops.runtime import arrays, environment, fitness, training_memory
from ortops.runtime.binding import ReplayedBinding, run_bound
from ortops.runtime.capturing import close_between_captures, device_wait
from ortops.runtime.cuda_graph import CudaGraphs, skips_graphs
from ortops.runtime.environment import CPU, CUDA
from ortops.runtime.library import library_path

Provider = str | tuple[str, Mapping[str, Any]]

_FATAL_ONLY = 4
_LOAD_ERRORS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.InvalidProtobuf,
    errors.NoSuchFile,
    errors.RuntimeException,
)
_OUT_OF_MEMORY = re.compile("Failed to allocate memory|out of memory|Available memory of")


def choose_providers(providers: Sequence[Provider] | None, cuda_graph: bool) -> dict[str, dict[str, Any]]:
    if providers is None:
        providers = [CUDA if cuda_graph or environment.defaults_to_cuda() else CPU]
    if isinstance(providers, str) or not providers:
        raise ValueError(f"providers is {providers!r}, expected a list such as [{CUDA!r}]")
    chosen = {entry[0]: dict(entry[1]) for entry in ((e, {}) if isinstance(e, str) else e for e in providers)}
    if unknown := [name for name in chosen if name not in (CUDA, *ort.get_available_providers())]:
        raise ValueError(f"providers has {unknown}, expected some of {ort.get_available_providers()}")
    if CUDA in chosen:
        if problems := environment.cuda_problems(int(chosen[CUDA].get("device_id", 0))):
            raise RuntimeError(f"CUDA was asked for, but {'; also, '.join(problems)}")
        if str(chosen[CUDA].get("enable_cuda_graph", 0)) in ("1", "True", "true") and not cuda_graph:
            raise ValueError(
                "the provider option enable_cuda_graph needs fixed buffers: pass cuda_graph=True"
            )
        chosen[CUDA].setdefault("use_tf32", 0)  # fp32 means fp32, in stock nodes too
    elif cuda_graph:
        raise ValueError(f"cuda_graph=True needs {CUDA}, and providers has {list(chosen)}")
    return chosen


def quiet_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # or ORT prints each error as well as raising it
    return options


def set_weights_folder(options: ort.SessionOptions, folder: Path | str) -> None:
    """For a model that is given as bytes."""
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))


def _name_of(model: Path | bytes) -> str:
    return "the model" if isinstance(model, bytes) else str(model)


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """An `onnxruntime.InferenceSession` with the ai.ortops kernels registered.

    `path` is an ONNX file, an export folder, or a serialised model. With `providers=None` the session takes
    CUDA where that works, and else the CPU with a notice. It never leaves a provider that was asked for.

    `cuda_graph=True` captures a graph for each set of input shapes, up to `max_graphs` of them.
    With `kernels=False` the library is not registered, and the nodes' bodies run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | bytes,
        providers: Sequence[Provider] | None = None,
        cuda_graph: bool = False,
        *,
        sess_options: ort.SessionOptions | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        max_graphs: int = 16,
        kernels: bool = True,
    ) -> None:
        if isinstance(providers, ort.SessionOptions):
            raise TypeError("the second argument is providers: pass SessionOptions as sess_options=")
        if provider_options is not None:
            if providers is None or len(providers) != len(provider_options):
                raise ValueError("provider_options needs one entry for each of providers")
            providers = list(zip(map(str, providers), provider_options, strict=True))
        model = path if isinstance(path, bytes) else formats.model_file(Path(path))
        chosen = choose_providers(providers, cuda_graph)
        options = sess_options or quiet_options()
        if (parsed := inspection.inspect(model, cuda_graph)) and training_memory.is_gradient_graph(parsed):
            training_memory.configure_arena(parsed, chosen.get(CUDA, {}))
            if sess_options is None:
                training_memory.configure_session(options)
        self._gpu = int(chosen[CUDA].get("device_id", 0)) if CUDA in chosen else None
        weights = None
        if parsed and self._gpu is not None:
            needs = fitness.Needs.of(parsed)
            runs_on_gpu = next(name for name in chosen if name in (CPU, CUDA)) == CUDA
            if kernels and runs_on_gpu and (refusal := needs.fp8_refusal(self._gpu)):
                raise RuntimeError(f"{_name_of(model)} cannot run here. {refusal}")
            weights = needs.weight_bytes
        del parsed  # it may hold the weights
        self._graphs = CudaGraphs(self._gpu or 0, max_graphs, chosen) if cuda_graph else None
        if kernels:
            options.register_custom_ops_library(library_path())
        with device_wait() if CUDA in chosen else nullcontext():  # as the provider starts
            self._load(model, chosen, options, weights)
            if CUDA in chosen:
                close_between_captures(self._sess)
        if cuda_graph:
            CudaGraphs.check(self)

        inputs = [*self.get_inputs(), *self.get_overridable_initializers()]
        self._input_types = {entry.name: arrays.declared_onnx_type(entry.type) for entry in inputs}
        self._required = [e.name for e in self.get_inputs() if not e.type.startswith("optional")]
        self._output_names = [entry.name for entry in self.get_outputs()]
        # ORT's own run() takes and gives only numpy's built-in dtypes.
        self._beyond_numpy = any(
            "bfloat16" in e.type or "float8" in e.type for e in (*inputs, *self.get_outputs())
        )

    def _load(
        self,
        model: Path | bytes,
        providers: dict[str, dict[str, Any]],
        options: ort.SessionOptions,
        weights: int | None,
    ) -> None:
        try:
            options.get_session_config_entry("session.record_ep_graph_assignment_info")
        except RuntimeError:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")

        name = _name_of(model)
        try:
            super().__init__(model, options, list(providers.items()), enable_fallback=0)
        except errors.NotImplemented as error:
            raise NotImplementedError(
                f"{name} has a node that {' and '.join(providers)} cannot run: {error}"
            ) from error
        except _LOAD_ERRORS as error:
            # ORT's releases word an empty file differently.
            if isinstance(error, errors.InvalidProtobuf) or re.search(
                "not have a graph|No graph", str(error)
            ):
                raise formats.not_onnx(name) from error
            if "cannot use the graph capture feature" in str(error):
                raise ValueError(
                    f"{name} cannot run with cuda_graph=True, as it has control flow, or nodes on the CPU "
                    "that exchange data with the GPU (see placement())"
                ) from error
            if self._gpu is not None and _OUT_OF_MEMORY.search(str(error)):
                limit = providers[CUDA].get("gpu_mem_limit")
                cause = f"gpu_mem_limit is {limit}, " if limit else ""
                raise RuntimeError(
                    f"{name} does not fit in memory: {cause}{fitness.out_of_memory_text(weights, self._gpu)}"
                ) from error
            raise ValueError(f"{name} does not load: {error}") from error
        if lost := [provider for provider in providers if provider not in self.get_providers()]:
            raise RuntimeError(
                f"{lost[0]} was asked for, but ONNX Runtime could not start it with {providers[lost[0]]}"
            )
        formats.check_version(self.get_modelmeta().custom_metadata_map.get(formats.VERSION_KEY, 1), name)

    @property
    def graph_count(self) -> int:
        """The sets of input shapes that have a CUDA graph."""
        return len(self._graphs or ())

    def placement(self) -> dict[str, Counter[str]]:
        """For each provider, how many nodes of each type it runs. Ours are named like "ai.ortops::Linear"."""
        placed: dict[str, Counter[str]] = {}
        for part in self.get_provider_graph_assignment_info():
            names = (
                f"{n.domain}::{n.op_type}" if n.domain == _C.DOMAIN else n.op_type for n in part.get_nodes()
            )
            placed.setdefault(part.ep_name, Counter()).update(names)
        return placed

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None = None,
    ) -> list[Any]:
        """numpy in, numpy out; torch in, torch out, on the GPU if an input is there."""
        self._check_request(output_names or (), input_feed)
        self.check_groups()
        try:
            return self._run(output_names, input_feed, run_options)
        except Exception as error:  # ORT's errors share no narrower base
            guards.explain(error)
            raise
        finally:
            self.check_groups()

    def io_binding(self) -> ort.IOBinding:
        return super().io_binding() if self._graphs is None else ReplayedBinding(self)

    def run_with_iobinding(self, iobinding: ort.IOBinding, run_options: ort.RunOptions | None = None) -> None:
        """With `cuda_graph=True`, a binding is captured at its second run, and anew after it has changed."""
        try:
            if self._graphs is None or skips_graphs(run_options):
                super().run_with_iobinding(iobinding, run_options)
            else:
                self._graphs.run_binding(self, iobinding, run_options)
        except Exception as error:  # ORT's errors share no narrower base
            guards.explain(error)
            raise

    def check_groups(self) -> None:
        """An all-reduce on a GPU fails after its node has returned, and by itself only leaves NaN."""
        failure = _C.group_failure()
        if failure and any(f"{_C.DOMAIN}::AllReduce" in nodes for nodes in self.placement().values()):
            raise RuntimeError(f"AllReduce: {failure}")

    def _run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: ort.RunOptions | None,
    ) -> list[Any]:
        if (
            self._graphs is None
            and not self._beyond_numpy
            and not any(map(arrays.is_torch, input_feed.values()))
        ):
            return list(super().run(output_names, input_feed, run_options))

        inputs = {name: self._buffer(name, value) for name, value in input_feed.items()}
        caller = arrays.Caller(inputs.values())
        output_names = output_names or self._output_names
        if self._graphs is not None:
            if run_options is not None:
                raise ValueError("run_options cannot be used with cuda_graph=True, which sets its own")
            return self._graphs.run(self, inputs, output_names, caller)
        caller.wait()
        if self._gpu is not None:
            _C.select_gpu(self._gpu)  # ORT copies bound inputs, and waits for them, on the thread's GPU
        return caller.copies_of(run_bound(self, inputs, output_names, caller.gpu, run_options))

    def _check_request(self, output_names: Sequence[str], input_feed: Mapping[str, Any]) -> None:
        if unknown := [name for name in output_names if name not in self._output_names]:
            raise ValueError(f"the model has no output {unknown}, only {self._output_names}")
        if not set(self._required) <= input_feed.keys() <= self._input_types.keys():
            raise ValueError(f"the inputs are {list(input_feed)}, expected {self._required}")
        for name, value in input_feed.items():
            expected = self._input_types[name]
            if expected and hasattr(value, "dtype") and arrays.onnx_type(value.dtype) != expected:
                raise TypeError(
                    f"the input {name} has dtype {arrays.dtype_name(value.dtype)}, "
                    f"expected {arrays.NUMPY_DTYPES[expected]}"
                )

    def _buffer(self, name: str, value: Any) -> arrays.Buffer:
        if isinstance(value, ort.OrtValue):
            return arrays.Buffer.of_ort_value(value, self._gpu if value.device_name() == "cuda" else None)
        if not arrays.is_torch(value):
            value = np.asarray(value, arrays.NUMPY_DTYPES.get(self._input_types[name] or 0))
        buffer = arrays.Buffer.of(value)
        if buffer.gpu not in (None, self._gpu):
            place = "the CPU" if self._gpu is None else f"cuda:{self._gpu}"
            raise ValueError(f"the input {name} is on cuda:{buffer.gpu}, and the session runs on {place}")
        return buffer
