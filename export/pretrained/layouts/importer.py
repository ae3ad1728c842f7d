"""Turns a quantised checkpoint's tensors into those of the plain model, which keep their codes."""

import copy
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ortops.export.deferred import values_of
from ortops.export.pretrained.layouts.layout import CURE, FLOATS, Layer, Layout
from ortops.export.quantization.weight import QuantisedWeight, cast, is_quantised, weights_of
from ortops.runtime import arrays

# The activations and the KV cache stay in floats, so their scales change nothing.
_UNUSED = re.compile(
    r"(?P<activations>(input|output|activation|q|prob)_(scale|zero_point)|input_scale_ub)"
    r"|(?P<cache>(k|v|kv)_(scale|zero_point))"
)
_HEADS = ("lm_head", "embed_out")


def _scheme(weight: QuantisedWeight) -> str:
    is_whole = weight.group_size >= weight.codes.shape[1]
    traits = ["no groups" if is_whole else f"groups of {weight.group_size}"]
    traits += ["zero points"] * (weight.zero_points is not None)
    traits += ["act-order"] * (weight.group_index is not None)
    return f"{weight.kind} ({', '.join(traits)})"


class Importer:
    def __init__(self, checkpoint: str, layout: Layout) -> None:
        self._checkpoint, self.layout = checkpoint, layout
        self._weights: list[QuantisedWeight] = []
        self._unused: Counter[str] = Counter()

    def plain_tensors(self, saved: dict[str, Tensor], kind: Any, config: Any) -> dict[str, Tensor]:
        """For a model of this `kind`. A quantised head unties `config`'s embeddings."""
        left, made = dict(saved), dict[str, Tensor]()
        for name in dict.fromkeys(key.rpartition(".")[0] for key in saved):
            found = self.layout.read(Layer(self._checkpoint, name, left))
            made |= {f"{name}.{key}": x for key, x in found.items()}
        for key in saved:
            if unused := _UNUSED.fullmatch(key.rpartition(".")[2]):
                self._unused[str(unused.lastgroup)] += 1
                del left[key]
        self._require_consumed(left, made)
        self._weights = [weight for x in made.values() for weight in weights_of(x)]
        if any(f"{head}.weight" in made for head in _HEADS):
            config.tie_word_embeddings = False
        self._fit(left, made, kind, config)
        dtype = next((x.dtype for x in left.values() if x.dtype in FLOATS), torch.float32)
        return left | {key: cast(x, dtype) for key, x in made.items()}

    def _require_consumed(self, left: dict[str, Tensor], made: dict[str, Tensor]) -> None:
        """transformers would cast codes to floats, and may take a longer name for a weight's."""
        where = self.layout.settings.where
        layers = {key.removesuffix(".weight") for key in made if key.endswith(".weight")}
        for key, x in left.items():
            layer, _, own = key.rpartition(".")
            is_codes = x.dtype not in FLOATS and x.ndim > 1 and not own.endswith(("bias", "_ids", "mask"))
            if is_codes or key in made or (layer in layers and own != "bias"):
                raise ValueError(
                    f"{self._checkpoint} has {key} in {arrays.dtype_name(x.dtype)}, which is no part of the "
                    f"{self.layout.name} layout that ortops reads, so the export would be another "
                    f"model: {CURE}"
                )
        if not made and not self._unused:
            raise ValueError(
                f"{where} declares {self.layout.name}, and no weight is stored in that layout: "
                "remove those settings, or save the model in its compressed form"
            )

    def _fit(self, left: dict[str, Tensor], made: dict[str, Tensor], kind: Any, config: Any) -> None:
        """Goes by the modules' last names, as transformers may rename their parents."""
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"
        with torch.device("meta"):
            modules = [(name.rpartition(".")[2], module) for name, module in kind(config).named_modules()]
        biased = {name for name, module in modules if getattr(module, "bias", None) is not None}
        conv1d = {name for name, module in modules if type(module).__name__ == "Conv1D"}
        for key, x in made.items():
            layer = key.removesuffix(".weight")
            own, bias = layer.rpartition(".")[2], left.get(f"{layer}.bias")
            if own in conv1d and self.layout.transposes_conv1d:
                made[key] = x.T
            if bias is not None and own not in biased:  # AutoGPTQ saves zeros for every layer
                if values_of(bias).any():
                    raise ValueError(
                        f"{self._checkpoint} has a {layer}.bias that is not zero, and {kind.__name__} has no "
                        "such bias: correct its config.json"
                    )
                del left[f"{layer}.bias"]

    def require_held(self, model: Any) -> None:
        """After transformers has renamed, joined and tied the tensors."""
        held = {weight for x in model.parameters() if is_quantised(x) for weight in weights_of(x)}
        if lost := next((weight for weight in self._weights if weight not in held), None):
            raise ValueError(
                f"{lost.name} in {self._checkpoint} is quantised, and {type(model).__name__} drops it or "
                "joins it with weights that are not: quantise all of a layer's experts, or none"
            )

    def notes(self, dtype: torch.dtype) -> list[str]:
        """For the report of an export in this dtype."""
        layout, schemes = self.layout, Counter(map(_scheme, self._weights))
        listed = ", ".join(f"{count} in {scheme}" for scheme, count in schemes.most_common())
        notes = [f"weights from {layout.name}: {listed or 'none is quantised'}"]
        own = {weight.scales.dtype for weight in self._weights if weight.kind == "int4"} - {dtype}
        if own and dtype != torch.float32:
            names = " and ".join(sorted(map(arrays.dtype_name, own)))
            notes.append(f"their scales are rounded from {names} to {arrays.dtype_name(dtype)}")
        for key, what, is_declared in (
            ("activations", "the activations", layout.quantises_activations),
            ("cache", "the KV cache", layout.quantises_cache),
        ):
            if is_declared or self._unused[key]:
                scales = f", or its {self._unused[key]} tensors of scales for that" * bool(self._unused[key])
                notes.append(f"not its quantisation of {what}{scales}")
        return notes
