"""The inputs that a source model runs on: the user's, and made-up ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops import arrays

Feed = dict[str, Any]


class Sizes(NamedTuple):
    batch: int
    length: int
    padding: str  # of the last row of a mask: "right", or "scattered" with the first token hidden


# Odd lengths, so that no two axes can be mistaken for each other. The longest is past `masks.SMALL`.
_TRIALS = [Sizes(2, 5, "right"), Sizes(3, 19, "scattered")]
_CHECKS = [Sizes(1, 11, "right"), Sizes(4, 23, "right")]
_IDS_PASS_THROUGH = ("Cast", "Reshape", "Identity", "Unsqueeze", "Squeeze")


def _table_rows(ids: ir.Value) -> list[int]:
    """Of the embeddings that these ids index."""
    rows = []
    for node, place in ids.uses():
        tables = {"Gather": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4}}.get(node.op_type, {})
        if place in tables and (table := node.inputs[tables[place]]) and table.const_value is not None:
            rows.append(table.const_value.shape.numpy()[0])
        elif node.op_type in _IDS_PASS_THROUGH and place == 0:
            rows += _table_rows(node.outputs[0])
    return rows


def marks_padding(mask: ir.Value) -> bool:
    """As torch's own layers have it. Other masks mark the tokens."""
    return mask.dtype == ir.DataType.BOOL and str(mask.name).endswith("padding_mask")


def _dynamic_axes(value: ir.Value) -> dict[int, str]:
    return {
        axis: d.value or f"axis {axis}" for axis, d in enumerate(value.shape or ()) if not isinstance(d, int)
    }


class Examples:
    def __init__(self, model: ir.Model, given: Sequence[Mapping[str, Any]]) -> None:
        self._inputs = {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}
        for name, value in self._inputs.items():
            if not isinstance(value.type, ir.TensorType) or value.dtype not in arrays.NUMPY_DTYPES:
                raise ValueError(f"the input {name} is a {value.type}, expected a tensor of numbers")
        self.given = [self._read(example) for example in given]
        self._axes_by_name: bool | None = None  # None where no made-up inputs run

    def _read(self, example: Mapping[str, Any]) -> Feed:
        if not isinstance(example, Mapping):
            raise TypeError(f"an example is a {type(example).__name__}, expected arrays by input name")
        if example.keys() != self._inputs.keys():
            raise ValueError(f"an example has the inputs {list(example)}, expected {list(self._inputs)}")
        return {
            name: arrays.converted(np.asarray(x), self._inputs[name].dtype) for name, x in example.items()
        }

    def for_trials(self, axes_by_name: bool | None) -> list[Feed]:
        """Made-up axes of different names differ in size, or else only those in different places do."""
        self._axes_by_name = axes_by_name
        if axes_by_name is None:
            self._require_telling()
        return self._made_up(_TRIALS) + self.given

    def for_check(self) -> list[Feed]:
        return self._made_up(_CHECKS) + self.given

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
        feeds = []
        for sizes in all_sizes:
            rng, named = np.random.default_rng(sizes.length), self._named_sizes(sizes)
            feeds.append(
                {
                    name: _filled(name, x, self._shape(x, sizes, named), sizes, rng)
                    for name, x in self._inputs.items()
                }
            )
        return feeds

    def _named_sizes(self, sizes: Sizes) -> dict[str, int]:
        named: dict[str, int] = {}
        axes = [entry for value in self._inputs.values() for entry in _dynamic_axes(value).items()]
        for axis, name in axes:
            lengths = [size for size in named.values() if size >= sizes.length]
            named.setdefault(name, sizes.length + 2 * len(lengths) if axis else sizes.batch)
        # A decoder's mask covers its cache and its new tokens.
        totals = [name for name in named if "+" in name or "total" in name]
        if pasts := [name for name in named if "past" in name and name not in totals]:
            named |= dict.fromkeys(totals, named[pasts[0]] + sizes.length)
        return named

    def _shape(self, value: ir.Value, sizes: Sizes, named: Mapping[str, int]) -> list[int]:
        if value.shape is None:
            raise ValueError(f"the input {value.name} has no shape")
        dynamic = {
            axis: named[name] if self._axes_by_name else sizes.length if axis else sizes.batch
            for axis, name in _dynamic_axes(value).items()
        }
        return [size if isinstance(size, int) else dynamic[axis] for axis, size in enumerate(value.shape)]


def _filled(name: str, value: ir.Value, shape: list[int], sizes: Sizes, rng: np.random.Generator) -> Any:
    dtype = arrays.NUMPY_DTYPES[value.dtype or 0]
    is_float = "float" in dtype.name
    if "mask" in name.lower() and shape and (len(shape) == 2 or not is_float):
        mask = np.ones(shape, dtype)
        row = mask[-1:] if len(shape) > 1 else mask
        row[..., slice(shape[-1] // 2 + 1, None) if sizes.padding == "right" else slice(0, None, 3)] = 0
        return ~mask if marks_padding(value) else mask
    if is_float:
        return np.array(rng.standard_normal(shape), dtype)
    if "position" in name.lower() and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    return np.array(rng.integers(min(_table_rows(value), default=1), size=shape), dtype)
