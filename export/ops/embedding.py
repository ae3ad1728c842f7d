"""EmbeddingGrad, which stands for torch's own backward pass of an embedding in a gradient graph."""

from typing import Any

from torch import Tensor

from ortops.export.ops.torch_op import Output, TorchOp


def _outputs(dy: Tensor, rows: Any, **_: Any) -> list[Output]:
    return [(dy.dtype, (rows, dy.shape[-1]))]


EMBEDDING_GRAD = TorchOp("embedding_grad", "EmbeddingGrad", _outputs)
