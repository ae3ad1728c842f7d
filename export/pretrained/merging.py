"""Merges a model's LoRA layers into its weights, with peft's arithmetic, and leaves the model as it is."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ortops.export.deferred import DeferredTensor, converted, is_small, replace_tensors, values_of
from ortops.export.pretrained.alterations import HARMLESS_HOOKS, is_own_method
from ortops.export.traced.models import class_of, working_copy
from ortops.export.traced.models.huggingface import kept_in_fp32

_MERGED_SETTINGS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
}
# They act in training only, or with a setting that is refused.
_HARMLESS_SETTINGS = {
    *(
        "inference_mode",
        "lora_dropout",
        "peft_version",
        "runtime_config",
        "megatron_core",
        "qalora_group_size",
    ),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_MERGED_LAYERS = {
    *(
        f"peft.tuners.lora.layer.{x}"
        for x in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
    ),
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer",
}
_CURE = "if peft can merge it, export the result of the PeftModel's merge_and_unload()"


def import_peft() -> Any:
    try:
        return importlib.import_module("peft")
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"merging an adapter needs {error.name}: install ortops with its [lora] extra"
        ) from error


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def has_adapters(model: nn.Module) -> bool:
    return any(map(_is_pefts, model.modules()))


def require_mergeable(settings: Mapping[str, Any], name: str) -> None:
    """`settings` are those of an adapter's config."""
    method = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    if method != "LORA":
        raise ValueError(f"{name} is a PEFT adapter of the type {method}, and only LORA is merged: {_CURE}")
    for key, value in settings.items():
        if value and key not in _MERGED_SETTINGS | _HARMLESS_SETTINGS:
            raise ValueError(f"{name} is a LoRA adapter with {key}={value!r}, which is not merged: {_CURE}")


def unshared_copy(model: Any) -> Any:
    """It shares the weights' memory, and nothing that peft changes as it adds an adapter."""
    _require_own_forwards(model)
    copy: Any = working_copy(model)
    replace_tensors(copy, lambda _, x: x.detach())
    for module in copy.modules():
        for name in ("forward", "_old_forward", "_hf_hook", "hf_device_map"):  # they lead to the original
            vars(module).pop(name, None)
    if hasattr(model.config, "use_cache"):
        copy.config.use_cache = model.config.use_cache
    return copy


def _require_own_forwards(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_compiled = isinstance(module, torch._dynamo.OptimizedModule)
        if "forward" in vars(module) and not is_compiled and not is_own_method(module, "forward"):
            raise ValueError(
                f"{name or type(model).__name__} has a forward of its own, so an adapter cannot be merged "
                "into a copy of it: delete that attribute"
            )
    if offloaded := next((name for name, x in model.named_parameters() if x.is_meta), None):
        raise ValueError(f"{offloaded} has no values: load the model without offloading")


def _require_no_hooks(name: str, module: nn.Module) -> None:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if (label := getattr(hook, "__name__", type(hook).__name__)) not in HARMLESS_HOOKS:
            raise ValueError(
                f"{name} has the forward hook {label}, which merging its adapter would lose: remove it"
            )


def without_wrappers(model: Any) -> Any:
    """The model inside a PeftModel, which still has its LoRA layers. Refuses any other adapter in use."""
    peft, configs = import_peft(), getattr(model, "peft_config", {})
    active = getattr(model, "active_adapters", configs)
    for name in active() if callable(active) else active:  # transformers' own is a method
        require_mergeable(configs[name].to_dict(), f"the model's adapter {name!r}")
    while isinstance(model, peft.PeftModel | peft.PeftMixedModel | peft.tuners.tuners_utils.BaseTuner):
        kind = type(model)
        if not kind.forward.__module__.startswith("peft.") or (
            "forward" in vars(model) and not is_own_method(model, "forward")
        ):
            raise ValueError(f"{kind.__name__} has a forward of its own, which merging would lose: {_CURE}")
        _require_no_hooks(kind.__name__, model)
        model = model._modules.get("base_model") or model._modules["model"]
    return model


def merged(model: Any, dtype: torch.dtype | None) -> Any:
    """A copy that computes what the model does now, with plain layers.

    A weight is merged when it is read, in fp32, and then rounded once: to `dtype`, or else to its own.
    """
    copy, own_dtypes = unshared_copy(model), dict[Tensor, torch.dtype]()
    copy = _plain("", copy, own_dtypes)
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(copy).pop(name, None)
    in_fp32 = set(kept_in_fp32(copy, dtype))

    def cast(name: str, x: Tensor) -> Tensor:
        if not x.is_floating_point() or "inv_freq" in name:
            return x
        y = converted(x, x.device, torch.float32 if x in in_fp32 else dtype or own_dtypes.get(x, x.dtype))
        return values_of(y) if is_small(name, x) else y

    replace_tensors(copy, cast)
    for module in copy.modules():
        module._buffers.update({name: values_of(x) for name, x in module._buffers.items() if x is not None})
    copy.config.dtype = copy.dtype
    return copy


def _plain(name: str, module: Any, own_dtypes: dict[Tensor, torch.dtype]) -> nn.Module:
    """What stands for `module`, whose children it replaces. `own_dtypes` gains the merged weights."""
    if not _is_pefts(module):
        for key, child in module._modules.items():
            if child is not None:
                module._modules[key] = _plain(f"{name}.{key}".lstrip("."), child, own_dtypes)
        return module  # type: ignore[no-any-return]
    kind = class_of(module)
    if kind == "peft.utils.other.TrainableTokensWrapper":
        _require_no_hooks(name, module)
        return _plain(name, module.token_adapter, own_dtypes)
    if kind == "peft.utils.other.ModulesToSaveWrapper":
        _require_no_hooks(name, module)
        active = [] if module.disable_adapters else module.active_adapters
        is_used = active and all(adapter in module.modules_to_save for adapter in active)
        return _plain(
            name, module.modules_to_save[active[0]] if is_used else module.original_module, own_dtypes
        )
    if kind not in _MERGED_LAYERS:
        raise ValueError(f"{name} is a {kind}, which is not merged: {_CURE}")
    for part in module.modules():
        _require_no_hooks(name, part)
    module.base_layer = _plain(name, module.base_layer, own_dtypes)
    plain = working_copy(module.base_layer)
    for key in _changed_tensors(name, module):
        x = getattr(plain, key)
        read = functools.partial(_merged_tensor, name, module, key)
        weight = nn.Parameter(DeferredTensor.of(read, x.shape, torch.float32, x.device), requires_grad=False)
        plain._parameters[key], own_dtypes[weight] = weight, own_dtypes.get(x, x.dtype)
    return plain


def _changed_tensors(name: str, layer: Any) -> Iterator[str]:
    """As in peft's forward pass: a merged layer is its base alone, and a disabled one is unmerged first."""
    if layer.disable_adapters != layer.merged:
        return
    adapters = layer.merged_adapters if layer.merged else layer.active_adapters
    for adapter in adapters:
        variant = type(getattr(layer, "lora_variant", {}).get(adapter)).__name__
        if variant != "NoneType" and not variant.startswith("Dora"):
            raise ValueError(f"{name} has a LoRA adapter that is a {variant}, which is not merged: {_CURE}")
    key = getattr(layer, "parameter_name", "weight")
    if key not in layer.base_layer._parameters or nn.utils.parametrize.is_parametrized(layer.base_layer):
        raise ValueError(
            f"{name} computes its {key}, so no adapter can be merged into it: remove its parametrization"
        )
    yield key
    if any(map(getattr(layer, "lora_bias", {}).get, adapters)):
        if layer.base_layer.bias is None:
            raise ValueError(
                f"{name} has no bias to merge its adapter's into: train the adapter without lora_bias"
            )
        yield "bias"


def _merged_tensor(name: str, layer: Any, key: str) -> Tensor:
    copy: Any = working_copy(layer)
    other = {x for x in copy.base_layer.parameters() if x is not getattr(copy.base_layer, key)}
    unread = other if hasattr(layer, "parameter_name") else ()  # such as the experts' other tensor
    replace_tensors(copy, lambda _, x: x if x in unread else values_of(x).to(torch.float32, copy=True))
    if copy.merged:
        copy.unmerge()
    else:
        copy.merge()
    result: Tensor = getattr(copy.base_layer, key).detach()
    if not all(bound.isfinite() for bound in result.aminmax()):
        raise ValueError(
            f"{name} is not finite with its adapter merged: the adapter's training may have diverged"
        )
    return result
