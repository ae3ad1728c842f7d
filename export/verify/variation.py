"""Further examples for the check, made from the traced one: with other dynamic sizes, and with padding."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ortops.export.traced import ranges
from ortops.export.traced.tracing import Example, tensors_in, user_inputs
from ortops.export.verify import thresholds
from ortops.report import Report
from ortops.verify import lengths
from ortops.verify.parity import Kind

Sizes = dict[Any, int]  # by symbol

_NEARBY = 64  # sizes that are tried for one that a file allows, such as a multiple of a patch


def _hiding_value(name: str, mask: Any) -> bool | None:
    """Of a padding mask, as its name tells. None for any other input."""
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or not mask.numel():
        return None
    return True if name.endswith("padding_mask") else False if name.endswith("attention_mask") else None


def _padded(name: str, mask: torch.Tensor, is_long: bool) -> torch.Tensor:
    """Hides keys of the last row, in a mask that hides none: half, or too few to fill a window."""
    hides = _hiding_value(name, mask)
    if hides is None or (mask.bool() == hides).any():
        return mask
    mask, length = mask.clone(), mask.shape[1]
    hidden = [1, -1] if is_long and length > 4 else slice((length + 1) // 2, None)
    mask[-1, hidden] = -torch.inf if hides and mask.is_floating_point() else hides
    return mask


def _resized(name: str, x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """New entries are drawn from the old ones, alike in all inputs. A period would hide a lost window."""
    for axis, (size, old) in enumerate(zip(shape, x.shape, strict=True)):
        if size != old > 0:
            index = torch.randint(old, (size,), generator=torch.Generator().manual_seed(0))
            index[:old] = torch.arange(min(old, size))
            x = x.index_select(axis, index.to(x.device))
            if "position" in name and not x.is_floating_point() and axis == x.ndim - 1 and size > old:
                x = torch.arange(size).to(x).expand_as(x).clone()
    return x


class Variations:
    """Made from a program as it was traced, since a wrong rewrite may lose the constant that would show it.

    `refill` gives an example better values for its sizes. Unless `far`, sizes change by one only.
    """

    def __init__(
        self,
        program: ExportedProgram,
        module: torch.nn.Module,
        examples: Sequence[Example],
        refill: Callable[[Example], Example] = lambda example: example,
        far: bool = True,
    ) -> None:
        self.given, self._refill, self._far = examples, refill, far
        inputs = user_inputs(program)
        self._names = [node.name for node in inputs]
        self._leaves, self._structure = pytree.tree_flatten((examples[0].args, examples[0].kwargs))
        traced = [getattr(node.meta.get("val"), "shape", ()) for node in inputs]
        self._own: Sizes = {}
        for size in (size for shape in traced for size in shape if not isinstance(size, int)):
            for symbol in sorted(size.node.expr.free_symbols, key=str):
                self._own[symbol] = int(size.node.shape_env.create_symintnode(symbol, hint=None).node.hint)
        self._shapes = [thresholds.expressions(shape) for shape in traced]
        self._program, self._batches = program, set[Any]()
        self._ends: dict[tuple[Any, str], int] = {}  # by symbol, and by ">=" or "<="
        self._labels: dict[Any, str] = {}
        self._read(ranges.Ranges.of(program))
        self._thresholds = thresholds.in_settings(module) | thresholds.in_graph(program)
        self._cost = thresholds.Cost(program)

    def _read(self, allowed: ranges.Ranges) -> None:
        for symbol, size in allowed.sizes.items():
            own = None if size.axis is None else self._shapes[size.argument][size.axis]
            if size.label:
                self._labels[own] = size.label
            if "batch" in str(size.label).lower():
                self._batches.add(own)
            for condition in allowed.conditions:
                if condition.is_Relational and condition.lhs == symbol and condition.rhs.is_Integer:
                    self._ends[own, condition.rel_op] = int(condition.rhs)

    def _example(self, sizes: Sizes, change: Callable[[str, torch.Tensor, list[int]], Any]) -> Example:
        leaves = []
        for name, leaf, shape in zip(self._names, self._leaves, self._shapes, strict=True):
            wanted = [x if isinstance(x, int) else int(x.xreplace(sizes)) for x in shape]
            leaves.append(change(name, leaf, wanted) if isinstance(leaf, torch.Tensor) else leaf)
        return Example(*pytree.tree_unflatten(leaves, self._structure))

    def _made(self, sizes: Sizes, is_long: bool = False) -> Example:
        return self._refill(
            self._example(sizes, lambda name, x, shape: _padded(name, _resized(name, x, shape), is_long))
        )

    def allows(self, example: Example) -> bool:
        return ranges.allows(self._program, example.leaves())

    def longest_axis(self, example: Example) -> int:
        """Of the dynamic ones."""
        pairs = zip(example.leaves(), self._shapes, strict=True)
        sizes = (pair for x, shape in pairs for pair in zip(getattr(x, "shape", ()), shape, strict=False))
        return max((size for size, traced in sizes if not isinstance(traced, int)), default=0)

    def unpadded(self, example: Example) -> Example | None:
        """None if it has no padding."""
        leaves = example.leaves()
        for place, (name, mask) in enumerate(zip(self._names, example.leaves(), strict=True)):
            if (hides := _hiding_value(name, mask)) is not None and (mask.bool() == hides).any():
                leaves[place] = torch.full_like(mask, not hides)
        is_same = all(new is old for new, old in zip(leaves, example.leaves(), strict=True))
        return None if is_same else Example(*pytree.tree_unflatten(leaves, self._structure))

    def padded_on_the_left(self) -> Example:
        """The traced example, with its masks reversed. A last row without padding first gets some."""

        def change(name: str, x: torch.Tensor, _: object) -> torch.Tensor:
            if "mask" not in name or x.ndim != 2 or not x.numel():
                return x
            x = _padded(name, x, is_long=False).clone()
            if not x.is_floating_point() and (x[-1] == x[-1, 0]).all():
                x[-1, (x.shape[1] + 1) // 2 :] = not x[-1, 0]
            return x.flip(1)

        return self._refill(self._example(self._own, change))

    def _empty(self, sizes: Sizes) -> Example:
        return self._example(sizes, lambda _, x, shape: torch.empty(shape, device="meta"))

    def _first_allowed(self, sizes: Sizes, symbols: Sequence[Any], tried: Iterable[int]) -> Sizes:
        for size in tried:
            changed = sizes | dict.fromkeys(symbols, size)
            with contextlib.suppress(RuntimeError):  # an axis that follows from it would be negative
                if self.allows(self._empty(changed)):
                    return changed
        return sizes

    def for_trials(self) -> list[Example]:
        """Without data: the traced one, and one in which axes of different names differ if they may."""
        # Axes without a name may have to be equal, where the example has them so.
        other, names = (
            self._own,
            {symbol: self._labels.get(symbol, size) for symbol, size in self._own.items()},
        )
        for name in dict.fromkeys(names.values()):
            symbols = [symbol for symbol in names if names[symbol] == name]
            taken = set(other.values())
            own = self._own[symbols[0]]
            nearby = (x for step in range(1, _NEARBY) for x in (own + step, own - step))
            other = self._first_allowed(other, symbols, (x for x in nearby if x > 1 and x not in taken))
        return [self._empty(self._own), self._empty(other)]

    def made_up(self, report: Report) -> Iterator[tuple[Kind, Iterable[Example]]]:
        """For each case, examples to try until the source runs one. All are within the file's range."""

        def lowered(sizes: Sizes, symbol: Any) -> Sizes:
            lowest = self._ends.get((symbol, ">="), 2)
            tried = [1, *range(max(lowest, 2), lowest + _NEARBY)]
            return self._first_allowed(sizes, [symbol], (size for size in tried if size < self._own[symbol]))

        near = least = self._own
        for symbol, own in self._own.items():
            # One less, as an example may be as long as the model allows.
            near = self._first_allowed(near, [symbol], (own - 1, own + 1) if own > 2 else (own + 1,))
            least = lowered(least, symbol)
        if len(self.given) == 1:
            example = self._made(near)
            pairs = zip(tensors_in(tuple(example)), tensors_in(self._leaves), strict=True)
            if near != self._own or not all(new is old or torch.equal(new, old) for new, old in pairs):
                yield "usual", [example]
        if not self._far:
            return
        small = [self._own, *(lowered(self._own, x) for x in self._own if x not in self._batches), least]
        for sizes in (sizes for at, sizes in enumerate(small) if at and sizes not in small[:at]):
            yield "least", [self._made(sizes)]
        for symbol in (x for x in self._own if x not in self._batches):
            own, length = self._own[symbol], self._long_length(least, symbol, report)
            tried = (
                self._first_allowed(least, [symbol], range(size, max(size - _NEARBY, own), -1))
                for size in lengths.shorter(length)
            )
            yield "long", (self._made(sizes, is_long=True) for sizes in tried if sizes[symbol] > own)

    def _long_length(self, others: Sizes, symbol: Any, report: Report) -> int:
        on_gpu = any(x.is_cuda for x in tensors_in(self._leaves))
        return lengths.long_length(
            (x for x in self._thresholds if x >= self._own[symbol]),
            self._ends.get((symbol, "<=")),
            lambda length: self._cost.of(others | {symbol: length}, length),
            lengths.work_limit(report, on_gpu),
            report,
        )
