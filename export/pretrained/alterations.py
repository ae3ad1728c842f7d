"""How a model differs from the one that transformers builds from its config.

A decoder's description and the choice to pack an encoder both rest on knowing the model's code.
"""

import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ortops.export.deferred import DeferredTensor

# They record outputs on request, or act in training only.
HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "neftune_post_forward_hook")
# They wrap a forward pass to compile it, or to set its precision or its device.
_HARMLESS_WRAPPERS = ("torch._dynamo.", "torch.amp.", "accelerate.hooks", "accelerate.utils.operations")
_INTERCHANGEABLE = (
    {"Linear", "Conv1D"},
    {"Dropout", "Identity"},
    {"RMSNorm", "LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "T5LayerNorm"},
)
# An export reads these from the module, or they act in training only.
_FREE_ATTRIBUTES = {
    *("eps", "variance_epsilon", "scaling", "attn_logit_softcapping", "inplace"),
    *("training", "gradient_checkpointing", "p", "layerdrop"),
}
_LIBRARIES = ("transformers.", "torch.", "kernels.")  # transformers wraps its layers with the last


def require_unaltered_decoder(model: Any) -> None:
    """An encoder is traced, so whatever was done to it is exported."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else None
    if found := next(alterations(model, but_for=encoder), None):
        raise ValueError(
            f"{found}. A decoder is built from its weights and its config, so the export would be another "
            "model; cache=False traces a plain forward pass as it is"
        )


def alterations(model: Any, but_for: nn.Module | None = None) -> Iterator[str]:
    """Each says what was changed, and how to undo it."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel

    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        yield "a global forward hook is registered for all modules: remove it"
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel) and part is not but_for)
    for attention in {part.config._attn_implementation for part in parts}:
        if (function := ALL_ATTENTION_FUNCTIONS.get(attention)) and not _is_from(function, _LIBRARIES):
            yield f"the model has the attn_implementation {attention!r} of your own: set it to 'sdpa'"
    experts = getattr(model.config, "_experts_implementation", None)
    if (function := ALL_EXPERTS_FUNCTIONS.get(experts)) and not _is_from(function, _LIBRARIES):
        yield f"the model has the experts_implementation {experts!r} of your own: set it to 'eager'"
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        stock = type(model)(config)

    def walk(path: str, module: nn.Module, twin: nn.Module) -> Iterator[str]:
        name = path or type(model).__name__
        yield from (f"{name} {change}" for change in _changes(module, twin))
        for key, child in module._modules.items():
            place = f"{path}.{key}".lstrip(".")
            if child is None or child is but_for:
                continue
            if (other := twin._modules.get(key)) is not None:
                yield from walk(place, getattr(child, "_orig_mod", child), other)
            elif isinstance(module, nn.ModuleList):
                yield f"{place} is a layer beyond those of the config: correct the config"
            elif child.state_dict():
                yield f"{place} is an added {type(child).__name__}: delete it, or merge it into the weights"

    yield from walk("", model, stock)


def _changes(module: Any, twin: nn.Module) -> Iterator[str]:
    kind, expected = type(module), type(twin).__name__
    if nn.utils.parametrize.is_parametrized(module):
        yield "has a parametrization: fold it in, with torch.nn.utils.parametrize.remove_parametrizations"
    if not _can_stand_for(kind, type(twin)):
        expected = "plain linear layer" if expected in _INTERCHANGEABLE[0] else expected
        yield (
            f"is a {kind.__module__}.{kind.__name__}, expected a {expected}: "
            "merge or dequantise it, or put the original back"
        )
    for what, hooks in (("hook", module._forward_hooks), ("pre-hook", module._forward_pre_hooks)):
        for hook in hooks.values():
            label = getattr(hook, "__name__", type(hook).__name__)
            if not (label in HARMLESS_HOOKS and _is_from(hook, _LIBRARIES)):
                yield f"has the forward {what} {label}: remove it, or fold its effect into the weights"
    if not _is_from(kind.forward, _LIBRARIES):
        yield f"has a forward that {_home(kind.forward)} put into the class {kind.__name__}: restore it"
    for name, value in vars(module).items():
        is_method = name in ("forward", "generate", *vars(kind)) and callable(getattr(kind, name, None))
        if is_method and not is_own_method(module, name):
            yield f"has a {name} of its own: delete that attribute"
        original = vars(twin).get(name)
        is_free = name in _FREE_ATTRIBUTES or name.startswith("_") or "dropout" in name
        if isinstance(original, bool | float) and not is_free and value != original:
            yield f"has {name}={value!r}, and the config gives {original!r}: make the two agree"
    yield from _tensor_changes(module, twin)


def _can_stand_for(kind: type, expected: type) -> bool:
    """An export reads each of these kinds by its own class."""
    from transformers.activations import ACT2CLS

    activations = {nn.GELU, *(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())}
    if kind is expected or {kind, expected} <= activations:
        return True
    names = {kind.__name__, expected.__name__}
    return kind.__module__.startswith(_LIBRARIES) and any(names <= group for group in _INTERCHANGEABLE)


def _tensor_changes(module: Any, twin: Any) -> Iterator[str]:
    saved = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    for name, tensor in (module._parameters | saved).items():
        if tensor is None:
            continue
        if not hasattr(twin, name):
            yield f"has the added tensor {name}: delete it, or merge it into the weights"
        elif type(tensor.data) not in (torch.Tensor, DeferredTensor):
            yield f"has a {type(tensor.data).__name__} as its {name}: dequantise or gather it"
        elif tensor.is_meta:
            yield f"has no values in its {name}: load the model without offloading"
    for name in (name for name in twin._buffers if name.endswith("inv_freq") and "original" not in name):
        prefix = name.removesuffix("inv_freq")  # names a type of layer, if they differ in RoPE
        kind = module.rope_type[prefix[:-1]] if prefix else module.rope_type
        grows = kind in ("dynamic", "longrope")  # these rewrite inv_freq for a long input
        own = getattr(module, f"{prefix}original_inv_freq" if grows else name).float().cpu()
        expected = getattr(type(twin)(twin.config), name).cpu()
        if own.shape != expected.shape or not torch.allclose(own, expected, 1e-2, 1e-7):  # 16 bits round them
            yield "has other rotary frequencies than the config gives: load it with those rope_parameters"


def _home(code: Any) -> str:
    """The Python module that defines it. `functools.wraps` copies `__module__`, so that can mislead."""
    if isinstance(code, functools.partial):
        return _home(code.func)
    return str(getattr(code, "__globals__", {}).get("__name__", type(code).__module__))


def _is_from(code: Any, prefixes: tuple[str, ...]) -> bool:
    return _home(code).startswith(prefixes)


def is_own_method(module: Any, name: str) -> bool:
    """Whether the instance's attribute is still its class's method, at most in a harmless wrapper."""
    if type(getattr(module, "_hf_hook", None)).__name__ not in ("NoneType", "AlignDevicesHook"):
        return False
    if name == "forward" and "_kernel_repo" in vars(module):  # transformers gave it a kernel from the hub
        return True
    code, own = vars(module)[name], getattr(type(module), name)
    while getattr(code, "__self__", module) is module:
        if getattr(code, "__func__", code) in (own, inspect.unwrap(own)):  # accelerate restores the latter
            return True
        if not (_is_from(code, _HARMLESS_WRAPPERS) and hasattr(code, "__wrapped__")):
            break
        code = code.__wrapped__
    return False
