"""The inputs that a source model runs on: the user's, and made-up ones."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.optimizer import thresholds
from ortops.optimizer.nodes import attribute
from ortops.report import Report
from ortops.runtime import arrays
from ortops.verify import lengths
from ortops.verify.parity import Kind

Feed = dict[str, Any]


class Sizes(NamedTuple):
    batch: int
    length: int
    padding: str  # of the last row of a mask: a key of `_HIDDEN`
    is_odd: bool = False  # float masks then hold fractions too, and masks for each query are inverted


# Odd lengths, so that no two axes can be mistaken for each other.
_TRIALS = [Sizes(2, 5, "right"), Sizes(3, 19, "scattered")]
_CHECKS = [Sizes(1, 11, "right"), Sizes(4, 23, "right", is_odd=True)]
_HIDDEN: dict[str, Callable[[Any, int], Any]] = {  # of the keys, and their count
    "right": lambda keys, count: keys > count // 2,
    "left": lambda keys, count: keys < count - 2,  # past a KV cache, so that some queries see no key
    "scattered": lambda keys, count: (keys % 3 == 0) & (count > 1),
    "holes": lambda keys, count: np.isin(keys, (1, count - 1)) & (count > 2),  # too few to fill a window
}
_FRACTIONS = (0.1, 0.5, 0.9999)
_IDS_PASS_THROUGH = ("Cast", "Reshape", "Identity", "Unsqueeze", "Squeeze")


def _table_rows(ids: ir.Value) -> list[int]:
    """Of the embeddings that these ids index."""
    rows = []
    for node, place in ids.uses():
        tables = {"Gather": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4}}.get(node.op_type, {})
        if place in tables and (table := node.inputs[tables[place]]) and table.const_value is not None:
            rows.append(table.const_value.shape.numpy()[attribute(node, "axis", 0)])
        elif node.op_type in _IDS_PASS_THROUGH and place == 0:
            rows += _table_rows(node.outputs[0])
    return rows


def _is_counted(mask: ir.Value) -> bool:
    """Into lengths for the contrib Attention, which has a meaning only for padding on the right."""
    return any(
        node.op_type == "EmbedLayerNormalization"
        or (node.op_type == "Cast" and _is_counted(node.outputs[0]))
        or (node.op_type == "ReduceSum" and any(user.op_type == "Attention" for user in node.successors()))
        for node in mask.consumers()
    )


def marks_padding(mask: ir.Value) -> bool:
    """As torch's own layers have it. Other masks mark the tokens."""
    return mask.dtype == ir.DataType.BOOL and str(mask.name).endswith("padding_mask")


def _dynamic_axes(value: ir.Value) -> dict[int, str]:
    return {
        axis: d.value or f"axis {axis}" for axis, d in enumerate(value.shape or ()) if not isinstance(d, int)
    }


def _is_mask(value: ir.Value) -> bool:
    return "mask" in str(value.name).lower() or value.dtype == ir.DataType.BOOL


def _masks_each_query(value: ir.Value, lengths: set[str]) -> bool:
    """[..., queries, keys], and not [batch, keys]. `lengths` are the names of all axes but first ones."""
    shape = list(value.shape or ())
    if not _is_mask(value) or len(shape) < 2 or shape[-2] == 1:
        return False
    return len(shape) > 2 or (_dynamic_axes(value).get(0) in lengths and "padding" not in str(value.name))


class Examples:
    def __init__(self, model: ir.Model, given: Sequence[Mapping[str, Any]]) -> None:
        self._inputs = {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}
        for name, value in self._inputs.items():
            if not isinstance(value.type, ir.TensorType) or value.dtype not in arrays.NUMPY_DTYPES:
                raise ValueError(f"the input {name} is a {value.type}, expected a tensor of numbers")
        # Before the rewrites change what reads the inputs.
        self._rows = {name: min(_table_rows(x), default=0) for name, x in self._inputs.items()}
        self._counted = {name for name, x in self._inputs.items() if _is_counted(x)}
        self.given = [self._read(example) for example in given]
        self._axes_by_name: bool | None = None  # None where no made-up inputs run
        # Of the source, since a wrong rewrite may lose the constant that would show it.
        self._thresholds, self._limit = thresholds.of(model.graph), thresholds.last_position(model.graph)
        self._weights = sum(
            x.const_value.size for x in model.graph.initializers.values() if x.const_value is not None
        )
        later = {name for x in self._inputs.values() for axis, name in _dynamic_axes(x).items() if axis}
        self._query_masks = {name for name, x in self._inputs.items() if _masks_each_query(x, later)}

    def _read(self, example: Mapping[str, Any]) -> Feed:
        if not isinstance(example, Mapping):
            raise TypeError(f"an example is a {type(example).__name__}, expected arrays by input name")
        if example.keys() != self._inputs.keys():
            raise ValueError(f"an example has the inputs {list(example)}, expected {list(self._inputs)}")
        feed = {
            name: arrays.converted(np.asarray(x), self._inputs[name].dtype) for name, x in example.items()
        }
        for name, ids in feed.items():  # a GPU's Gather would not fail
            if (rows := self._rows[name]) and ids.max(initial=0) >= rows:
                raise ValueError(f"an example's {name} has {ids.max()}, and its embedding has {rows} rows")
        return feed

    def for_trials(self, axes_by_name: bool | None) -> list[Feed]:
        """Made-up axes of different names differ in size, or else only those in different places do."""
        self._axes_by_name = axes_by_name
        if axes_by_name is None:
            self._require_telling()
        return self._made_up(_TRIALS) + self.given

    def for_check(self, report: Report, pads_left: bool) -> Iterator[tuple[Kind, Iterable[Feed]]]:
        """For each made-up case, feeds to try until the source runs one."""
        axes = [entry for value in self._inputs.values() for entry in _dynamic_axes(value).items()]
        if self._axes_by_name is None:
            note = "other sizes than those of the examples, as the source does not run on made-up inputs"
            report.unchecked += [note] * bool(axes)
            return
        usual = _CHECKS + [Sizes(2, 13, "left")] * pads_left
        yield from (("usual", [feed]) for feed in self._made_up(usual))
        if axes:
            yield "least", self._made_up([Sizes(1, 1, "right")])
        if any(axis for axis, _ in axes):
            yield "long", self._long(lambda length: Sizes(1, length, "holes"), report)
        # As in torch's own layers, the tokens may come first.
        if any(not axis and "batch" not in name.lower() for axis, name in axes):
            yield "long", self._long(lambda length: Sizes(length, 2, "right"), report)

    def _long(self, sizes_for: Callable[[int], Sizes], report: Report) -> Iterator[Feed]:
        def shapes(length: int) -> dict[str, list[int]]:
            sizes = sizes_for(length)
            return {n: self._shape(x, sizes, self._named_sizes(sizes)) for n, x in self._inputs.items()}

        def cost(length: int) -> tuple[float, float]:
            """Rough: each weight meets each token, and attention is as wide as their square root."""
            found = shapes(length)
            names = self._inputs.keys() - self._query_masks
            tokens = max(
                (math.prod(found[n][a] for a in _dynamic_axes(self._inputs[n])) for n in names), default=1
            )
            work = tokens * (self._weights + 2 * length * math.sqrt(self._weights))
            return work, max(16 * length**2, *(16 * math.prod(shape) for shape in found.values()))

        def longest_axis(length: int) -> int:
            return max(self._named_sizes(sizes_for(length)).values())

        limit = self._limit and max(bisect(range(1, self._limit + 1), self._limit, key=longest_axis), 1)
        longest = lengths.long_length(self._thresholds, limit, cost, lengths.work_limit(report, True), report)
        return (self._made_up([sizes_for(length)])[0] for length in lengths.shorter(longest))

    @property
    def has_masks(self) -> bool:
        return any(map(_is_mask, self._inputs.values()))

    def longest_axis(self, feed: Feed) -> int:
        """Of the dynamic ones."""
        return max((feed[n].shape[a] for n, x in self._inputs.items() for a in _dynamic_axes(x)), default=0)

    def _require_telling(self) -> None:
        """An axis of size 1 hides what a view does with it."""
        for name, value in self._inputs.items():
            for axis in _dynamic_axes(value):
                is_batch_or_length = axis == 0 or (axis == 1 and len(value.shape or ()) <= 3)
                if is_batch_or_length and all(x[name].shape[axis] < 2 for x in self.given):
                    raise ValueError(
                        f"axis {axis} of {name} is dynamic: give an example in which it is 2 or more"
                    )

    def _made_up(self, all_sizes: Sequence[Sizes]) -> list[Feed]:
        if self._axes_by_name is None:
            return []
        return [self._feed(sizes) for sizes in all_sizes]

    def _feed(self, sizes: Sizes) -> Feed:
        rng, named, feed = np.random.default_rng(sizes.length), self._named_sizes(sizes), {}
        for name, value in self._inputs.items():
            shape = self._shape(value, sizes, named)
            if name in self._query_masks:
                feed[name] = _query_mask(value, shape, sizes, rng)
            else:
                own = sizes._replace(padding="right") if name in self._counted else sizes
                feed[name] = _filled(value, shape, own, self._rows[name], rng)
        return feed

    def _axes(self, value: ir.Value) -> list[tuple[int, str, bool]]:
        """The dynamic ones with their names, and whether each is a length and not the batch."""
        has_no_batch = value.name in self._query_masks and len(value.shape or ()) == 2
        return [(axis, name, axis > 0 or has_no_batch) for axis, name in _dynamic_axes(value).items()]

    def _named_sizes(self, sizes: Sizes) -> dict[str, int]:
        named: dict[str, int] = {}
        taken = 0  # lengths
        for _, name, is_length in (entry for value in self._inputs.values() for entry in self._axes(value)):
            if name not in named:
                named[name] = sizes.length + 2 * taken if is_length else sizes.batch
                taken += is_length
        # A decoder's mask covers its KV cache and its new tokens.
        totals = [name for name in named if "+" in name or "total" in name]
        if pasts := [name for name in named if "past" in name and name not in totals]:
            named |= dict.fromkeys(totals, named[pasts[0]] + sizes.length)
        return named

    def _shape(self, value: ir.Value, sizes: Sizes, named: Mapping[str, int]) -> list[int]:
        if value.shape is None:
            raise ValueError(f"the input {value.name} has no shape")
        dynamic = {
            axis: named[name] if self._axes_by_name else sizes.length if is_length else sizes.batch
            for axis, name, is_length in self._axes(value)
        }
        return [size if isinstance(size, int) else dynamic[axis] for axis, size in enumerate(value.shape)]


def _with_fractions(mask: Any, sizes: Sizes, rng: np.random.Generator) -> Any:
    """A float mask may hold anything. Its first key stays whole, so that every query has one that does."""
    if "float" in mask.dtype.name and sizes.is_odd:
        changes = (mask == 1) & (rng.random(mask.shape) < 0.3) & (np.arange(mask.shape[-1]) > 0)
        mask[changes] = rng.choice(_FRACTIONS, changes.sum())
    return mask


def _query_mask(value: ir.Value, shape: list[int], sizes: Sizes, rng: np.random.Generator) -> Any:
    """Either value may be the one that hides, so each row has both. The first key has one in all rows."""
    dtype = arrays.NUMPY_DTYPES[value.dtype or 0]
    mask = rng.random(shape) < 0.6
    mask[..., -1:], mask[..., :1] = False, True
    if "float" in dtype.name:
        return _with_fractions(mask.astype(dtype), sizes, rng)
    return (mask != sizes.is_odd).astype(dtype)


def _filled(value: ir.Value, shape: list[int], sizes: Sizes, rows: int, rng: np.random.Generator) -> Any:
    name, dtype = str(value.name).lower(), arrays.NUMPY_DTYPES[value.dtype or 0]
    if _is_mask(value) and shape:
        mask = np.ones(shape, dtype)
        row = mask[-1:] if len(shape) > 1 else mask
        row[..., _HIDDEN[sizes.padding](np.arange(shape[-1]), shape[-1])] = 0
        return ~mask if marks_padding(value) else _with_fractions(mask, sizes, rng)
    if "float" in dtype.name:
        return np.array(rng.standard_normal(shape), dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    return np.array(rng.integers(rows or 1, size=shape), dtype)
