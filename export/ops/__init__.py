"""One module for each family of ops: its public functions, and their references."""

import torch


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the references' working precision."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
