"""Whether a GPU that works can run a certain model."""

import logging
import math
from typing import NamedTuple

import onnx

from ortops import _C
from ortops.formats import inspection
from ortops.runtime import environment

_EIGHT_BIT_GEMMS = ("QuantLinear", "FusedQuantLinear")  # MoE widens its weights, so it needs no fp8 GEMM
_WEIGHT = 1  # its place among their inputs
_GIB = 2**30


class Needs(NamedTuple):
    """What a model asks of a GPU."""

    weight_bytes: int
    fp8_gemm: str | None  # the op of its first node that is one

    @staticmethod
    def of(model: onnx.ModelProto) -> "Needs":
        """Reads no weight."""
        return Needs(_weight_bytes(model.graph), _fp8_gemm(model.graph))

    def fp8_refusal(self, gpu: int) -> str | None:
        """The library refuses such a node too, also where no type is stated."""
        problem = self.fp8_gemm and environment.fp8_problem(gpu)
        return problem and f"{self.fp8_gemm}: {problem}"


def _fp8_gemm(graph: onnx.GraphProto) -> str | None:
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in inspection.walk_nodes(graph.node):
        is_gemm = node.domain == _C.DOMAIN and node.op_type in _EIGHT_BIT_GEMMS and len(node.input) > _WEIGHT
        if is_gemm and types.get(node.input[_WEIGHT]) == onnx.TensorProto.FLOAT8E4M3FN:
            return node.op_type
    return None


def _weight_bytes(graph: onnx.GraphProto) -> int:
    known = onnx.helper.get_all_tensor_dtypes()  # ONNX Runtime refuses the others
    return sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in graph.initializer
        if tensor.data_type in known
    )


def out_of_memory_text(weights: int | None, gpu: int) -> str:
    card = environment.platform().gpus[gpu]
    taken = "" if weights is None else f"its weights take {weights / _GIB:.1f} GiB, and "
    return (
        f"{taken}the {card.name} has {card.memory_bytes / _GIB:.1f} GiB in all: "
        "free what else holds it, export in 16 bits or with --quantize int8, or shard it with --tp"
    )


def provider_for_check(needs: Needs, is_later: bool = False) -> str:
    """The CPU for a file that this machine's GPU cannot run, as it may be meant for another.

    `is_later` says that the GPU's memory will be freed before the check.
    """
    if environment.cuda_problems():
        return environment.CPU
    weights = needs.weight_bytes
    room = environment.platform().gpus[0].memory_bytes if is_later else _C.free_memory(0)
    if needs.fp8_refusal(0):
        reason = "there are no fp8 GEMMs for this GPU (see `ortops info`)"
    elif 1.05 * weights + _GIB / 2 > room:  # with the check's activations
        reason = f"the weights take {weights / _GIB:.1f} GiB, and the GPU has room for {room / _GIB:.1f}"
    else:
        return environment.CUDA
    logging.getLogger("ortops").warning("ortops: checking on the CPU, as %s", reason)
    return environment.CPU
