"""Takes fixed costs out of torch's exporter, for a process that exports many models. No file changes."""

import copy
import functools

import pytest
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


def _run_tests_on_one_stack_chunk():
    """CPython maps and unmaps 16 KiB of frames whenever a trace's deep calls cross the end of a chunk.

    A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest then holds all of those calls.
    """
    run = pytest.Function.runtest

    def runtest(item):
        run(item)

    runtest.__code__ = runtest.__code__.replace(co_stacksize=2**17)
    pytest.Function.runtest = runtest


@functools.cache
def install():
    _keep_onnx_registry()
    _run_tests_on_one_stack_chunk()
    # It only fills in torch.ops, where an op that is defined later appears at its first use.
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
