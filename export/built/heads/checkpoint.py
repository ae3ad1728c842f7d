"""Reads and writes the folders in which EAGLE and EAGLE-3 heads are published."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ortops import formats
from ortops.formats.saving import staged

_CONFIG_FILE, _SAFE_FILE, _PICKLE_FILE = "config.json", "model.safetensors", "pytorch_model.bin"
LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


def _find(source: str, *names: str) -> Path:
    import transformers

    if not Path(source).is_dir() and (Path(source).exists() or source.startswith(("/", "."))):
        raise FileNotFoundError(f"the draft head {source} is not a folder")
    for name in names:
        try:
            return Path(transformers.utils.cached_file(source, name))
        except (OSError, TypeError, ValueError):
            continue
    raise FileNotFoundError(
        f"the draft head {source} has no {' or '.join(names)}, or is neither a folder nor a model on the hub"
    )


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """The speculators library nests the layer's settings. `eagle_config` names layers by their outputs."""
    nested = {name: value for name, value in (config.get("eagle_config") or {}).items() if value is not None}
    if outputs := nested.pop(LAYERS_KEY, None):
        nested[LAYERS_KEY] = [layer + 1 for layer in outputs]
    if nested.pop("return_hidden_post_norm", False):
        nested["norm_output"] = True
    return {**config, **config.get("transformer_layer_config", {}), **nested}


def read(source: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and the weights, with EAGLE-3's one layer named as EAGLE's first."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if Path(source).is_dir():
        source = str(formats.whole_export(Path(source)))
    path = _find(source, _CONFIG_FILE)
    try:
        config = _flattened(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not the config of a draft head: {error}") from error
    path = _find(source, _SAFE_FILE, _PICKLE_FILE)
    try:
        weights = load_file(path) if path.name == _SAFE_FILE else torch.load(path, "cpu", weights_only=True)
        named = {name.replace("midlayer.", "layers.0."): weight.detach() for name, weight in weights.items()}
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
        OSError,
    ) as error:
        raise ValueError(f"{path} is damaged, or holds more than weights: {error}") from error
    if len(named) < len(weights):
        raise ValueError(f"{path} has both midlayer and layers.0, which name the same layer: remove one")
    # As in transformers, the config gives the frequencies.
    return config, {name: x for name, x in named.items() if not name.endswith("rotary_emb.inv_freq")}


def write(folder: Path, config: dict[str, Any], weights: dict[str, Tensor], version: int) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    layer = "midlayer." if version == 3 else "layers.0."
    named = {name.replace("layers.0.", layer): weight.cpu().contiguous() for name, weight in weights.items()}
    with staged(folder / _SAFE_FILE, together=(_CONFIG_FILE, _SAFE_FILE, _PICKLE_FILE)) as stage:
        try:
            save_file(named, stage.model)
            stage.model.with_name(_CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        except (SafetensorError, OSError) as error:
            raise OSError(f"the draft head could not be written to {folder}: {error}") from error
