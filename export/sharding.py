"""Layers that hold one tensor-parallel rank's part of a whole one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ortops.distributed.mesh import Mesh
from ortops.export.ops.activation import GATED
from ortops.export.ops.collective import all_reduce, replicated
from ortops.export.ops.matmul import linear

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "all_reduce", "replicated"]


def _own_copy(whole: Tensor, parts: Sequence[Tensor]) -> nn.Parameter:
    return nn.Parameter(torch.cat([part.detach() for part in parts]), whole.requires_grad)


def _part_sizes(mesh: Mesh, features: int, heads: Sequence[int], what: str) -> list[int]:
    """The features of each part, which has so many heads. Every part must split evenly."""
    if not heads or min(heads) < 1 or features % sum(heads):
        raise ValueError(
            f"heads is {list(heads)}, expected positive counts whose sum divides the {features} {what}"
        )
    for count in heads:
        mesh.share_of(count, "tp", "heads")
    return [features // sum(heads) * count for count in heads]


class ColumnParallelLinear(nn.Module):
    """Takes an input that the ranks share, and gives this rank's part of `whole`'s outputs.

    With `heads`, a rank gets whole heads. A sequence, such as (H, Hkv, Hkv) for a joined QKV, says that the
    outputs have several parts, and a rank gets its heads of each. So it does of a gated activation's halves.
    """

    def __init__(
        self,
        whole: nn.Linear,
        mesh: Mesh,
        *,
        heads: int | Sequence[int] | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.mesh, self.activation = mesh, activation
        halves = 2 if activation in GATED.values() else 1
        if whole.out_features % halves:
            raise ValueError(
                f"the layer has {whole.out_features} outputs, expected an even number for {activation}"
            )
        sizes = [whole.out_features // halves]
        if heads is not None:
            sizes = _part_sizes(mesh, sizes[0], [heads] if isinstance(heads, int) else heads, "outputs")
        mesh.share_of(sum(sizes), "tp", "outputs")

        def mine(tensor: Tensor) -> nn.Parameter:
            return _own_copy(tensor, [mesh.shard(part, tp=0) for part in tensor.split(sizes * halves)])

        self.weight = mine(whole.weight)
        self.bias = None if whole.bias is None else mine(whole.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(replicated(x, self.mesh), self.weight, self.bias, activation=self.activation)


class RowParallelLinear(nn.Module):
    """Takes this rank's part of `whole`'s inputs, and gives all of its outputs to every rank."""

    def __init__(self, whole: nn.Linear, mesh: Mesh, *, heads: int | None = None) -> None:
        super().__init__()
        self.mesh = mesh
        if heads is not None:
            _part_sizes(mesh, whole.in_features, [heads], "inputs")
        mesh.share_of(whole.in_features, "tp", "inputs")
        self.weight = _own_copy(whole.weight, [mesh.shard(whole.weight, tp=1)])
        self.bias = None if whole.bias is None else _own_copy(whole.bias, [whole.bias])

    def forward(self, x: Tensor) -> Tensor:
        if self.mesh.tp == 1:
            return linear(x, self.weight, self.bias)
        total = all_reduce(linear(x, self.weight), self.mesh)
        return total if self.bias is None else total + self.bias
