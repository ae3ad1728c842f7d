"""A second example for the check, made from the traced one: with other dynamic sizes, and with padding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ortops.export.tracing import Example, tensors_in, user_inputs


def _other_size(program: ExportedProgram, size: Any) -> int:
    """One less, as an example may be as long as the model allows; but one more than 1 or 2."""
    if isinstance(size, int):
        return size
    values = {}
    for symbol in size.node.expr.free_symbols:
        own = int(size.node.shape_env.create_symintnode(symbol, hint=None).node.hint)
        allowed = program.range_constraints.get(symbol)
        tried = (own - 1, own + 1) if own > 2 else (own + 1,)
        values[symbol] = next((other for other in tried if allowed is None or other in allowed), own)
    return int(size.node.expr.subs(values))


def _padded(name: str, mask: torch.Tensor) -> torch.Tensor:
    """Hides half of the last row's keys, in a mask that hides none. Its name tells which value hides."""
    hides = True if name.endswith("padding_mask") else False if name.endswith("attention_mask") else None
    if hides is None or mask.ndim != 2 or not mask.numel() or (mask.bool() == hides).any():
        return mask
    mask = mask.clone()
    mask[-1, (mask.shape[1] + 1) // 2 :] = -torch.inf if hides and mask.is_floating_point() else hides
    return mask


def _varied(program: ExportedProgram, example: Example) -> Example | None:
    """None if there is nothing to vary."""
    leaves, structure = pytree.tree_flatten((example.args, example.kwargs))
    changed = []
    for node, leaf in zip(user_inputs(program), leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            for axis, size in enumerate(_other_size(program, size) for size in node.meta["val"].shape):
                if size != leaf.shape[axis] > 0:
                    leaf = leaf.index_select(axis, torch.arange(size, device=leaf.device) % leaf.shape[axis])
            leaf = _padded(node.name, leaf)
        changed.append(leaf)
    is_same = all(new is old for new, old in zip(changed, leaves, strict=True))
    return None if is_same else Example(*pytree.tree_unflatten(changed, structure))


def cases(
    program: ExportedProgram, examples: Sequence[Example], run: Callable[[Example], Any]
) -> Iterator[tuple[Example, Any]]:
    """Examples with their eager results. A lone one is joined by a variation, if the module can run that."""
    for example in examples:
        yield example, run(example)
    if len(examples) == 1 and (second := _varied(program, examples[0])):
        try:
            result = run(second)
        except Exception:  # its values need not suit its new sizes; the report counts the examples
            return
        if not any(tensor.float().isnan().any() for tensor in tensors_in(result)):
            yield second, result
