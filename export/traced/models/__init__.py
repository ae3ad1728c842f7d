"""Copies a model for export, and swaps the modules that the graph rewrites would not recognise."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ortops.export.traced.models import hf_attention, huggingface, torch_nn

_CONTAINERS = (dict, OrderedDict, list, set)  # such as the hooks, which an adapter may add to
_ADAPTERS: dict[str, Callable[[Any], nn.Module]] = {
    **torch_nn.ADAPTERS,
    **huggingface.ADAPTERS,
    **hf_attention.ADAPTERS,
}


def class_of(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def is_customised(module: nn.Module) -> bool:
    """Whether it may compute something else than its class does."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def inference_copy(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    return working_copy(module, dtype).eval()


def working_copy(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A copy that shares the parameters, unless they are cast. Tied ones stay tied.

    What a Hugging Face model declares too large or too fine for `dtype` is cast to fp32.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}, expected a torch.nn.Module")
    copies: dict[int, Any] = {}
    in_fp32 = set(map(id, huggingface.kept_in_fp32(module, dtype)))

    def once(original: Any, make: Callable[[Any], Any]) -> Any:
        if original is not None and id(original) not in copies:
            copies[id(original)] = make(original)
        return copies.get(id(original))

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        wanted = torch.float32 if id(tensor) in in_fp32 else dtype
        return tensor.to(wanted) if wanted and tensor.is_floating_point() else tensor

    def copy_parameter(parameter: nn.Parameter) -> nn.Parameter:
        converted = cast(parameter)
        return parameter if converted is parameter else nn.Parameter(converted.detach())

    def copy_module(original: nn.Module) -> nn.Module:
        if isinstance(original, torch._dynamo.OptimizedModule):  # its forward is bound to the original
            return copy_module(original._orig_mod)
        twin = object.__new__(type(original))
        state = {k: copy.copy(v) if type(v) in _CONTAINERS else v for k, v in vars(original).items()}
        state["_modules"] = {name: once(child, copy_module) for name, child in original._modules.items()}
        state["_parameters"] = {
            name: once(value, copy_parameter) for name, value in original._parameters.items()
        }
        # Buffers are cloned, as a forward pass may write them. RoPE frequencies are too fine for 16 bits.
        state["_buffers"] = {
            name: once(value, torch.clone if "inv_freq" in name else lambda buffer: cast(buffer).clone())
            for name, value in original._buffers.items()
        }
        if huggingface.is_config(state.get("config")):
            state["config"] = once(state["config"], huggingface.without_cache)
        vars(twin).update(state)
        return twin

    return copy_module(module)


def swap_modules(module: nn.Module) -> nn.Module:
    """Changes `module` in place, so give it a copy."""
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = swap_modules(child)
    # By exact class, as a subclass may compute anything.
    adapter = _ADAPTERS.get(class_of(module))
    return adapter(module).eval() if adapter and not is_customised(module) else module
