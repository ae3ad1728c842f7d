"""Loads the sentence-transformers modules that follow a transformer."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import nn

from ortops.export.pretrained import pooling
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.formats.encoding import EMBEDDING_OUTPUT

# Older releases save a flag for each mode. Their results are joined in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WIDTHS = ("embedding_dimension", "word_embedding_dimension")  # a Pooling computes nothing from them
_ROUTES = ("module_input_name", "module_output_name")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Softplus", "Mish")


class UnsupportedError(ValueError):
    """Names a module or a setting that changes the result, and cannot be exported."""


class Module(NamedTuple):
    """An entry of modules.json."""

    kind: str
    path: str

    def file(self, name: str) -> str:
        return f"{self.path}/{name}".lstrip("/")

    def refusal(self, detail: str = "") -> UnsupportedError:
        place = self.path or "modules.json"
        return UnsupportedError(f"the sentence-transformers module {self.kind} ({place}){detail}")


class LoadedHead(NamedTuple):
    head: pooling.Head
    pools_prompt: bool


def load_head(checkpoint: Checkpoint, modules: Sequence[Module], width: int) -> LoadedHead:
    """`width` is that of the hidden states."""
    first, *rest = modules
    if first.kind != "Pooling":
        raise first.refusal(" without a Pooling before it" * (first.kind in _STEPS))
    config = _config(checkpoint, first, (*_WIDTHS, *_MODE_FLAGS, "pooling_mode", "include_prompt"))
    modes = config.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if config.get(flag)]
    modes = (modes or ["mean"]) if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in modes if mode not in pooling.MODES]:
        raise first.refusal(f" with the mode {unknown[0]!r}")
    width, steps = width * len(modes), []
    for module in rest:
        if module.kind not in _STEPS:
            raise module.refusal(" after another Pooling" * (module.kind == "Pooling"))
        step, width = _STEPS[module.kind](checkpoint, module, width)
        steps.append(step)
    head = pooling.Head(modes, steps).float().eval().requires_grad_(False)
    return LoadedHead(head, bool(config.get("include_prompt", True)))


def _config(checkpoint: Checkpoint, module: Module, known: Collection[str]) -> dict[str, Any]:
    file = module.file("config.json")
    if module.kind != "Normalize" and not (module.path and checkpoint.find(file)):
        raise module.refusal(" without its config.json")
    config: dict[str, Any] = checkpoint.read(file) if module.path else {}
    for key, value in config.items():
        if key not in known and not (key in _ROUTES and value in (None, EMBEDDING_OUTPUT)):
            raise module.refusal(f" with {key}={value!r}")
    return config


def _filled(step: nn.Module, checkpoint: Checkpoint, module: Module) -> nn.Module:
    if path := checkpoint.find(module.file("model.safetensors")):
        weights = safetensors.torch.load_file(path)
    elif path := checkpoint.find(module.file("pytorch_model.bin")):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise module.refusal(" without its model.safetensors or pytorch_model.bin")
    saved, needed = ({name: list(x.shape) for name, x in of.items()} for of in (weights, step.state_dict()))
    if saved != needed:
        raise module.refusal(f" with the tensors {saved} in place of {needed}")
    step.load_state_dict(weights)
    return step


def _dense(checkpoint: Checkpoint, module: Module, width: int) -> tuple[nn.Module, int]:
    known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
    config = _config(checkpoint, module, known)
    named, out = str(config.get("activation_function", "torch.nn.Tanh")), config.get("out_features")
    if not named.startswith("torch.nn.") or (activation := named.rpartition(".")[2]) not in _ACTIVATIONS:
        raise module.refusal(f" with activation_function={named!r}")
    if config.get("in_features") != width or not isinstance(out, int):
        raise module.refusal(f" from {config.get('in_features')} to {out} features, after a width of {width}")
    bias, residual = bool(config.get("bias", True)), bool(config.get("use_residual"))
    dense = pooling.Dense(width, out, bias, getattr(nn, activation)(), residual)
    return _filled(dense, checkpoint, module), out


def _layer_norm(checkpoint: Checkpoint, module: Module, width: int) -> tuple[nn.Module, int]:
    _config(checkpoint, module, ["dimension"])
    return _filled(nn.Sequential(OrderedDict(norm=nn.LayerNorm(width))), checkpoint, module), width


def _normalize(checkpoint: Checkpoint, module: Module, width: int) -> tuple[nn.Module, int]:
    _config(checkpoint, module, ())
    return pooling.Normalize(), width


_STEPS = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": _normalize}
