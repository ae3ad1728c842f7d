"""The GPTQ layout, as AutoGPTQ, GPTQModel and Optimum write it.

A layer has qweight [K * bits / 32, N], qzeros [G, N * bits / 32], scales [G, N] and g_idx [K].
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ortops.export.deferred import values_of
from ortops.export.pretrained.layouts.layout import (
    FLOATS,
    Layer,
    Layout,
    Settings,
    as_weight,
    ceil_div,
    derived,
    fields,
    signed,
)
from ortops.export.quantization.weight import CODE_DTYPES, Kind, QuantisedWeight

FOLLOWED = """
    quant_method method bits group_size desc_act sym format checkpoint_format pack_dtype dynamic meta
"""
# How the weights were found, which kernel to load them into, and what the tensors themselves show.
HARMLESS = """
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse dataset tokenizer
    batch_size model_seqlen pad_token_id cache_block_outputs block_name_to_quantize lm_head
    module_name_preceding_first_block modules_in_block_to_quantize model_name_or_path model_file_base_name
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length
    hyb_act pack_impl v2 v2_alpha gptaq foem hessian failsafe fallback
"""
LACKING = {
    "is_marlin_format": "Marlin's layout",
    "rotation": "Hadamard transforms",
    "adapter": "adapters on quantised weights",
}
_OVERRIDES = "bits group_size desc_act sym pack_dtype"
_FORMATS = ("gptq", "gptq_v2")


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    may_reorder: bool
    is_symmetric: bool

    @staticmethod
    def of(settings: Settings) -> "_Scheme":
        settings.choice("pack_dtype", ["int32"], "int32")
        bits = settings.choice("bits", [4, 8])
        desc_act, sym = (settings.choice(key, [True, False], True) for key in ("desc_act", "sym"))
        return _Scheme(bits, settings.group_size("group_size", bits), desc_act, sym)


def _files(base: str) -> list[str]:
    return [f"{base}.{kind}{shards}" for kind in ("safetensors", "bin") for shards in ("", ".index.json")]


class Gptq(Layout):
    name = "GPTQ"
    transposes_conv1d = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require_only(f"{FOLLOWED} {HARMLESS}", LACKING)
        own = settings.choice("format", _FORMATS, "gptq")
        self._is_v1 = settings.choice("checkpoint_format", _FORMATS, own) == "gptq"
        if settings.get("format") and self._is_v1 != (own == "gptq"):
            raise settings.refusal("format", "which contradicts its checkpoint_format")
        if base := settings.get("model_file_base_name"):
            if Path(str(base)).name != base:
                raise settings.refusal("model_file_base_name", "expected the name of a file in its folder")
            self.files = _files(base)
        self._borrows = "gptqmodel" in str(settings.part("meta").get("quantizer")).lower()
        self._scheme, dynamic = _Scheme.of(settings), settings.part("dynamic")
        self.last_files = _files(f"gptq_model-{self._scheme.bits}bit-{self._scheme.group_size or -1}g")
        self._overrides = []
        for key in dynamic.values:
            changes = dynamic.part(key)
            changes.require_only(f"{_OVERRIDES} {HARMLESS}", LACKING)
            scheme = _Scheme.of(Settings(changes.where, {**settings.values, **changes.values}))
            pattern = settings.pattern("dynamic", key[2:] if key.startswith(("+:", "-:")) else key)
            self._overrides.append((pattern, None if key.startswith("-:") else scheme))

    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        if layer.peek("qweight") is None:
            return {}
        scheme = next((own for pattern, own in self._overrides if pattern.match(layer.name)), self._scheme)
        if scheme is None:
            raise layer.refusal("is quantised, and its dynamic settings leave it out", "correct them")
        bits, per_word = scheme.bits, 32 // scheme.bits
        index = layer.peek("g_idx")
        height = None if index is None else ceil_div(index.numel(), per_word)
        words = layer.take("qweight", [torch.int32], [height, None])
        columns, rows = len(words) * per_word if index is None else index.numel(), words.shape[1]
        size = scheme.group_size or columns
        groups = ceil_div(columns, size)
        scales = layer.take("scales", FLOATS, [groups, rows])
        zero_points = self._zero_points(layer, scheme, groups, rows)
        group_index = layer.group_index("g_idx", columns, size)
        if group_index is not None and not scheme.may_reorder:
            raise layer.refusal("has act-order in its g_idx, and desc_act is false", "correct desc_act")

        def codes(packed: Tensor) -> Tensor:
            unsigned = fields(packed.T, bits, columns)
            return unsigned if bits == 4 else signed(unsigned)

        kind: Kind = "int4" if bits == 4 else "int8"
        unpacked = derived(words, codes, [rows, columns], CODE_DTYPES[kind])
        return as_weight(
            QuantisedWeight(layer.name, kind, unpacked, scales.T, size, zero_points, group_index)
        )

    def _zero_points(self, layer: Layer, scheme: _Scheme, groups: int, rows: int) -> Tensor | None:
        """None if all are the middle code."""
        bits, middle = scheme.bits, 2 ** (scheme.bits - 1)
        words = layer.take("qzeros", [torch.int32], [groups, ceil_div(rows * bits, 32)])

        def unpacked(packed: Tensor) -> Tensor:
            if not self._is_v1:
                return fields(packed, bits, rows).T
            # Version 1 stores one less. GPTQModel subtracts from whole words, so a 0 borrows from the next.
            if self._borrows:
                return fields(packed + (2**32 - 1) // (2**bits - 1), bits, rows).T
            return (fields(packed, bits, rows) + 1).bitwise_and(2**bits - 1).T

        least, most = map(int, unpacked(values_of(words)).aminmax())
        if least == most == middle:
            return None
        if scheme.is_symmetric and least == most:
            raise layer.refusal(
                f"is symmetric, and all its zero points are {least} instead of {middle}",
                "correct checkpoint_format, which is 'gptq' or 'gptq_v2'",
            )
        if bits == 8:
            raise layer.refusal("has zero points, and ortops lacks asymmetric 8-bit weights")
        return derived(words, lambda x: unpacked(x).view(torch.int8), [rows, groups], torch.int8)
