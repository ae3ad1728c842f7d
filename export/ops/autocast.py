"""The casts that `torch.autocast` gives the ops' torch counterparts."""

import functools
from typing import Any

import torch
from torch import Tensor

_DEVICES = ("cpu", "cuda")
# These run in fp32 wherever autocast has a rule for them, which depends on the device and on torch's release.
_IN_FP32 = {
    (op, device)
    for op in ("layer_norm", "rms_norm", "softmax.int")
    for device in _DEVICES
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", f"Autocast{device.upper()}")
}


def is_on(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device.type in _DEVICES and torch.is_autocast_enabled(x.device.type)


def _cast(dtype: torch.dtype, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Autocast leaves float64 alone. So do we, and the op then refuses it."""
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in tensors
    )


def lowered(*tensors: Any) -> tuple[Any, ...]:
    """For a GEMM or attention."""
    if not is_on(tensors[0]):
        return tensors
    return _cast(torch.get_autocast_dtype(tensors[0].device.type), tensors)


def widened(counterpart: str, rows: tuple[Any, ...], vectors: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """For a norm or a softmax. Without a rule of torch's, the rows promote as in a sum."""
    if not is_on(rows[0]):
        return *rows, *vectors
    dtype = torch.float32 if (counterpart, rows[0].device.type) in _IN_FP32 else promoted(*rows)
    return *_cast(dtype, rows), *(_cast(dtype, vectors) if dtype == torch.float32 else vectors)


def promoted(*tensors: Any) -> torch.dtype:
    dtypes: list[torch.dtype] = [x.dtype for x in tensors if x is not None]
    return functools.reduce(torch.promote_types, dtypes)
