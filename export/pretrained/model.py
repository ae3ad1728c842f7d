"""The model of a checkpoint, with every tensor that matters in its place."""

import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ortops.export.pretrained.adapter import Adapter, holds_adapter
from ortops.export.pretrained.checkpoint import Checkpoint
from ortops.export.pretrained.layouts.importer import Importer
from ortops.export.pretrained.layouts.layout import CURE, Layout
from ortops.export.pretrained.layouts.settings import find_layout, method_of
from ortops.export.pretrained.merging import merged, without_wrappers
from ortops.export.pretrained.weights import load_deferred
from ortops.report import Left
from ortops.runtime import environment

OBJECT_CURE = "load the model yourself, and pass the object to export_pretrained"

_GENERATION_FILE = "generation_config.json"
_PRETRAINING_CLASSES = ("ForMaskedLM", "ForPreTraining")
# Remote code that checkpoints still name, from before transformers took it in.
_ADOPTED = {"phi3": ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")}
# Constants that older versions saved, and a pooler that a task's head does not read.
_UNREAD = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|cos_cached|sin_cached|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|pooler\.dense\.(weight|bias))$"
)
# Fine-tuned checkpoints often keep them.
_PRETRAINING_HEADS = re.compile(
    r"(cls\.(predictions|seq_relationship)|lm_head\.(dense|layer_norm|decoder|bias)|predictions|sop_classifier"
    r"|vocab_(transform|layer_norm|projector)|(generator|discriminator|lm|mask)_predictions|generator_lm_head)\b"
)

_log = logging.getLogger("ortops")


class Loaded(NamedTuple):
    model: Any
    left: list[Left]
    imported: list[str]  # what became of a quantised checkpoint


def load_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype | None,
    generates: Callable[[Any], bool],
    pooled: bool = False,
    adapter: Adapter | None = None,
    quantises: bool = False,
) -> Loaded:
    """The class that the checkpoint names, but the bare encoder in place of a pretraining head.

    `generates` says whether a class is exported for generation, and may refuse it. A `pooled` model is
    loaded without any head, as sentence-transformers does. The weights of a plain decoder are deferred.
    An export that `quantises` takes no quantised checkpoint.
    """
    import transformers

    name = checkpoint.name
    with checkpoint.in_utf8("config.json", "*.safetensors.index.json", "*.bin.index.json") as readable:
        config = _load_config(checkpoint, readable)
        layout = find_layout(checkpoint, config)
        if adapter:
            adapter.fit(config)
        architecture = (config.architectures or [""])[0]
        named = getattr(transformers, architecture, None)
        is_bare = named is None or architecture.endswith(_PRETRAINING_CLASSES)
        is_bare |= pooled and bool(re.search("For[A-Z]|LMHead", architecture))
        has_head = named is not None and (adapter is not None or not is_bare)  # an adapter's names have it
        loader = _as_auto_loads(named, config) if has_head else transformers.AutoModel
        try:  # before the weights are fetched
            is_built = not is_bare and generates(loader)
        except ValueError as error:
            if loader is named:
                raise
            raise ValueError(
                f"{name} names {architecture}, but for the model_type in its config.json transformers loads "
                f"it as {loader.__name__}. {error}"
            ) from error
        if layout:
            _require_importable(name, layout, is_built and not config.is_encoder_decoder, adapter, quantises)
        importer = Importer(name, layout) if layout else None
        own = adapter.checkpoint.or_else(checkpoint, _GENERATION_FILE) if adapter else checkpoint
        settings = own.read(_GENERATION_FILE) if is_built else {}
        if dtype is None and config.dtype == torch.bfloat16 and environment.cuda_problems():
            _log.warning("ortops: exporting in float32, as bfloat16 needs a GPU; set dtype to keep bfloat16")
            dtype = torch.float32
        if has_head and type(config) is not loader.config_class:  # such as that of one tower
            config = loader.config_class.from_pretrained(readable, revision=checkpoint.revision)
            find_layout(checkpoint, config)
            if adapter:
                adapter.fit(config)
        if is_built and not config.is_encoder_decoder:
            load = functools.partial(load_deferred, loader, checkpoint, readable, importer)
        else:
            load = functools.partial(loader.from_pretrained, readable, revision=checkpoint.revision)
        model, loading = load(
            config=config,
            # Weights are rounded to the export's dtype only after an adapter is merged.
            dtype="auto" if dtype is None or (adapter and dtype != torch.float32) else dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            # transformers passes over a file that it cannot parse, and so loses the end tokens.
            generation_config=transformers.GenerationConfig.from_dict(settings) if settings else None,
        )
    model.name_or_path = model.config.name_or_path = name
    _require_filled(model, loading, adapter)
    _require_used(model, loading["unexpected_keys"], architecture, named)
    if importer:
        importer.require_held(model)
        return Loaded(model, [], importer.notes(dtype or model.dtype))
    if adapter:
        model = merged(without_wrappers(adapter.on(model)), dtype)
        model = model.base_model if is_bare else model
    if named or not architecture:
        return Loaded(model, [], [])
    reason = f"transformers has no such class, so this is the {type(model).__name__} that AutoModel loads"
    return Loaded(model, [Left("(the top module)", architecture, reason)], [])


def require_exportable(model: Any) -> None:
    """For a model that the caller loaded."""
    kind = type(model).__name__
    if not hasattr(type(model), "main_input_name"):
        raise TypeError(f"{kind} is not a transformers model: use to_onnx")
    if settings := getattr(model.config, "quantization_config", None):
        raise ValueError(
            f"{kind} has a quantization_config ({method_of(settings)}), and quantised weights are read only "
            "from a checkpoint: pass its folder or its hub name instead of the loaded model"
        )


def _require_importable(
    name: str, layout: Layout, is_plain_decoder: bool, adapter: Adapter | None, quantises: bool
) -> None:
    known = f"{name} is already quantised ({layout.name})"
    if not is_plain_decoder:
        raise ValueError(f"{known}, and only a decoder with a cache and no encoder is imported so: {CURE}")
    if adapter:
        raise ValueError(
            f"{known}, and merging an adapter would change its weights: merge it into the unquantised model, "
            "and export that with quantize"
        )
    if quantises:
        raise ValueError(f"{known}, and is exported as it is: leave quantize out")


def _load_config(checkpoint: Checkpoint, readable: str) -> Any:
    import transformers

    def unknown(error: Exception) -> ValueError:
        reason = str(error).strip().partition("\n")[0]
        return ValueError(
            f"{checkpoint.name} is not a transformers model in a folder or on the hub: {reason}"
        )

    if checkpoint.name.endswith(".gguf") or (
        not Path(checkpoint.name, "config.json").exists() and any(Path(checkpoint.name).glob("*.gguf"))
    ):
        raise ValueError(f"{checkpoint.name} is in GGUF, which ortops does not read: {CURE}")
    try:
        saved = checkpoint.read("config.json")
    except OSError as error:
        raise unknown(error) from error
    if holds_adapter(checkpoint):
        raise ValueError(
            f"{checkpoint.name} holds an adapter, so it cannot be the base of another: load both with peft, "
            "and pass that object to export_pretrained"
        )
    own_code = [
        f"{auto}: {target}"
        for auto, target in (saved.get("auto_map") or {}).items()
        if auto.startswith(("AutoConfig", "AutoModel"))
        and target not in _ADOPTED.get(saved.get("model_type"), ())
    ]
    if own_code:
        raise ValueError(
            f"{checkpoint.name} has remote code (auto_map has {', '.join(own_code)}), which ortops does not "
            f"run, and transformers' own class may be another model: {OBJECT_CURE}"
        )
    try:
        return transformers.AutoConfig.from_pretrained(
            readable, revision=checkpoint.revision, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise unknown(error) from error


def _as_auto_loads(named: Any, config: Any) -> Any:
    """The Auto classes go by the config's class, which need not be that of the named architecture."""
    import transformers
    from transformers.models.auto import modeling_auto

    own, actual = named.config_class.model_type, type(config).model_type
    if own == actual:
        return named
    if (own, actual) == ("mistral", "ministral") and (
        config.sliding_window is None or set(config.layer_types) == {"sliding_attention"}
    ):
        return named  # every layer has Mistral's one window
    for task, classes in vars(modeling_auto).items():
        if task.endswith("_MAPPING_NAMES") and classes.get(own) == named.__name__ and actual in classes:
            found = classes[actual]
            return getattr(transformers, found if isinstance(found, str) else found[0])
    return named


def _require_filled(model: Any, loading: dict[str, Any], adapter: Adapter | None) -> None:
    """transformers gives random numbers to a weight that is missing, or has another shape."""
    name, kind = model.name_or_path, type(model).__name__
    replaced = adapter.tensors if adapter else ()
    if mismatched := [entry for entry in loading["mismatched_keys"] if entry[0] not in replaced]:
        key, saved, expected = min(mismatched)
        raise ValueError(
            f"{name} has {key} of shape {list(saved)}, and its config.json gives {list(expected)}: "
            "correct the config, or save the model again"
        )
    # wav2vec2 reads this one in training only.
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed"))
    missing = [key for key in missing if key not in replaced]
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    elif missing:
        raise ValueError(f"{name} lacks {len(missing)} weights of {kind}, such as {missing[0]}")


def _require_used(model: Any, unexpected: set[str], architecture: str, named: Any) -> None:
    unused = [key for key in sorted(unexpected) if not _UNREAD.search(key)]
    has_head = hasattr(model, "lm_head")  # so that what lies under that name is its own
    if (named or not architecture) and not has_head:  # a class that we do not know may read any head
        unused = [key for key in unused if not _PRETRAINING_HEADS.match(key)]
    if named and unused and not has_head:
        heads = {"lm_head"}
        if architecture.endswith(_PRETRAINING_CLASSES):
            with torch.device("meta"):
                heads |= {part for part, _ in named(model.config).named_children()}
        unused = [key for key in unused if key.split(".")[0] not in heads - {model.base_model_prefix}]
    if unused and not named and unused[0].startswith("lm_head."):
        raise ValueError(
            f"{model.name_or_path} has {unused[0]}, and the architectures in its config.json are "
            f"{model.config.architectures}, which transformers lacks: name its class there, or {OBJECT_CURE}"
        )
    if unused:
        raise ValueError(
            f"{model.name_or_path} has {len(unused)} tensor{'s' * (len(unused) > 1)} that "
            f"{type(model).__name__} does not use, such as {', '.join(unused[:3])}, so the export would be "
            "another model: dequantise or merge them into the weights, or export a module that uses them "
            f"with to_onnx. To go without them, {OBJECT_CURE}"
        )
