"""AWQ's GEMM layout, as AutoAWQ writes it: qweight [K, N / 8], qzeros [G, N / 8] and scales [G, N]."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ortops.export.pretrained.layouts import gptq
from ortops.export.pretrained.layouts.layout import (
    FLOATS,
    Layer,
    Layout,
    Settings,
    as_weight,
    ceil_div,
    derived,
)
from ortops.export.quantization.weight import QuantisedWeight

_FOLLOWED = "quant_method method bits group_size version format checkpoint_format pack_dtype"
# qzeros holds the zero points in any case. The last ones choose kernels.
_HARMLESS = f"""
    {gptq.HARMLESS} meta zero_point sym modules_to_not_convert do_fuse fuse_max_seq_len modules_to_fuse
"""
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight rows


def _unpacked(words: Tensor) -> Tensor:
    """uint8 [N, columns], from [columns, N / 8]."""
    words = words.T.contiguous()
    return torch.stack([(words >> shift & 15).to(torch.uint8) for shift in _SHIFTS], 1).flatten(0, 1)


class Awq(Layout):
    name = "AWQ"
    transposes_conv1d = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require_only(f"{_FOLLOWED} {_HARMLESS}", gptq.LACKING | {"desc_act": "act-order for AWQ"})
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ["gemm"], "gemm")
        if str(settings.get("backend")).lower() == "llm-awq":
            raise settings.refusal("backend", "and ortops lacks that library's layout")
        settings.choice("pack_dtype", ["int32"], "int32")
        self._group_size = settings.group_size("group_size", settings.choice("bits", [4], 4), 128)

    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        if layer.peek("qweight") is None:
            if layer.peek("scales") is not None and layer.peek("qzeros") is None:
                raise layer.refusal("has scales for an activation, and ortops lacks AWQ's scaled activations")
            return {}
        words = layer.take("qweight", [torch.int32], [None, None])
        columns, rows = len(words), 8 * words.shape[1]
        size = self._group_size or columns
        groups = ceil_div(columns, size)
        scales = layer.take("scales", FLOATS, [groups, rows])
        zeros = layer.take("qzeros", [torch.int32], [groups, rows // 8])
        codes = derived(words, _unpacked, [rows, columns], torch.uint8)
        zero_points = derived(zeros, lambda x: _unpacked(x).view(torch.int8), [rows, groups], torch.int8)
        return as_weight(QuantisedWeight(layer.name, "int4", codes, scales.T, size, zero_points))
