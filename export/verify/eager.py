"""A Hugging Face decoder in eager torch, whose weights are widened and moved one at a time as it runs."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.deferred import DeferredTensor, converted, is_small, replace_tensors, values_of
from ortops.export.traced.models import inference_copy
from ortops.runtime import environment

_LARGE_MODEL = 5e8  # parameters, from which a CPU is too slow
_GPU_BYTES_TO_RUN = 16e9  # for the scores of a long prompt


def in_fp32(model: Any) -> Any:
    """A copy. That of a large model on the CPU runs on a GPU, if there is one.

    As many weights as fit then stay on that GPU, in their own dtype, to be read only once.
    """
    has_gpu = not environment.cuda_problems() and torch.cuda.is_available()
    moves = has_gpu and model.device.type == "cpu" and model.num_parameters() > _LARGE_MODEL
    room = 0.0
    if moves:
        largest = max(x.numel() for x in model.parameters())
        room = torch.cuda.mem_get_info()[0] - _GPU_BYTES_TO_RUN - 16 * largest  # four of them in fp32
    copy: Any = inference_copy(model)
    copy.config._experts_implementation = "eager"  # the others are for 16 bits
    buffers = set(copy.buffers())

    def widened(name: str, x: Tensor) -> Tensor:
        nonlocal room
        device, dtype = "cuda" if moves else x.device, torch.float32 if x.is_floating_point() else x.dtype
        if x in buffers or is_small(name, x):
            return values_of(x).to(device, dtype)
        if x.nbytes < room:
            room -= x.nbytes
            x = values_of(x).to(device)
        return converted(x, device, dtype)

    replace_tensors(copy, widened)
    return copy


def move_to_gpu(model: Any) -> None:
    """Changes `model`. Unless all of its weights fit, each gets there only when it is read."""
    fits = 1.2 * sum(x.nbytes for x in model.parameters()) + 8e9 < torch.cuda.mem_get_info()[0]

    def moved(_: str, x: Tensor) -> Tensor:
        defers = isinstance(x, DeferredTensor) and not fits
        return converted(x, "cuda", x.dtype) if defers else values_of(x).to("cuda")

    if fits or any(isinstance(x, DeferredTensor) for x in model.parameters()):
        replace_tensors(model, moved)
