"""A caller's own inputs for a model, and their dynamic axes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ortops.export.verify.examples import PAIRED_AXES, is_paired

Inputs = dict[str, Any]


def read_examples(model: Any, given: Any, dtype: torch.dtype, argument: str) -> list[Inputs]:
    """On the model's device, with floats in `dtype`. `argument` names them in errors."""
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(example, Mapping) and example for example in listed):
        raise TypeError(
            f"{argument} is not a mapping of the model's inputs by name, as its processor gives, "
            "nor a list of such mappings"
        )
    parameters = inspect.signature(model.forward).parameters.values()
    known = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for example in listed:
        # A forward pass with **kwargs would drop it without a word.
        if unknown := [name for name in example if name not in known]:
            raise ValueError(f"{argument} has {unknown[0]!r}, and {type(model).__name__} takes {known}")
        if set(example) != set(listed[0]):
            raise ValueError(f"{argument} has {list(listed[0])} and then {list(example)}: use the same names")

    def converted(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor | np.ndarray | list):
            return value  # a flag, which becomes a constant
        try:
            x = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{name} in {argument} is not one array of numbers: pad its rows") from error
        return x.to(model.device, dtype if x.is_floating_point() else None)

    names = [name for name in known if listed[0].get(name) is not None]
    return [{name: converted(name, example[name]) for name in names} for example in listed]


def default_axes(model: Any, examples: Sequence[Inputs]) -> dict[str, dict[int, str] | None]:
    """The batch, the tokens or samples, and any other axis in which the examples differ."""
    # For each tensor and axis, its size in each example.
    sizes: dict[str, list[tuple[int, ...]]] = {}
    for name in (name for name, x in examples[0].items() if isinstance(x, torch.Tensor)):
        if len({getattr(example[name], "ndim", None) for example in examples}) > 1:
            raise ValueError(f"{name} in example_inputs has several ranks: give each the same axes")
        sizes[name] = list(zip(*(example[name].shape for example in examples), strict=True))
    leads = {"decoder_input_ids": "decoder_sequence", "input_values": "samples"}
    if len(sizes.get("input_values", ())) > 2:  # a spectrogram
        del leads["input_values"]
    leads |= dict.fromkeys(("input_ids", "inputs_embeds"), "sequence")
    labels: dict[tuple[int, tuple[int, ...]], str] = {}  # equal axes share a name

    def axes_of(name: str) -> dict[int, str]:
        if is_paired(model) and name in PAIRED_AXES:
            return PAIRED_AXES[name]
        axes = {}
        for axis, size in enumerate(sizes[name]):
            is_decoders = name.startswith("decoder_")
            alike = [
                label
                for lead, label in leads.items()
                if lead.startswith("decoder_") == is_decoders and sizes.get(lead, [])[:2] == sizes[name][:2]
            ]
            if axis == 0:
                axes[0] = labels.setdefault((0, size), f"{name}_batch" if labels else "batch")
            elif axis == 1 and alike and not name.startswith("pixel_"):
                axes[1] = alike[0]
            elif len(set(size)) > 1:
                axes[axis] = labels.setdefault((axis, size), f"{name}_{axis}")
        return axes

    return {name: axes_of(name) if name in sizes else None for name in examples[0]}
