"""gpt-oss's MXFP4 experts: blocks [E, N, K / 32, 16] of two codes a byte, and exponents [E, N, K / 32]."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ortops.export.pretrained.layouts.layout import Layer, Layout, Settings, derived, fields
from ortops.export.quantization.weight import QuantisedWeight

_BLOCK, _EXPONENT_BIAS = 32, 127


def _projection(layer: Layer, key: str) -> Tensor:
    """[E, K, N], as the model holds it."""
    blocks = layer.take(f"{key}_blocks", [torch.uint8], [None, None, None, _BLOCK // 2])
    exponents = layer.take(f"{key}_scales", [torch.uint8], blocks.shape[:-1])
    experts, rows, groups = exponents.shape
    count, columns = experts * rows, groups * _BLOCK

    def powers(x: Tensor) -> Tensor:
        return (x.view(count, groups).float() - _EXPONENT_BIAS).exp2()

    codes = derived(blocks, lambda x: fields(x.view(count, -1), 4, columns), [count, columns], torch.uint8)
    scales = derived(exponents, powers, [count, groups], torch.float32)
    whole = QuantisedWeight(f"{layer.name}.{key}", "fp4", codes, scales, _BLOCK).rows()
    return replace(whole, indices=whole.indices.view(experts, rows)).tensor(torch.float32).mT


class Mxfp4(Layout):
    name = "MXFP4"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require_only("quant_method modules_to_not_convert dequantize")

    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        keys = [key for key in ("gate_up_proj", "down_proj") if layer.peek(f"{key}_blocks") is not None]
        return {key: _projection(layer, key) for key in keys}
