"""A Hugging Face decoder in eager torch, whose weights are widened and moved one at a time as it runs."""

from typing import Any

import torch
from torch import Tensor

from ortops.export.deferred import converted, is_small, replace_tensors, values_of
from ortops.export.traced.models import inference_copy
from ortops.runtime import environment

_LARGE_MODEL = 5e8  # parameters, from which a CPU is too slow


def _free_gpu_bytes(model: Any) -> int:
    """Less room for the few weights that are in fp32 at a time."""
    return int(torch.cuda.mem_get_info()[0] - 4 * 4 * max(x.numel() for x in model.parameters()))


def _put_on_gpu(model: Any, room: float) -> None:
    """As many weights as fit into `room` bytes. Each of the others gets there when it is read."""
    buffers = set(model.buffers())

    def moved(name: str, x: Tensor) -> Tensor:
        nonlocal room
        if x.nbytes > room and x not in buffers and not is_small(name, x):
            return converted(x, "cuda", x.dtype)
        room -= x.nbytes
        return values_of(x).to("cuda")

    replace_tensors(model, moved)


def move_to_gpu(model: Any) -> None:
    """Changes `model`. One with an encoder, which is traced, moves only if all of it fits."""
    room = (_free_gpu_bytes(model) - 8e9) / 1.2
    if not model.config.is_encoder_decoder or sum(x.nbytes for x in model.state_dict().values()) < room:
        _put_on_gpu(model, room)


def in_fp32(model: Any) -> Any:
    """A copy. That of a large model on the CPU runs on a GPU, if there is one."""
    copy: Any = inference_copy(model)
    copy.config._experts_implementation = "eager"  # the others are for 16 bits
    copy.config.return_dict = True  # or the model's own parts cannot read each other's results
    has_gpu = not environment.cuda_problems() and torch.cuda.is_available()
    if has_gpu and model.device.type == "cpu" and model.num_parameters() > _LARGE_MODEL:
        _put_on_gpu(copy, _free_gpu_bytes(model) - 16e9)  # less the scores of a long prompt
    buffers = set(copy.buffers())

    def widened(name: str, x: Tensor) -> Tensor:
        wide = converted(x, x.device, torch.float32) if x.is_floating_point() else x
        return values_of(wide) if x in buffers or is_small(name, x) else wide

    replace_tensors(copy, widened)
    return copy
