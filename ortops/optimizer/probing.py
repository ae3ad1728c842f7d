"""Runs a source model, to learn each value's type and shape. Files rarely state them, and never all."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper, numpy_helper

from ortops.formats.inspection import walk_nodes
from ortops.optimizer.examples import Examples, Feed
from ortops.optimizer.nodes import is_used
from ortops.runtime import arrays
from ortops.runtime.session import InferenceSession, Provider, quiet_options, set_weights_folder

Shape = tuple[int, ...]

_NO_TENSORS = ("If", "Loop", "Scan", "ZipMap", "Optional", "SplitToSequence")  # or may give none
_TAG = "ortops.probe."


class Facts(NamedTuple):
    dtype: int
    shapes: tuple[Shape, ...]  # one for each trial

    def reshaped(self, change: Any) -> "Facts":
        return Facts(self.dtype, tuple(tuple(change(shape)) for shape in self.shapes))


def as_written() -> ort.SessionOptions:
    options = quiet_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _tensors(graph: ir.Graph) -> Iterator[ir.Value]:
    """Each result that is in use, or that has a part in the places of those that are."""
    others: set[ir.Value | None] = set()
    for node in graph:
        makes_sequence = node.op_type.startswith("Sequence") and node.op_type not in (
            "SequenceAt",
            "SequenceLength",
        )
        if (
            node.op_type in _NO_TENSORS
            or makes_sequence
            or (node.op_type == "Identity" and node.inputs[0] in others)
        ):
            others.update(node.outputs)
            continue
        yield from (y for y in node.outputs if is_used(y) or node.op_type == "Split")


def _relative_to_one_folder(proto: onnx.ModelProto) -> str:
    """`files.load` has made the paths of external weights absolute, which ONNX Runtime refuses."""
    graphs = [proto.graph, *(a.g for node in walk_nodes(proto.graph.node) for a in node.attribute)]
    entries = (entry for graph in graphs for tensor in graph.initializer for entry in tensor.external_data)
    locations = [entry for entry in entries if entry.key == "location"]
    folder: str = os.path.commonpath([os.path.dirname(entry.value) for entry in locations] or ["."])
    for entry in locations:
        entry.value = os.path.relpath(entry.value, folder)
    return folder


def session_as_written(proto: onnx.ModelProto, providers: list[Provider]) -> InferenceSession:
    """Of a model from `files.load`."""
    options = as_written()
    set_weights_folder(options, _relative_to_one_folder(proto))
    return InferenceSession(proto.SerializeToString(), providers, sess_options=options)


class Probe:
    def __init__(self, model: ir.Model, path: Path, providers: list[Provider]) -> None:
        model.graph.sort()
        self._model, self._path, self._tensors = model, path, list(_tensors(model.graph))
        try:
            self._session = session_as_written(self._with_probes(), providers)
        except (ValueError, NotImplementedError):
            InferenceSession(path, providers, sess_options=as_written())  # whose error names the file
            raise

    def _with_probes(self) -> onnx.ModelProto:
        """A value shows its type through none of its elements, so that its memory is freed as usual."""
        proto = ir.to_proto(self._model)
        graph = proto.graph
        for name, numbers in (("flat", [-1]), ("none", [])):
            graph.initializer.append(numpy_helper.from_array(np.array(numbers, np.int64), _TAG + name))
        for index, value in enumerate(self._tensors):
            shape, flat, sample = (f"{_TAG}{index}.{part}" for part in ("shape", "flat", "sample"))
            graph.node.append(helper.make_node("Shape", [str(value.name)], [shape]))
            graph.node.append(helper.make_node("Reshape", [str(value.name), _TAG + "flat"], [flat]))
            graph.node.append(helper.make_node("Gather", [flat, _TAG + "none"], [sample]))
            graph.output.extend(map(helper.make_empty_tensor_value_info, (shape, sample)))
        return proto

    def trials(self, examples: Examples) -> dict[ir.Value, Facts]:
        failures = []
        for axes_by_name in (True, False, None) if examples.given else (True, False):
            try:
                return self._facts(examples.for_trials(axes_by_name))
            except Exception as failure:  # ORT's errors share no narrower base
                failures.append(failure)
        if examples.given:
            raise ValueError(f"{self._path} cannot be tried on the examples: {failures[-1]}") from failures[
                -1
            ]
        raise ValueError(
            f"{self._path} does not run on made-up inputs, so give examples (--example): {failures[0]}"
        ) from failures[0]

    def _facts(self, feeds: list[Feed]) -> dict[ir.Value, Facts]:
        names = [entry.name for entry in self._session.get_outputs() if entry.name.startswith(_TAG)]
        runs = [self._session.run(names, feed) for feed in feeds]
        facts = {}
        for index, value in enumerate(self._tensors):
            shapes = tuple(tuple(run[2 * index].tolist()) for run in runs)
            facts[value] = Facts(arrays.onnx_type(runs[0][2 * index + 1].dtype) or 0, shapes)
        for value in self._model.graph.inputs:
            if not value.is_initializer():
                facts[value] = Facts(value.dtype or 0, tuple(feed[str(value.name)].shape for feed in feeds))
        for value in self._model.graph.initializers.values():
            if (tensor := value.const_value) is not None:
                facts[value] = Facts(tensor.dtype, (tuple(tensor.shape.numpy()),) * len(feeds))
        return facts
