"""The models of op_models.py, from torch.onnx and export_gradients.

Calls come by label, and share one model. A call's label goes before the names of its inputs and outputs.
"""

import tempfile
from pathlib import Path

import onnx
import torch

import ortops
from ortops.export import export_gradients, functional
from tests.support.op_models import upstream_feed


class OpModule(torch.nn.Module):
    """A module that passes its inputs, by name, to one function."""

    def __init__(self, op, names, options):
        super().__init__()
        self.function, self.names, self.options = getattr(functional, op), list(names), options
        self.eval()

    def forward(self, *tensors):
        return self.function(**dict(zip(self.names, tensors, strict=True)), **self.options)


class _Calls(torch.nn.Module):
    """Takes one list of all the calls' inputs, and gives one of their outputs."""

    def __init__(self, calls):
        super().__init__()
        self.calls = list(calls)
        self.eval()

    def results(self, call, tensors):
        return call.run({name: next(tensors) for name in call.inputs})

    def forward(self, tensors):
        tensors = iter(tensors)
        return [result for call in self.calls for result in self.results(call, tensors)]


class _Loss(_Calls):
    """After each call's inputs come its outputs' gradients, and the loss is one that has those."""

    def results(self, call, tensors):
        terms = [y.float() * next(tensors).float() for y in super().results(call, tensors)]
        # Without keepdim, ORT's CUDA provider refuses to sum an empty tensor.
        return [term.sum(list(range(term.ndim)), keepdim=True).reshape(()) for term in terms]

    def forward(self, tensors):
        return sum(super().forward(tensors))


def _export_arguments(feed):
    """Only sizes of at least 2 stay dynamic."""
    axes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in feed.values()]
    return {"dynamic_shapes": (axes,), "input_names": list(feed), "verbose": False}


def exported_model(calls):
    feed, outputs = {}, []
    for label, call in calls.items():
        feed |= {label + name: x.clone() for name, x in call.inputs.items()}  # calls may share a tensor
        outputs += [f"{label}output{index}" for index in range(len(call.meta_outputs()))]
    program = torch.onnx.export(
        _Calls(calls.values()), (list(feed.values()),), output_names=outputs, **_export_arguments(feed)
    )
    return ortops.attach_bodies(program.model_proto)


def exported_gradient_model(calls):
    feed = {}
    for label, call in calls.items():
        upstream = upstream_feed([torch.zeros_like(y, device="cpu") for y in call.meta_outputs()])
        for name, x in (call.inputs | upstream).items():
            feed[label + name] = x.clone().requires_grad_(name in call.trained())
    with tempfile.TemporaryDirectory() as folder:
        module, path = _Loss(calls.values()), Path(folder, "gradients.onnx")
        export_gradients(module, (list(feed.values()),), path, check=False, **_export_arguments(feed))
        return onnx.load(path)
