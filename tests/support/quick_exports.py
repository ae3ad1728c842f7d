"""Takes fixed costs out of torch's exporter, for a process that exports many models. No file changes."""

import copy
import functools
import logging
import os
import typing

import pytest
import sympy
import torch
from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry


def _keep_onnx_registry():
    """torch.onnx parses all of onnxscript's functions again for each export: half of a small one's time."""
    build = functools.cache(ONNXRegistry.from_torchlib)

    def from_torchlib(*args, **kwargs):
        registry = copy.copy(build(*args, **kwargs))  # to which a custom_translation_table may add
        registry.functions = {target: list(forms) for target, forms in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(from_torchlib)


def on_one_stack_chunk(function):
    """CPython maps and unmaps 16 KiB of frames whenever a trace's deep calls cross the end of a chunk.

    A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest then holds all of those calls.
    """

    def run(*arguments):
        return function(*arguments)

    run.__code__ = run.__code__.replace(co_stacksize=2**17)
    return run


def _is_number(expression):
    """As sympy's own, which each step of a size's arithmetic asks several times. Symbols are sorted last."""
    return expression._args[-1].is_number and all(term.is_number for term in expression._args)


def _leave_structured_traces_off():
    """torch formats them if their logger has a handler, which pytest adds to any that does not propagate."""
    if "TORCH_TRACE" not in os.environ:
        logger = logging.getLogger("torch.__trace")
        logger.handlers.clear()
        logger.propagate = True


@functools.cache
def install():
    _keep_onnx_registry()
    _leave_structured_traces_off()
    pytest.Function.runtest = on_one_stack_chunk(pytest.Function.runtest)
    sympy.Add.is_number = sympy.Mul.is_number = property(_is_number)
    # Each trace registers thousands of kernels, and evaluates an annotation for each. typing caches those.
    torch._ops.Callable = typing.Callable
    # It only fills in torch.ops, where an op that is defined later appears at its first use.
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
