"""Keeps a module's own backward passes through a trace, which would hold only their forward passes."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree

from ortops.export.ops.torch_op import LIBRARY
from ortops.export.traced.tracing import tensors_in

_NO_HOOKS = "which a graph cannot hold: remove it, or write it as a torch.autograd.Function"


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


def _with_tensors(template: Any, tensors: list[Tensor]) -> Any:
    given = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(given), template)


class _Call:
    """One application of an autograd.Function. In the trace it is an op, which applies it again."""

    def __init__(self, function: Any, arguments: Any) -> None:
        self._function, self._arguments = function, arguments
        self.result: Any = None

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = _with_tensors(self._arguments, tensors)
        self.result = _apply(self._function, *args, **kwargs)
        return tensors_in(self.result)


_calls: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
LIBRARY.define("autograd_function(Tensor[] tensors, int call) -> Tensor[]")
LIBRARY.impl(
    "autograd_function", lambda tensors, call: _calls[call].run(tensors), "CompositeImplicitAutograd"
)


@contextmanager
def keeping_backward_passes(module: nn.Module) -> Iterator[list[object]]:
    """Around a trace, which can be differentiated for as long as the list lives."""
    everywhere = nn.modules.module._global_backward_hooks or nn.modules.module._global_backward_pre_hooks
    hooked = [
        name for name, x in module.named_modules() if everywhere or x._backward_hooks or x._backward_pre_hooks
    ]
    hooked += [name for name, parameter in module.named_parameters() if parameter._backward_hooks]
    if hooked:
        raise ValueError(f"module: {hooked[0] or 'it'} has a backward hook, {_NO_HOOKS}")
    calls: list[object] = []

    def as_op(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.__name__.startswith("GeneratedBackward") or function.__module__.startswith("ortops."):
            return _apply(function, *args, **kwargs)  # inside an op already
        calls.append(call := _Call(function, (args, kwargs)))
        _calls[id(call)] = call
        results = torch.ops.ortops.autograd_function(tensors_in((args, kwargs)), id(call))
        return _with_tensors(call.result, results)

    def refuse_hook(*_: object) -> None:
        raise ValueError(f"module: it registers a hook on a tensor, {_NO_HOOKS}")

    with (
        mock.patch.object(_SingleLevelFunction, "apply", classmethod(as_op)),
        mock.patch.object(Tensor, "register_hook", refuse_hook),
    ):
        yield calls
