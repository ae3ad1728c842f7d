"""Finds the layout that a checkpoint declares, in its config.json or in a library's own file."""

from collections.abc import Callable
from typing import Any

from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.layouts import gptq
from ortops.export.pretrained.layouts.awq import Awq
from ortops.export.pretrained.layouts.compressed_tensors import CompressedTensors
from ortops.export.pretrained.layouts.fp8 import FbgemmFp8, Fp8, ModelOpt
from ortops.export.pretrained.layouts.layout import CURE, Layout, Settings
from ortops.export.pretrained.layouts.mxfp4 import Mxfp4

_LAYOUTS: dict[str, Callable[[Settings], Layout]] = {
    "gptq": gptq.Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": FbgemmFp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
_ATTRIBUTES = ("quantization_config", "compression_config")  # the second is compressed-tensors' older one
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
_MUST_AGREE = {*gptq.FOLLOWED.split(), "version", "quant_algo"} - {"meta"}
_UNNAMED = "an unknown method"
# AutoRound writes other libraries' layouts, and adds how it tuned the weights and treats the activations.
_AUTOROUND = """
    autoround_version provider data_type scale_dtype amp iters lr minmax_lr nsamples seqlen batch_size dataset
    gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input quant_block_list to_quant_block_names block_name_to_quantize
    train_bs act_bits act_data_type act_dynamic act_group_size act_sym
"""
_AUTOROUND_FP8 = "bits group_size sym"  # which repeat that layout's own settings


def method_of(values: Any) -> str:
    values = dict(values)
    is_bitsandbytes = values.get("load_in_4bit") or values.get("load_in_8bit")
    implied = "bitsandbytes" if is_bitsandbytes else "modelopt" if "quant_algo" in values else _UNNAMED
    method = values.get("quant_method") or implied
    return str(getattr(method, "value", method))


def _in_own_file(checkpoint: Checkpoint, method: str) -> Settings | None:
    """Where config.json names a `method`, only that library's file counts."""
    for file, usual in _FILES.items():
        if method not in (_UNNAMED, usual) or not (values := checkpoint.read(file)):
            continue
        where = f"{file} of {checkpoint.name}"
        if usual == "modelopt":
            values = Settings(where, values.get("quantization", values)).values
        values = {_OLDER_NAMES.get(key, key): value for key, value in values.items()}
        return Settings(where, {"quant_method": usual} | values)
    return None


def _joined(config: Settings, own: Settings) -> Settings:
    """Some libraries read one and some the other, and either may leave a setting out."""
    for key in sorted(_MUST_AGREE):
        first, second = (x.lower() if isinstance(x, str) else x for x in (config.get(key), own.get(key)))
        if first is not None and second is not None and first != second:
            raise ValueError(
                f"{config.where} has {key}={first!r}, and {own.where} has {second!r}: make the two agree"
            )
    given = {key: value for key, value in config.values.items() if value is not None}
    return Settings(config.where, {**own.values, **given})


def _layout_of(settings: Settings, method: str) -> Layout:
    if not settings.get("autoround_version"):
        return _LAYOUTS[method](settings)
    settings.choice("data_type", ["int", "int_sym", "int_asym", "fp", "fp8"], "int")
    added = _AUTOROUND.split() + _AUTOROUND_FP8.split() * (method == "fp8")
    own = {key: value for key, value in settings.values.items() if key not in added}
    layout = _LAYOUTS[method](Settings(settings.where, own))
    layout.quantises_activations |= settings.get("act_bits", 16) not in (16, 32)
    return layout


def find_layout(checkpoint: Checkpoint, config: Any) -> Layout | None:
    """Takes the settings out of `config`, or transformers would ask for their library."""
    if isinstance(mlx := vars(config).get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys():
        raise ValueError(f"{checkpoint.name} is quantised with MLX, which ortops does not read: {CURE}")
    settings = None
    for attribute in reversed(_ATTRIBUTES):
        if values := vars(config).pop(attribute, None):
            settings = Settings(f"the {attribute} of {checkpoint.name}", values)
    if own := _in_own_file(checkpoint, method_of(settings.values) if settings else _UNNAMED):
        settings = _joined(settings, own) if settings else own
    if settings is None:
        return None
    if (method := method_of(settings.values)) not in _LAYOUTS:
        raise ValueError(
            f"{checkpoint.name} is quantised with {method}, and ortops reads only "
            f"{', '.join(_LAYOUTS)}: {CURE}"
        )
    return _layout_of(settings, method)
