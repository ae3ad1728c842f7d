"""Runs an op, or its gradient, on any backend, and holds the results to float64."""

from contextlib import contextmanager

import torch

from ortops.export import functional
from tests.support import cases, gradient_cases
from tests.support.harness import open_session, open_stock, run_stock
from tests.support.op_exports import exported_gradient_model
from tests.support.op_models import OpCall, direct_gradient_model, direct_model, upstream_feed


def _moved(inputs, device):
    return {name: x.to(device) for name, x in inputs.items()}


@contextmanager
def _noting_shapes(inputs):
    try:
        yield
    except AssertionError as error:
        error.add_note(f"shapes: { {name: list(x.shape) for name, x in inputs.items()} }")
        raise


class _Runner:
    def __init__(self, backend, op, options):
        self.op, self.options = op, options
        self.form, _, self.device = backend.rpartition("-")
        # Stock ORT adds up a long row in one chain, where the kernels use a tree or doubles.
        self.slack = 8 if self.form == "body" else 1

    def reference_device(self, inputs):
        """Where float64 is sooner done. EagleDraft's reference is a loop in Python."""
        is_large = sum(x.numel() for x in inputs.values()) > 2**15
        return self.device if is_large and self.op != "eagle_draft" else "cpu"


class OpRunner(_Runner):
    """A function of `ortops.export.functional` with fixed options.

    With an `example`, one model has its dtypes and ranks, and its sizes of 1, as an export would.
    Without, each set of input names and dtypes gets a model, whose ranks are open.
    """

    def __init__(self, backend, op, example=None, *, cuda_graph=False, **options):
        super().__init__(backend, op, options)
        self._example, self._cuda_graph, self._sessions = example, cuda_graph, {}

    def session_for(self, inputs):
        call = OpCall(self.op, self._example or inputs, self.options)
        key = frozenset((name, x.dtype) for name, x in call.inputs.items())
        if key not in self._sessions:
            model = direct_model(call, with_ranks=bool(self._example)).SerializeToString()
            self._sessions[key] = (
                open_stock(model, self.device)
                if self.form == "body"
                else open_session(model, self.device, cuda_graph=self._cuda_graph)
            )
        return self._sessions[key]

    def __call__(self, inputs, to="cpu"):
        """The outputs, on the device `to`."""
        if self.form == "body":
            return [y.to(to) for y in run_stock(self.session_for(inputs), inputs)]
        call = OpCall(self.op, _moved(inputs, self.device), self.options)
        outputs = call.run(call.inputs) if self.form else self.session_for(inputs).run(None, call.inputs)
        assert all(y.device.type == self.device for y in outputs)
        if not self.form:  # an export would declare these
            declared = call.meta_outputs()
            assert [(y.dtype, y.shape) for y in outputs] == [(y.dtype, y.shape) for y in declared]
        return [y.to(to) for y in outputs]

    def check(self, inputs):
        """Runs the inputs, holds the outputs to float64, and returns them."""
        device = self.reference_device(inputs)
        outputs = self(inputs, to=device)
        with _noting_shapes(inputs):
            cases.assert_matches(self.op, _moved(inputs, device), outputs, self.slack, **self.options)
        return [y.cpu() for y in outputs]


class GradientRunner(_Runner):
    """An op's gradients under random upstream ones: from autograd, or from a session.

    The session's model is built directly, or with `exported` by export_gradients.
    """

    def __init__(self, backend, op, example, *, exported=False, **options):
        super().__init__(backend, op, options)
        self._names = gradient_cases.differentiable(example)
        if self.form != "eager":
            call = OpCall(op, example, options)
            model = exported_gradient_model({"": call}) if exported else direct_gradient_model(call)
            self._session = open_session(model.SerializeToString(), self.device)

    def upstream_for(self, inputs):
        return [
            torch.randn(y.shape).to(y.dtype) for y in OpCall(self.op, inputs, self.options).meta_outputs()
        ]

    def __call__(self, inputs, upstream):
        inputs, upstream = _moved(inputs, self.device), [dy.to(self.device) for dy in upstream]
        if self.form == "eager":
            return gradient_cases.gradients_of(getattr(functional, self.op), inputs, upstream, **self.options)
        found = self._session.run([f"{name}.grad" for name in self._names], inputs | upstream_feed(upstream))
        return dict(zip(self._names, found, strict=True))

    def check(self, inputs, upstream=None):
        """Holds the gradients to float64, and returns them."""
        upstream = upstream or self.upstream_for(inputs)
        gradients = self(inputs, upstream)
        device = self.reference_device(inputs)
        inputs, upstream = _moved(inputs, device), [dy.to(device) for dy in upstream]
        with _noting_shapes(inputs):
            self.errors = gradient_cases.assert_gradients(
                self.op, inputs, upstream, gradients, **self.options
            )
        return _moved(gradients, "cpu")
