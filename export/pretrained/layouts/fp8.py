"""The FP8 layouts: a layer's weight is in e4m3, and has a scale for all of it, each row or each block."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ortops.export.pretrained.layouts.layout import Layer, Layout, Settings, as_weight
from ortops.export.quantization.weight import QuantisedWeight

_MODELOPT_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")


class _Fp8Layout(Layout):
    _block: tuple[int, int] | None = None

    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        # In spite of its name, weight_scale_inv multiplies the codes too.
        for key in ("weight_scale_inv", "weight_scale"):
            if (saved := layer.peek(key)) is not None:
                codes = layer.take("weight", [torch.float8_e4m3fn], [None, None])
                block = self._block or (len(codes) if saved.numel() == 1 else 1, codes.shape[1])
                scales = layer.block_scales(key, codes.shape, block)
                return as_weight(QuantisedWeight(layer.name, "fp8", codes, scales, block[1]))
        return {}


class Fp8(_Fp8Layout):
    """As transformers, AutoFP8 and DeepSeek write it."""

    name = "FP8"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require_only("""
            quant_method fmt weight_block_size activation_scheme kv_cache_scheme scale_fmt expert_dtype
            dequantize modules_to_not_convert modules_to_convert ignored_layers
        """)
        settings.choice("fmt", ["e4m3"], "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        if settings.get("weight_block_size"):
            self._block = settings.block("weight_block_size", 8)
        self.quantises_activations, self.quantises_cache = True, bool(settings.get("kv_cache_scheme"))


class FbgemmFp8(_Fp8Layout):
    name = "FBGEMM's FP8"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require_only("quant_method activation_scale_ub modules_to_not_convert")
        self.quantises_activations = True


class ModelOpt(_Fp8Layout):
    """From hf_quant_config.json's settings, or config.json's, whose groups only repeat its quant_algo."""

    name = "ModelOpt's FP8"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        has_blocks = settings.choice("quant_algo", _MODELOPT_ALGORITHMS) == "fp8_pb_wo"
        settings.require_only("""
            quant_method quant_algo group_size producer exclude_modules ignore config_groups kv_cache_scheme
            kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version
            kv_cache_deployment_supported quant_library
        """)
        if has_blocks:
            size = settings.group_size("group_size", 8, 128)
            self._block = (size, size) if size else None
        self.quantises_activations = not has_blocks
        self.quantises_cache = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
