"""From a module's result to the loss and its gradients. The graph and its eager check both run this."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortops.distributed.mesh import Mesh
from ortops.export.ops.collective import all_reduce
from ortops.export.traced.tracing import tensors_in
from ortops.formats import GRADIENT_SUFFIX

_BUCKET_BYTES = 256 << 20  # gradients travel together, as a copy of up to this size


def _buckets(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
        names: list[str] = []
        filled = 0
        for name in (name for name, tensor in tensors.items() if tensor.dtype == dtype):
            size = tensors[name].numel() * dtype.itemsize
            if names and filled + size > _BUCKET_BYTES:
                yield names
                names, filled = [], 0
            names.append(name)
            filled += size
        yield names


def _summed_over_dp(gradients: Mapping[str, Tensor], mesh: Mesh) -> dict[str, Tensor]:
    summed = dict(gradients)
    for names in _buckets(gradients) if mesh.dp > 1 else ():
        if len(names) == 1:
            summed[names[0]] = all_reduce(gradients[names[0]], mesh, "dp")
            continue
        flat = [gradients[name].flatten() for name in names]
        parts = all_reduce(torch.cat(flat), mesh, "dp").split([part.numel() for part in flat])
        summed |= {name: part.view(gradients[name].shape) for name, part in zip(names, parts, strict=True)}
    return summed


@dataclass
class Objective:
    """The loss is the mean of the ranks' own losses over `loss_group`."""

    loss: Callable[[Any], Tensor] | None  # None for the result's first tensor
    mesh: Mesh
    loss_group: str
    with_results: bool

    def __post_init__(self) -> None:
        if self.loss_group not in ("dp", "all"):
            raise ValueError(f'loss_group is {self.loss_group!r}, expected "dp" or "all"')

    def own_loss(self, result: Any) -> Tensor:
        loss = self.loss(result) if self.loss else next(iter(tensors_in(result)), None)
        if not (isinstance(loss, Tensor) and loss.is_floating_point() and loss.ndim == 0):
            found = f"a {loss.dtype} tensor {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"loss: it is {found}, expected a float scalar: return it first, or pass loss=")
        if not loss.requires_grad:
            raise ValueError("loss: it depends on no parameter or input that requires a gradient")
        return loss

    def outputs(
        self, result: Any, inputs: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The loss and the result's other tensors; then the gradients that exist, by their outputs' names."""
        share, ranks = self.own_loss(result), self.mesh.place(self.loss_group).size
        share = share / ranks if ranks > 1 else share
        sources = {**inputs, **parameters}
        found = torch.autograd.grad(share, list(sources.values()), allow_unused=True)
        gradients = {name: value for name, value in zip(sources, found, strict=True) if value is not None}
        gradients |= _summed_over_dp(
            {name: value for name, value in gradients.items() if name in parameters}, self.mesh
        )

        others = tensors_in(result)[0 if self.loss else 1 :] if self.with_results else []
        loss = all_reduce(share.detach(), self.mesh, self.loss_group)
        return [loss, *(x.detach() for x in others)], {
            name + GRADIENT_SUFFIX: x for name, x in gradients.items()
        }

    def check_ranks_agree(self, loss: Tensor) -> None:
        """Tensor-parallel ranks with different losses would get gradients that are tp times too large."""
        if self.loss_group == "all" or self.mesh.tp == 1:
            return
        losses = torch.zeros(self.mesh.tp, device=loss.device)
        losses[self.mesh.tp_rank] = loss
        losses = all_reduce(losses, self.mesh, "tp")
        if not torch.allclose(
            losses, losses[0], rtol=16 * torch.finfo(loss.dtype).eps, atol=0, equal_nan=True
        ):
            raise ValueError(
                f"the tensor-parallel ranks have different losses, {losses.tolist()}: give them the same "
                'inputs and shared weights, or pass loss_group="all" if each has its own part of the result'
            )
