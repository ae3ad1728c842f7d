"""The compressed-tensors layouts, as LLM Compressor writes them.

A layer has weight_packed [N, K * bits / 32] and weight_shape, or else a weight with a code in each byte.
Beside it are weight_scale, and perhaps weight_zero_point and weight_g_idx. Integer codes and zero points are
signed, and packed with an offset of half their range.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ortops.export.deferred import values_of
from ortops.export.pretrained.layouts.layout import (
    Layer,
    Layout,
    Settings,
    as_weight,
    block_shapes,
    by_rows,
    ceil_div,
    derived,
    fields,
    signed,
)
from ortops.export.quantization.weight import CODE_DTYPES, Kind, QuantisedWeight

_SETTINGS = """
    quant_method version config_groups format ignore kv_cache_scheme sparsity_config quantization_status
    global_compression_ratio
"""
_LACKING = {"transform_config": "Hadamard and other transforms", "moe_sparsity_config": "pruned experts"}
_GROUP_SETTINGS = "targets weights input_activations output_activations format"
_WEIGHT_SETTINGS = """
    num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype observer
    observer_kwargs
"""
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Scheme(NamedTuple):
    kind: Kind
    block: tuple[int | None, int | None]  # the rows and columns of one scale, where None is all
    is_symmetric: bool

    @staticmethod
    def of(weights: Settings) -> "_Scheme":
        weights.require_only(_WEIGHT_SETTINGS)
        weights.choice("dynamic", [False], False)
        is_int = weights.choice("type", ["int", "float"], "int") == "int"
        bits = weights.choice("num_bits", [4, 8] if is_int else [8], 8)
        implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
        strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], implied)
        block: tuple[int | None, int | None] = (None if strategy == "tensor" else 1, None)
        if strategy == "group":
            block = (1, weights.group_size("group_size", bits))
        elif strategy == "block":
            block = weights.block("block_structure", bits)
        kind: Kind = "fp8" if not is_int else "int4" if bits == 4 else "int8"
        return _Scheme(kind, block, weights.choice("symmetric", [True, False], True))


def _matcher(settings: Settings, key: str, target: str) -> Callable[[str], object]:
    if target.startswith("re:"):
        return settings.pattern(key, target.removeprefix("re:")).match
    return lambda name: target in (name, "Linear")


def _targets(settings: Settings, key: str) -> list[str]:
    targets = settings.get(key, [])
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise settings.refusal(key, "expected a list of names")
    return targets


class CompressedTensors(Layout):
    name = "compressed-tensors"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require_only(_SETTINGS, _LACKING)
        if settings.part("sparsity_config").get("format", "dense") != "dense":
            raise settings.refusal("sparsity_config", "and ortops lacks sparse layouts")
        groups, schemes = settings.part("config_groups"), {}
        self.quantises_cache = bool(settings.get("kv_cache_scheme"))
        for group in map(groups.part, groups.values):
            group.require_only(_GROUP_SETTINGS)
            self.quantises_activations |= bool(
                group.get("input_activations") or group.get("output_activations")
            )
            scheme = None
            if group.get("weights"):
                (group if group.get("format") else settings).choice("format", _FORMATS)
                scheme = _Scheme.of(group.part("weights"))
            for target in _targets(group, "targets"):
                if scheme and target == "Embedding":
                    raise group.refusal("targets", "and ortops lacks quantised embeddings")
                schemes[target] = _matcher(group, "targets", target), scheme
        # The library's order: what is ignored, then names, then patterns, and then the class.
        ranked = sorted(schemes, key=lambda target: (target == "Linear", "re:" in target, target))
        ignored = [(_matcher(settings, "ignore", target), None) for target in _targets(settings, "ignore")]
        self._rules = [*ignored, *(schemes[target] for target in ranked)]

    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        if layer.peek("weight_scale") is None and layer.peek("weight_packed") is None:
            return {}
        scheme = next((own for matches, own in self._rules if matches(layer.name)), None)
        if scheme is None:
            raise layer.refusal("is quantised, and is in `ignore` or in no config group", "correct those")
        codes = (_unpacked_codes if layer.peek("weight_packed") is not None else _codes)(layer, scheme.kind)
        block = (scheme.block[0] or len(codes), scheme.block[1] or codes.shape[1])
        scales = layer.block_scales("weight_scale", codes.shape, block)
        zero_points = _zero_points(layer, scheme, codes, block)
        index = layer.peek("weight_g_idx")
        if index is not None and (values_of(index) == -1).all():  # as it is before calibration
            layer.take("weight_g_idx", [index.dtype], index.shape)
        index = layer.group_index("weight_g_idx", codes.shape[1], block[1])
        return as_weight(
            QuantisedWeight(layer.name, scheme.kind, codes, scales, block[1], zero_points, index)
        )


def _unpacked_codes(layer: Layer, kind: Kind) -> Tensor:
    if kind == "fp8":
        raise layer.refusal("has a weight_packed, and its config group is for floats", "correct the group")
    bits = 4 if kind == "int4" else 8
    rows, columns = layer.take("weight_shape", [torch.int64, torch.int32], [2]).tolist()
    words = layer.take("weight_packed", [torch.int32], [rows, ceil_div(columns * bits, 32)])

    def codes(packed: Tensor) -> Tensor:
        unsigned = fields(packed, bits, columns)
        return unsigned if bits == 4 else signed(unsigned)

    return derived(words, codes, [rows, columns], CODE_DTYPES[kind])


def _codes(layer: Layer, kind: Kind) -> Tensor:
    codes = layer.take("weight", [CODE_DTYPES["fp8" if kind == "fp8" else "int8"]], [None, None])
    if kind != "int4":
        return codes

    def unsigned(values: Tensor) -> Tensor:
        _require_4_bits(layer, values)
        return (values + 8).view(torch.uint8)

    return derived(codes, unsigned, codes.shape, torch.uint8)


def _require_4_bits(layer: Layer, values: Tensor) -> None:
    if values.min() < -8 or values.max() > 7:
        raise layer.refusal("has values outside the 4 bits of its config group", "correct num_bits")


def _zero_points(layer: Layer, scheme: _Scheme, codes: Tensor, block: tuple[int, int]) -> Tensor | None:
    key, (rows, columns) = "weight_zero_point", codes.shape
    saved, bits = layer.peek(key), 4 if scheme.kind == "int4" else 8
    if saved is None and scheme.is_symmetric:
        return None
    if saved is not None and saved.dtype == torch.int32 and block[0] == 1:  # packed along the rows
        groups = ceil_div(columns, block[1])
        words = layer.take(key, [torch.int32], [ceil_div(rows * bits, 32), groups])

        def unpacked(packed: Tensor) -> Tensor:
            return fields(packed.T, bits, rows).T.sub(2 ** (bits - 1)).view(torch.int8)

        points = derived(words, unpacked, [rows, groups], torch.int8)
    else:
        dtypes = [CODE_DTYPES["fp8" if scheme.kind == "fp8" else "int8"]]
        points = by_rows(layer.take(key, dtypes, *block_shapes(codes.shape, block)), rows, block[0])
    if not scheme.is_symmetric and bits == 4:
        _require_4_bits(layer, values_of(points))
        return derived(points, lambda x: x + 8, points.shape, torch.int8)
    if not values_of(points).view(torch.int8).any():
        return None
    if scheme.is_symmetric:
        raise layer.refusal("has zero points, and its config group is symmetric", "correct the group")
    raise layer.refusal("has zero points, and ortops lacks asymmetric 8-bit weights")
