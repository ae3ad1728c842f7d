"""The two ways between a value that differs among a group's ranks and one that they share.

Each is the other's gradient. So a shared value's gradient is whole, and the same, on every rank.
"""

from typing import Any

import torch
from torch import Tensor

from ortops.distributed.mesh import Mesh
from ortops.export.ops.torch_op import LIBRARY, Gradient, TorchOp, is_recorded, outputs_like

ALL_REDUCE = TorchOp(
    "all_reduce",
    "AllReduce",
    outputs_like("x"),
    gradient=Gradient(lambda *_: {}, lambda _kept, upstream, _wanted: {"x": upstream["y"]}),
)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *place: Any) -> Tensor:
        ctx.place = place
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return ALL_REDUCE.overload(upstream, None, *ctx.place), None, None, None


def _replicated(x: Tensor, *place: Any) -> Any:
    return _SumGradient.apply(x, *place) if is_recorded(x) else x.view_as(x)


# An op, as torch.export would keep only the forward pass of a bare autograd.Function.
LIBRARY.define("replicated(Tensor x, str group, int size, int rank) -> Tensor")
LIBRARY.impl("replicated", _replicated, "CompositeImplicitAutograd")


def all_reduce(x: Tensor, mesh: Mesh, group: str = "tp") -> Tensor:
    """The sum of x over the ranks of a group: "dp", "tp" or "all". Its gradient passes through."""
    place = mesh.place(group)
    total: Tensor = x if place.size == 1 else ALL_REDUCE.overload(x, None, *place)
    return total


def replicated(x: Tensor, mesh: Mesh, group: str = "tp") -> Tensor:
    """x, which the group's ranks share, for work that differs among them. Its gradient is summed."""
    place = mesh.place(group)
    # torch.jit.trace is only for inference, and would make a node of the op.
    same: Tensor = x if place.size == 1 or torch.jit.is_tracing() else torch.ops.ortops.replicated(x, *place)
    return same
